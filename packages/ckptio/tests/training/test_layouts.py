"""Both layouts of a step keep the same contract."""

import os

import pytest
import torch

from ckptio._storage.locate import locate
from ckptio._training.distributed_state import DistributedState
from ckptio._training.layout import FileLayout
from ckptio._training.ranks import Ranks
from ckptio._training.sharded_layout import ShardedLayout


@pytest.mark.parametrize("layout", [FileLayout, ShardedLayout])
def test_a_step_changes_only_at_its_commit(layout, path):
    distributed, step = DistributedState(Ranks(None), (), weights_only=True), layout(locate(path))

    def write(value):
        state = {"w": torch.tensor(value), "n": value}
        _, (archive, *shards), plan, records, _ = distributed.collect(state, layout)
        manifest = step.write(shards, plan, distributed.ranks)
        return lambda: step.commit(archive, records, manifest)

    def read():
        distributed.restore(step, state := {"w": torch.tensor(0), "n": 0}, strict=True)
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
