"""`frozen_once=True`: frozen parameters are written once, and no change to one is missed."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptio import CheckpointManager, CorruptCheckpointError
from ckptio._state import checksums
from testkit.archives import damage_record
from testkit.compare import assert_identical


def build(device="cpu", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(700, 700), nn.BatchNorm1d(700), nn.Linear(700, 700))
    model.requires_grad_(False).append(nn.Linear(700, 20)).to(device)
    model[2].weight = model[0].weight
    return {"model": model, "optimizer": torch.optim.AdamW(model[3].parameters())}


def train(state):
    state["model"](torch.randn(4, 700).to(state["model"][0].bias)).sum().backward()
    state["optimizer"].step()


def values(state):
    return copy.deepcopy({name: each.state_dict() for name, each in state.items()})


def shared(folder):
    return sorted(Path(folder).glob("frozen-*"))


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}])
def test_a_step_holds_only_the_rest_and_both_are_plain_files(options, device, folder):
    state = build(device)
    with CheckpointManager(folder, frozen_once=True, **options) as manager:
        for step in 1, 2:
            train(state)
            manager.save(step, state)
    (file,) = shared(folder)
    whole, base, rest = values(state), torch.load(file), torch.load(manager.path(2))
    assert list(base["model"]) == [f"{n}.{key}" for n in range(3) for key in ("weight", "bias")]
    assert_identical(
        {key: (base["model"] | rest["model"])[key] for key in whole["model"]},
        dict(state["model"].state_dict()),
    )
    assert os.path.getsize(manager.path(2)) < 1.1 * 3 * 701 * 20 * 4 + 15_000  # Random state.
    assert CheckpointManager(folder).restore(fresh := build(device, seed=1)) == 2
    assert_identical(values(fresh), whole)
    CheckpointManager(folder).restore(plain := {"model": None})
    assert list(plain["model"]) == list(whole["model"])


def test_neither_a_restart_nor_a_new_machine_sends_the_file_again(folder, remote):
    for step, loses_the_disk in (1, False), (2, True), (3, False):
        before = [each.stat().st_mtime_ns for each in shared(folder)]
        with CheckpointManager(folder, mirror=remote, frozen_once=True, keep_last=1) as manager:
            manager.restore(state := build(seed=step))
            manager.save(step, state)
        assert before in ([], [each.stat().st_mtime_ns for each in shared(folder)])
        if loses_the_disk:
            shutil.rmtree(folder)
    assert sum(method == "put" and "frozen" in path for method, path in remote.requests) == 1
    assert CheckpointManager(remote).restore(state := build(seed=9)) == 3
    assert_identical(values(state), values(build(seed=1)))


def swap_rows(model):
    model[0].weight.data[[1, 2]] = model[0].weight.data[[2, 1]]


CHANGES = {
    "one element through .data": lambda model: model[0].weight.data[345, 67].add_(1e-3),
    "two rows swapped": swap_rows,
    "new .data": lambda model: setattr(model[2].bias, "data", model[2].bias + 1),
    "a new parameter": lambda model: setattr(
        model[2], "bias", nn.Parameter(model[0].bias * 2, False)
    ),
    "a view": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
    "unfrozen": lambda model: model[2].bias.requires_grad_().data.add_(1),
    "frozen": lambda model: model[3].requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_step_has_the_values_of_its_own_time(change, device, folder):
    state, expected = build(device), {}
    with CheckpointManager(folder, frozen_once=True, keep_last=None) as manager:
        for step in 1, 2, 3, 4:
            expected[step] = [each.clone() for each in state["model"].state_dict().values()]
            manager.save(step, state)
            if step == 1:
                CHANGES[change](state["model"])
    for step, tensors in expected.items():
        manager.restore(fresh := build(device, seed=1), step)
        assert all(map(torch.equal, fresh["model"].state_dict().values(), tensors))
    assert os.path.getsize(manager.path(4)) < 100_000


def test_an_ema_model_does_not_make_the_base_be_written_again(folder):
    state = build() | {"ema": nn.Linear(5, 5).requires_grad_(False)}
    for steps in (1, 2, 3), (4, 5):
        with CheckpointManager(folder, frozen_once=True, keep_last=None) as manager:
            manager.restore(state)
            for step in steps:
                state["ema"].weight.add_(1)
                manager.save(step, state)
    assert len(shared(folder)) == 1
    assert_identical(torch.load(manager.path(5))["ema"]["weight"], state["ema"].weight.detach())


def test_a_shared_file_goes_with_the_last_step_that_needs_it(folder):
    state = build()
    with CheckpointManager(folder, frozen_once=True, keep_last=2) as manager:
        manager.save(1, state)
        manager.wait()
        (first,) = shared(folder)
        state["model"][0].weight.add_(1)
        for step, count in (2, 1), (3, 2), (4, 1):
            manager.save(step, state)
            manager.wait()
            assert len(shared(folder)) == count
    assert not first.exists()


def test_a_step_that_is_set_aside_keeps_its_shared_file(folder):
    state = build()
    with CheckpointManager(folder) as manager:
        manager.save(1, state)
    with CheckpointManager(folder, frozen_once=True) as manager:
        manager.save(2, state)
    with CheckpointManager(folder) as manager:
        manager.restore(state, 1)
        manager.save(3, state)
    (folder / "step-000002.pt.stale").rename(folder / "step-000002.pt")
    assert manager.restore(build(seed=1), 2) == 2


@pytest.mark.parametrize("harm", [damage_record, os.remove])
def test_the_shared_file_is_checked_like_a_step(harm, folder):
    with CheckpointManager(folder, frozen_once=True) as manager:
        manager.save(1, build())
    harm(*shared(folder))
    before = values(state := build(seed=1))
    with pytest.raises(CorruptCheckpointError, match="frozen-"):
        manager.restore(state, 1)
    assert_identical(values(state), before)


def test_no_step_is_committed_without_its_shared_file(folder, disk):
    state = build()
    with CheckpointManager(folder, frozen_once=True) as manager:
        disk.failures, disk.only = 1, "frozen-"
        manager.save(1, state)
        with pytest.raises(OSError, match="No space"):
            manager.wait()
        assert not list(folder.glob("*.pt"))
        for step in 2, 3:
            manager.save(step, state)
            assert manager.restore(build(seed=1)) == step
            os.remove(*shared(folder))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torchao needs a newer torch")
def test_quantized_weights_are_frozen_too(folder):
    quantization = pytest.importorskip("torchao.quantization")

    def quantized(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(256, 256))
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return {"model": model}

    with CheckpointManager(folder, frozen_once=True) as manager:
        manager.save(1, state := quantized(0))
        manager.save(2, state)
        manager.restore(fresh := quantized(1))
    assert os.path.getsize(manager.path(2)) < 10_000
    assert_identical(*(each["model"](torch.ones(256)).detach() for each in (fresh, state)))


@pytest.mark.parametrize("size", [0, 7, 4000])
@pytest.mark.cuda
def test_the_checksum_for_a_gpu_sees_each_bit_and_the_order(size, device, monkeypatch):
    monkeypatch.setattr(checksums, "_host_factors", checksums._host_factors()[:300].clone)
    data = torch.randint(256, (size,), generator=torch.Generator().manual_seed(0)).byte().to(device)
    variants = [data.roll(4)] if size else []
    for position in range(0, size, 31):
        variants.append(changed := data.clone())
        changed[position] ^= 1 << position % 8
    first, again, *others = checksums.checksums([data, data.clone(), *variants])
    assert first == again
    assert first not in others
