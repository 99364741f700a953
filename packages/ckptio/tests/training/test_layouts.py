"""Both layouts of a step keep the same contract."""

import os

import pytest
import torch

from ckptio._base.ranks import ALONE
from ckptio._state.handlers import resolve
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.layout import FileLayout
from ckptio._step.ranks_record import Seat
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.locate import locate


@pytest.mark.parametrize("layout", [FileLayout, ShardedLayout])
def test_a_step_changes_only_at_its_commit(layout, path):
    checkpointer = Checkpointer((), weights_only=True)
    step = layout(locate(path))

    def write(value):
        state = resolve({"w": torch.tensor(value), "n": value})
        captured = checkpointer.capture(ALONE, state, state.capture(), layout)
        index = step.write(captured, ALONE)
        return lambda: step.commit(captured, index)

    def read():
        state = {"w": torch.tensor(0), "n": 0}
        checkpointer.restore(ALONE, Seat(0, 1), step, resolve(state), strict=True)
        return state["w"].item(), state["n"]

    commit = write(1)
    with pytest.raises(FileNotFoundError):
        read()
    commit()
    commit = write(2)
    assert (step.is_committed(), read()) == (True, (1, 1))
    commit()
    assert (read(), step.verify().unchecked) == ((2, 2), 0)
    step.remove()
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("layout", [FileLayout, ShardedLayout])
def test_a_fused_optimizer_goes_on_exactly_with_channels_last_weights(layout, path):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def train(model, optimizer):
        torch.manual_seed(1)
        optimizer.zero_grad()
        model(torch.randn(2, 3, 8, 8)).square().sum().backward()
        optimizer.step()

    unbroken = build()
    train(**unbroken)
    checkpointer = Checkpointer((), weights_only=True)
    step = layout(locate(path))
    state = resolve(unbroken)
    captured = checkpointer.capture(ALONE, state, state.capture(), layout)
    step.commit(captured, step.write(captured, ALONE))
    resumed = build()
    checkpointer.restore(ALONE, Seat(0, 1), step, resolve(resumed), strict=True)
    train(**unbroken)
    train(**resumed)
    assert torch.equal(resumed["model"].weight, unbroken["model"].weight)
