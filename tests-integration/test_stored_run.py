"""Each stored version of a step's hidden entries and its witness, on one rank and on several.

To add the current version's: run this file with its number.
"""

import collections
import dataclasses
import random
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader

import ckptio
from ckptio._cli import main
from testkit.compare import assert_identical
from testkit.kill import join_ranks, leave_ranks, run_ranks
from testkit.stored import STORED, releases

pytestmark = [releases("run"), pytest.mark.compat]

SAVED = 3  # Between two micro-batches.
LAST = 8
MICRO_BATCHES = 2


@dataclasses.dataclass
class Meter:
    recent: collections.deque
    counts: np.ndarray
    rng: random.Random


def train(folder, *, saves=False):
    """All its arithmetic is exact, so every build of torch gives the same bits."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = ckptio.ResumableLoader(DataLoader(torch.arange(float(LAST)), shuffle=True))
    meter = Meter(collections.deque(maxlen=5), np.zeros(LAST), random.Random(rank))
    state = {"model": trained, "optimizer": optimizer, "loader": loader, "meter": meter}
    state |= {"alias": meter.recent, "view": meter.counts[1:], "own": torch.zeros(1)}
    with ckptio.CheckpointManager(folder) as manager:
        done = manager.restore(state) or 0
        for step, batch in enumerate(loader, done + 1):
            trained(batch + torch.randint(4, ())).sum().backward()
            meter.recent.append(meter.rng.random())
            meter.counts[int(batch)] = step
            state["own"] += batch * (rank + 1)
            model.train(step < 2)
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            if saves and step == SAVED:
                manager.save(step, state)
    assert state["alias"] is meter.recent
    values = list(meter.recent), state["view"].tolist(), state["own"], model.training
    return (done, manager.stats()["resume"]), (model.weight.detach(), *values)


def step_a_pipeline(folder):
    """Return the saved step, and how many forward passes the next one leaves in the model."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.BatchNorm1d(1)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        stage = PipelineStage(model, 0, 1, torch.device("cpu"))
        with ckptio.CheckpointManager(folder) as manager:
            done = manager.restore(state) or 0
            before = int(model.num_batches_tracked)
            batch = torch.arange(4.0).view(4, 1)
            ScheduleGPipe(stage, MICRO_BATCHES, nn.functional.mse_loss).step(batch, target=batch)
            state["optimizer"].step()
            manager.save(done + 1, state)
        return done, int(model.num_batches_tracked) - before
    finally:
        dist.destroy_process_group()


def check(old, new):
    how, result = train(old)
    assert how == (SAVED, "identical")
    assert_identical(result, train(new)[1])


def test_it_goes_on_exactly_and_is_judged_by_its_witness(stored, tmp_path):
    check(shutil.copytree(stored / "one", tmp_path / "old"), tmp_path / "new")


def test_a_pipeline_goes_on_without_the_pass_that_infers_its_shapes(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    old = shutil.copytree(stored / "pipeline", tmp_path / "old")
    assert step_a_pipeline(old) == (1, MICRO_BATCHES)


def test_its_verdict_is_listed(stored, capsys):
    assert main(["ls", str(stored / "one")]) == 0
    assert capsys.readouterr().out.endswith("identical\n")


@pytest.mark.skipif(sys.platform == "win32", reason="the harness starts ranks only on POSIX")
@pytest.mark.slow
def test_each_rank_goes_on_with_its_own(stored, tmp_path):
    old = shutil.copytree(stored / "two", tmp_path / "old")
    assert all("done" in each for each in run_ranks(2, __file__, "read", old, tmp_path / "new"))


def on_a_rank(task, *folders):
    if task == "write":
        train(*folders, saves=True)
    else:
        check(*folders)
    print("done")
    leave_ranks()


def write(folder):
    train(folder / "one", saves=True)
    train(folder / "one")
    step_a_pipeline(folder / "pipeline")
    run_ranks(2, __file__, "write", folder / "two")


if __name__ == "__main__":
    if sys.argv[2:]:
        join_ranks()
        on_a_rank(*sys.argv[1:])
    else:
        write(STORED / f"run-{sys.argv[1]}")
