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
