"""The harness can fail: each of its checks notices what it is there to notice."""

import sys
import time
from collections import OrderedDict

import numpy as np
import pytest
import torch

from testkit.bench import extra_memory, race
from testkit.compare import assert_identical, differences
from testkit.descriptors import open_descriptors
from testkit.kill import Child, run_python
from testkit.zoo import ZOO, random_bits

ONES = torch.ones(2, 2)


def nested(value):
    return torch.nested.nested_tensor([torch.ones(1), torch.full((2,), value)])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.tensor(0.0), torch.tensor(-0.0)),
        (0.0, -0.0),
        (1, True),
        (ONES, ONES.double()),
        (ONES, ONES.t()),
        (ONES, torch.nn.Parameter(ONES, requires_grad=False)),
        ([ONES, ONES], [ONES, ONES.clone()]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 1}, OrderedDict(a=1)),
        ([1], [1, 2]),
        (np.zeros(2), np.ones(2)),
        (random_bits(torch.bits8, 4, seed=0), random_bits(torch.bits8, 4, seed=1)),
        (ONES.to_sparse(), (ONES * 2).to_sparse()),
        (nested(1.0), nested(2.0)),
        (torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)),
    ],
)
def test_the_comparison_tells_these_apart(left, right):
    assert differences(left, left) == []
    assert differences(left, right)


def test_the_comparison_names_the_place():
    with pytest.raises(AssertionError, match=r"state\['a'\]\[1\]: other bits"):
        assert_identical({"a": [0, ONES]}, {"a": [0, ONES * 2]})


@pytest.mark.parametrize("kind", ZOO)
def test_each_kind_in_the_zoo_equals_itself(kind, device):
    value = ZOO[kind](device)
    assert differences(value, value) == []


def test_a_child_is_killed_at_the_moment_asked_for():
    with Child("-c", "import time; print('ready'); time.sleep(60)") as child:
        child.kill_when(lambda: "ready" in child.output)
        assert child.wait() == -9


def test_a_child_that_ends_too_early_shows_its_output():
    with Child("-c", "print('oops')") as child, pytest.raises(RuntimeError, match="oops"):
        child.wait_for("ready")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_python("-c", "1 / 0")


SCRIPT = """
import atexit, os, random, sys
import numpy, torch

atexit.register(print, "at exit")
ours = {"ckptio", "schedcb", "ray"} & set(sys.modules)
print(__name__, __file__, sys.argv, sys.path[0], os.getcwd(), os.environ["WORD"], ours)
print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())
sys.exit(3)
"""


@pytest.mark.slow
def test_a_preloaded_script_runs_as_in_a_new_interpreter(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORD", "set late")
    outputs = []
    for fresh in True, False, False:
        with Child("script.py", "an argument", fresh=fresh) as child:
            assert child.wait() == 3
            outputs.append(child.output.splitlines())
    facts, draws, endings = zip(*outputs, strict=True)
    assert len(set(facts)) == 1
    assert len(set(" ".join(draws).split())) == 9
    assert set(endings) == {"at exit"}


@pytest.mark.slow
def test_a_race_takes_turns_and_reports_medians(monkeypatch):
    order, clock = [], [0]
    costs = {"a": iter([50, 1, 50, 9, 50, 2]), "b": iter([50, 4] * 3)}
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def run(name):
        order.append(name)
        clock[0] += next(costs[name])

    assert race({"a": lambda: run("a"), "b": lambda: run("b")}, rounds=3) == {"a": 2, "b": 4}
    assert "".join(order) == "aabbbbaaaabb"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
@pytest.mark.slow
def test_extra_memory_counts_a_spike_but_not_the_result():
    assert 90e6 < extra_memory(lambda: len(b"x" * 100_000_000)) < 110e6
    assert extra_memory(lambda: b"x" * 100_000_000) < 10e6


def test_a_leaked_descriptor_shows_although_another_has_closed(tmp_path):
    with (tmp_path / "earlier").open("w"):
        before = open_descriptors()
    with (tmp_path / "leaked").open("w") as file:
        assert [number for number, _ in open_descriptors() - before] == [file.fileno()]
    assert not open_descriptors() - before


def test_the_simulated_gpu_says_that_it_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="with a C compiler"):
        run_python("-m", "testkit.simulated_cuda.build", tmp_path / "build", "2.14.1")
    assert not (tmp_path / "build").exists()


@pytest.mark.slow
def test_asking_for_a_gpu_that_is_not_there_fails(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RuntimeError, match="sees no GPU"):
        run_python("-m", "pytest", "-p", "testkit.plugin", "--device=cuda", "--co", __file__)
