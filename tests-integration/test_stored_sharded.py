"""A sharded run of each format goes on exactly. To add one, run this file with its number."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptio
from testkit.compare import assert_identical
from testkit.kill import join_ranks, leave_ranks, run_ranks
from testkit.stored import STORED


@pytest.mark.slow
@pytest.mark.compat
@pytest.mark.parametrize("number", [1, 2])
def test_a_sharded_run_goes_on(number, tmp_path):
    shutil.copytree(STORED / f"sharded-{number}", tmp_path / "run")
    assert all("done" in each for each in run_ranks(2, __file__, "read", tmp_path / "run"))


def build():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    model = nn.Module()
    whole = torch.arange(15.0).view(5, 3)
    model.weight = nn.Parameter(distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))
    model.scale = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)  # Its arithmetic is exact.
    torch.manual_seed(dist.get_rank())
    return {"model": model, "optimizer": optimizer, "rng": ckptio.RNGState(), "draws": []}


def train(state, steps):
    for _ in range(steps):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach() + 1
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["draws"].append(torch.randint(1000, ()).item())
    return [state["model"].weight.full_tensor(), state["model"].scale, state["draws"]]


def on_a_rank(task, folder):
    expected = train(build(), 4)
    options = {"process_group": dist.group.WORLD, "per_rank": ["draws"]}
    with ckptio.CheckpointManager(folder, **options) as manager:
        state = build()
        if task == "write":
            train(state, 2)
            manager.save(2, state)
        else:
            assert manager.restore(state) == 2
            assert_identical(train(state, 2), expected)
            manager.save(4, state)
    print("done")
    leave_ranks()


if __name__ == "__main__":
    if sys.argv[2:]:
        join_ranks()
        on_a_rank(*sys.argv[1:])
    else:
        run_ranks(2, __file__, "write", STORED / f"sharded-{sys.argv[1]}")
