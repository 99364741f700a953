"""The sweeps in docs/examples, on real data and a real Ray."""

import re

import pytest

from testkit.kill import Child
from testkit.manual import ROOT

pytest.importorskip("ray")
pytest.importorskip("sklearn")

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def run_example(name, storage):
    with Child(ROOT / "docs/examples" / name, storage, timeout=600) as child:
        assert child.wait() == 0, child.output
        assert float(re.search(r"held-out accuracy ([\d.]+)%", child.output)[1]) > 80
        return child.output


def test_asha_stops_weak_and_nan_trials_and_a_killed_one_continues(tmp_path):
    output = run_example("sweep_asha.py", tmp_path)
    stories = {float(lr): story for lr, story in re.findall(r"lr (\S+): (.*); val_loss", output)}
    assert stories == {
        1e-2: "SIGKILL after epoch 3, resumed, ran to epoch 8",
        **dict.fromkeys([1e-3, 1e-4, 1e-5], "ran to epoch 2"),
        1e30: "ran to epoch 1",
    }
    assert "best: lr 0.01" in output


def test_after_each_exploit_the_optimizer_runs_with_the_configs_values(tmp_path):
    output = run_example("sweep_pbt.py", tmp_path)
    assert int(re.search(r"After (\d+) exploits, every epoch ran with", output)[1]) > 0


def test_a_killed_trial_of_a_plain_loop_ends_as_its_twin(tmp_path):
    losses = re.findall(r"'lr': 0\.02.* ends with (\S+)", run_example("sweep_loop.py", tmp_path))
    assert len(losses) == 2
    assert losses[0] == losses[1]
    assert len(list(tmp_path.rglob("error.txt"))) == 1
