"""A restore holds no second copy, wherever the step is, and leaves nothing tied to the file."""

import copy
import functools
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptio
import ckptio.distributed
from ckptio._format.zip import reader
from ckptio._state import deferred
from testkit.archives import damage_record, record_spans
from testkit.bench import memory_cap, peak_anonymous_memory
from testkit.compare import assert_identical
from testkit.workloads import with_adamw
from testkit.zoo import ZOO

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


class Average:
    """Copies what it loads, or else keeps it and changes it at once."""

    def __init__(self, model, keeps):
        self.values, self.keeps = [p.detach().clone() for p in model.parameters()], keeps

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        if self.keeps:
            self.values = [each.neg_() for each in state["values"]]
        else:
            torch._foreach_copy_(self.values, state["values"])


def make_state(width, device="cpu", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(device)
    return with_adamw(model) | {"average": Average(model, keeps=False)}


def contents(state):
    return copy.deepcopy({name: each.state_dict() for name, each in state.items()})


@pytest.fixture
def all_deferred(monkeypatch):
    monkeypatch.setattr(deferred, "READ_AT_ONCE_BYTES", 0)


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("place", ["disk", "tmpfs", "s3"])
def test_the_bound_holds_wherever_the_step_is(place, is_sharded, path, request):
    numpy = pytest.importorskip("numpy")
    if place == "s3":
        path = request.getfixturevalue("s3").new_bucket() + "/run"
    if place == "tmpfs":
        path = tempfile.mkdtemp(dir="/dev/shm")
        request.addfinalizer(lambda: shutil.rmtree(path))
    model = nn.Linear(6000, 6000)  # 144 MB in one tensor.
    state = with_adamw(model) | {"buffer": numpy.arange(10_000_000)}
    state["smaller"] = [torch.ones(2_000_000) for _ in range(25)]
    tensors = [model.weight.detach(), state["optimizer"].state[model.weight]["exp_avg"]]
    expected = [each.sum() for each in tensors]
    if is_sharded:
        ckptio.distributed.save(state, path)
        restore = functools.partial(ckptio.distributed.restore, state, path)
    else:
        with ckptio.CheckpointManager(path, background=False) as manager:
            manager.save(1, state)
        restore = functools.partial(manager.restore, state)
    torch._foreach_zero_(tensors)
    del tensors
    state["buffer"][:] = 0
    with memory_cap(256_000_000):
        assert peak_anonymous_memory(restore) < (256e6 if place == "s3" else 128e6)
    moment = state["optimizer"].state[model.weight]["exp_avg"]
    assert [model.weight.sum(), moment.sum()] == expected
    assert state["buffer"][-1] == 9_999_999


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping step")
@pytest.mark.parametrize("case", ["after a save", "after a fallback", "fp32 moments for bf16"])
def test_it_needs_little_memory_beyond_the_state(case, device, path):
    # The model alone has 144 MB. malloc maps tensors this large, whatever earlier tests have freed.
    state = make_state(3000, device)
    del state["average"]  # The user's own object is handed a checked copy.
    if case == "fp32 moments for bf16":
        state["model"].bfloat16()
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, state)
        if case == "after a fallback":
            manager.save(2, state)
            damage_record(Path(manager.path(2)))
        manager.wait()
    with ckptio.CheckpointManager(path) as manager:
        assert peak_anonymous_memory(lambda: manager.restore(state)) < 128e6


@pytest.mark.slow
def test_the_snapshots_memory_is_given_back_first(path):
    psutil, state = pytest.importorskip("psutil"), {"w": torch.ones(50_000_000)}
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, state)
        manager.wait()
        before = psutil.Process().memory_info().rss
        manager.restore(state)
        assert psutil.Process().memory_info().rss < before - 150e6


