"""`overlap=True`: the optimizer's tensors are copied late, yet the file holds the saved step."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn

import ckptio
from ckptio._io.snapshot import Snapshot
from ckptio._state import overlap
from testkit.compare import assert_identical
from testkit.waiting import wait_until


def make_state(device, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 300)).to(device)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}
    train(state)
    return state


def backward(state):
    state["model"](torch.randn(8, 4).to(state["model"][0].weight)).square().mean().backward()


def train(state):
    backward(state)
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def contents(state):
    return copy.deepcopy({name: each.state_dict() for name, each in state.items()})


@pytest.fixture
def gate(monkeypatch):
    """The late copy waits while this is clear."""
    is_open, real = threading.Event(), Snapshot.copy_postponed
    monkeypatch.setattr(Snapshot, "copy_postponed", lambda self: (is_open.wait(30), real(self)))
    yield is_open
    is_open.set()


@pytest.mark.parametrize("fused", [False, True])
def test_the_next_pass_runs_during_the_copy_and_the_step_waits_for_it(fused, gate, device, path):
    expected = contents(state := make_state(device, fused=fused))
    with ckptio.CheckpointManager(path, overlap=True) as manager:
        manager.save(1, state)
        backward(state)  # It changes the batch norm's buffers.
        threading.Timer(0.1, gate.set).start()
        state["optimizer"].step()
        assert gate.is_set()
        train(state)
        assert_identical(torch.load(manager.path(1)), expected)


def test_a_save_at_every_step_holds_that_step(device, path):
    state, expected = make_state(device), []
    with ckptio.CheckpointManager(path, overlap=True, keep_last=None) as manager:
        for step in range(12):
            expected.append(contents(state))
            manager.save(step, state)
            train(state)
        assert_identical([torch.load(manager.path(step)) for step in range(12)], expected)


@pytest.mark.parametrize("steps_next", [False, True])
def test_another_change_fails_that_save_and_no_other(steps_next, device, path):
    state = make_state(device)
    with ckptio.CheckpointManager(path, overlap=True, keep_last=1) as manager:
        manager.save(1, state)
        manager.wait()
        nn.init.zeros_(state["model"][0].bias)  # That is fine after the wait.
        manager.save(2, state)
        nn.init.ones_(state["model"][0].bias)
        if steps_next:
            train(state)
        with pytest.raises(RuntimeError, match=r"not saved.*changed 1 of them.*shape \(300,\)"):
            manager.wait()
        assert manager.steps() == [1]
        manager.save(3, state)
        assert manager.steps() == [3]


def test_the_step_is_written_even_if_no_optimizer_step_follows(device, path, monkeypatch):
    monkeypatch.setattr(overlap, "_SETTLING_SECONDS", 0.01)
    with ckptio.CheckpointManager(path, overlap=True) as manager:
        manager.save(1, make_state(device))
        wait_until((path / "step-000001.pt").exists)


def test_a_parameter_that_shares_its_storage_with_a_buffer_is_copied_at_once(gate, path):
    model, flat = nn.Module(), torch.zeros(80_000)
    model.weight = nn.Parameter(flat[:4])
    model.register_buffer("count", flat[4:])
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with ckptio.CheckpointManager(path, overlap=True) as manager:
        manager.save(1, state)
        model.count += 1
        gate.set()
        assert not torch.load(manager.path(1))["model"]["count"].any()


def test_an_optimizer_that_a_cuda_graph_may_replay_is_copied_at_once(gate, path):
    weight = nn.Parameter(torch.zeros(80_000))
    state = {"weight": weight, "optimizer": torch.optim.Adam([weight], capturable=True)}
    with ckptio.CheckpointManager(path, overlap=True) as manager:
        manager.save(1, state)
        weight.data.add_(1)  # As in a replay, no hook runs and no version counter moves.
        gate.set()
        assert not torch.load(manager.path(1))["weight"].any()


@pytest.mark.compat
def test_closing_removes_the_hook_and_a_pickled_manager_keeps_the_setting(path):
    state = make_state("cpu")
    with pickle.loads(pickle.dumps(ckptio.CheckpointManager(path, overlap=True))) as manager:
        manager.save(1, state)
        manager.save(2, state)
        hooks = len(state["optimizer"]._optimizer_step_pre_hooks)
    assert len(state["optimizer"]._optimizer_step_pre_hooks) == hooks - 1


def test_it_needs_background_saves(path):
    with pytest.raises(ValueError, match="needs background=True"):
        ckptio.CheckpointManager(path, overlap=True, background=False)
