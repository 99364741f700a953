"""Each stored version of a manager's folder, with all that it can hold, still opens whole.

To add the current version's: run this file with the new folder's path.
"""

import math
import shutil
import sys

import pytest
import torch

import ckptio
from testkit.compare import assert_identical
from testkit.stored import releases

pytestmark = [releases("manager"), pytest.mark.compat]

SETTINGS = {"keep_last": 1, "keep_best": 1, "monitor": "score", "frozen_once": True}


def state_at(step):
    model = torch.nn.Linear(3, 2)
    model.weight.requires_grad_(False).copy_(torch.arange(6.0).view(2, 3) * bool(step))
    model.bias.data.fill_(step)
    return {"model": model}


def test_milestones_late_metrics_nan_and_frozen_parameters(stored, tmp_path):
    shutil.copytree(stored / "run", folder := tmp_path / "run")
    with ckptio.CheckpointManager(folder, **SETTINGS) as manager:
        assert (manager.steps(), manager.metrics(1)) == ([1, 3, 4, 5], {"score": 0.5})
        with pytest.warns(UserWarning, match="Step 5 has NaN in its weights.*back to step 4"):
            assert manager.restore(state := state_at(0)) == 4
        assert_identical(state["model"].state_dict(), state_at(4)["model"].state_dict())
        manager.save(6, state)
        assert manager.steps() == [1, 3, 6]
    assert len(list(folder.glob("frozen-*"))) == 1


def test_a_step_that_was_abandoned_is_not_taken_from_the_mirror(stored):
    assert ckptio.CheckpointManager(stored / "mirror").steps() == [1, 9]
    assert ckptio.CheckpointManager(stored / "run", mirror=stored / "mirror").steps()[-1] == 5


def write(folder):
    def manager(mirror, **options):
        return ckptio.CheckpointManager(f"{folder}/run", mirror=f"{folder}/{mirror}", **options)

    with manager("mirror", **SETTINGS) as first:
        first.save(1, state_at(1))
        first.add_metrics(1, {"score": 0.5})
        first.save(9, state_at(9))
    with manager("other", keep_every=2, **SETTINGS) as second:
        second.restore(state_at(0), 1)
        second.save(3, state_at(3))
    with manager("other", **SETTINGS) as third:
        third.restore(state_at(0))
        third.save(4, state_at(4))
        third.save(5, state_at(math.nan))
    shutil.rmtree(f"{folder}/other")


if __name__ == "__main__":
    write(sys.argv[1])