@pytest.mark.parametrize("has_stepped", [False, True])
def test_what_objects_keep_outlives_the_file(has_stepped, all_deferred, device, path):
    saved = make_state(300, device)
    with ckptio.CheckpointManager(path) as manager:
        manager.save(
            1,
            saved
            | {
                "zoo": (zoo := [build(device) for build in ZOO.values()]),
                "big": [torch.ones(99_999)],
            },
        )
        state = make_state(300, device, seed=1) | {"zoo": None, "big": None}
        state["average"].keeps = True
        if not has_stepped:
            state["optimizer"].state.clear()
        manager.restore(state)
        os.truncate(manager.path(1), 0)
    torch._foreach_neg_(saved["average"].values)
    assert_identical([state.pop("zoo"), state.pop("big")], [zoo, [torch.ones(99_999)]])
    assert_identical(contents(state), contents(saved))


def test_damage_to_any_record_leaves_the_state_untouched(all_deferred, device, path):
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, make_state(200, device) | {"unused": torch.ones(99_999)})
        file = Path(manager.path(1))
    good, before = file.read_bytes(), contents(state := make_state(200, device, seed=1))
    names = [name for name in record_spans(file) if name.startswith("data/")]
    for name in names:
        file.write_bytes(good)
        damage_record(file, name)
        with pytest.raises(ckptio.CorruptCheckpointError, match=f"{name} fails"):
            manager.restore(state, 1)
        assert_identical(contents(state), before)
    assert len(names) > 40


def test_tensors_are_filled_whatever_their_strides_and_sharing(all_deferred, device, path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(64, 64, 3), *(nn.Linear(256, 256) for _ in range(3)))
        model[2].weight = model[1].weight
        model[3].weight = nn.Parameter(torch.randn(512, 256)[256:])
        return model.to(
            device, memory_format=torch.channels_last if seed else torch.preserve_format
        )

    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"model": (saved := build(0))})
        manager.restore({"model": (model := build(1))})
    assert all(map(torch.equal, model.parameters(), saved.parameters()))


def test_a_load_hook_sees_the_old_values(all_deferred, path):
    model, seen = nn.Linear(256, 256), []
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"model": model})
        nn.init.zeros_(model.weight)
        model.register_load_state_dict_pre_hook(lambda m, *rest: seen.append(m.weight.any().item()))
        manager.restore({"model": model})
    assert (seen, model.weight.any().item()) == ([False], True)


@pytest.mark.parametrize("by", ["restore", "load_into"])
def test_a_load_hook_may_take_the_memory_of_a_saved_tensor(by, all_deferred, path):
    def take(module, saved, *rest):
        module.weight.data = saved["weight"]

    saved, model = nn.Linear(256, 300, bias=False), nn.Linear(256, 300, bias=False)
    model.register_load_state_dict_pre_hook(take)
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"model": saved})
    if by == "restore":
        manager.restore({"model": model})
    else:
        ckptio.load_into(model, manager.path(1), key="model")
    assert_identical(model.state_dict(), saved.state_dict())


def test_a_damaged_shard_leaves_the_state_untouched(all_deferred, device, path):
    ckptio.distributed.save(make_state(200, device), path)
    (shard,) = path.glob("*.distcp")
    good, before = shard.read_bytes(), contents(state := make_state(200, device, seed=1))
    middles = [each.end() + 80_000 for each in re.finditer(b"/data/0", good)]
    middles = [each for each in middles if b"PK\3\4" not in good[each - 80_000 : each + 1]]
    for at in middles:
        shard.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(ckptio.CorruptCheckpointError):
            ckptio.distributed.restore(state, path)
        assert_identical(contents(state), before)
    assert len(middles) >= 12


def test_the_index_is_parsed_once(path, monkeypatch):
    real, calls = reader.read_index, []
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, state := make_state(8))
        manager.wait()
        monkeypatch.setattr(reader, "read_index", lambda source: (calls.append(1), real(source))[1])
        manager.restore(state)
    assert len(calls) == 1
