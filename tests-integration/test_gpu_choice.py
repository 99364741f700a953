"""A run is right on whichever GPU it is given, and however it names that."""

import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ckptio
import ckptio.distributed
import schedcb
from statecache import SpikeGuard, StateCacher, rollback
from testkit.compare import assert_identical
from testkit.kill import join_ranks, leave_ranks, run_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Average:
    """It keeps the tensors that it is given, as many an EMA does."""

    def __init__(self):
        self.weight = None

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


class Run:
    def __init__(self, device, seed, average_on=None):
        gc.collect()
        torch.manual_seed(seed)
        self.device = device
        self.average_on = average_on or device
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(device)
        self.optimizer = torch.optim.NAdam(self.model.parameters())
        self.average = Average()
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "average")}
        self.state["rng"] = ckptio.RNGState()

    def train(self):
        for _ in range(3):
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 8, device=self.device)).square().sum().backward()
            self.optimizer.step()
            weight = self.model[0].weight.detach().to(self.average_on, copy=True)
            previous = weight if self.average.weight is None else self.average.weight
            self.average.weight = previous.lerp(weight, 0.5)
        return [self.model[0].weight.tolist(), self.average.weight.tolist()]


def save(run, folder, sharded):
    if sharded:
        ckptio.distributed.save(run.state, folder)
    else:
        with ckptio.CheckpointManager(folder) as manager:
            manager.save(1, run.state)


def restore(run, folder, sharded):
    if sharded:
        ckptio.distributed.restore(run.state, folder)
    else:
        ckptio.CheckpointManager(folder).restore(run.state)


@pytest.mark.simulated
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("is_current", [False, True])
@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (1, 1)])
def test_a_run_goes_on_exactly_on_another_gpu(before, after, is_current, sharded, tmp_path):
    with torch.cuda.device(before if is_current else 0):
        first = Run(f"cuda:{before}", seed=0)
        first.train()
        save(first, tmp_path, sharded)
        expected = first.train()
        del first
    with torch.cuda.device(after if is_current else 0):
        second = Run(f"cuda:{after}", seed=1)
        restore(second, tmp_path, sharded)
        assert second.train() == expected


@pytest.mark.simulated
@pytest.mark.parametrize("sharded", [False, True])
def test_what_has_a_gpu_of_its_own_stays_there(sharded, tmp_path):
    first = Run("cuda:0", seed=0, average_on="cuda:1")
    first.train()
    save(first, tmp_path, sharded)
    expected = first.train()
    del first
    second = Run("cuda:0", seed=1, average_on="cuda:1")
    restore(second, tmp_path, sharded)
    assert second.train() == expected


@pytest.mark.simulated
def test_two_nodes_of_one_gpu_go_on_as_one_node_of_two_and_back(tmp_path):
    outputs = run_ranks(2, __file__, "nodes", tmp_path)
    assert all("done" in each for each in outputs)


def change_nodes(folder):
    def manager(name):
        return ckptio.CheckpointManager(folder / name, process_group=dist.group.WORLD)

    def job(name, device, later_device):
        torch.cuda.set_device(device)
        first = Run("cuda", seed=0)
        first.train()
        torch.cuda.manual_seed(dist.get_rank())
        with manager(name) as each:
            each.save(1, first.state)
        expected = first.train()
        del first
        torch.cuda.set_device(later_device)
        second = Run("cuda", seed=1)
        with manager(name) as each:
            each.restore(second.state)
        assert second.train() == expected

    job("a", 0, dist.get_rank())
    job("b", dist.get_rank(), 0)


@pytest.mark.cuda
def test_a_guard_works_in_a_group_with_a_backend_only_for_gpus(tmp_path):
    assert all("done" in each for each in run_ranks(2, __file__, "guard", tmp_path))


def guard_together():
    guard = SpikeGuard(nn.Linear(2, 2).cuda(), process_group=dist.group.WORLD)
    assert not guard.observe(torch.ones((), device="cuda"))
    assert guard.observe(float("nan") if dist.get_rank() else 1.0)


@pytest.fixture
def on_the_gpu_by_default():
    with torch.device("cuda"):
        yield


def noisy(samples):
    return torch.stack(samples) + torch.rand(len(samples))


LOADERS = {
    "in order": lambda: DataLoader(torch.arange(8), 2, collate_fn=noisy),
    "shuffled": lambda: DataLoader(
        torch.arange(8), 2, shuffle=True, generator=torch.Generator("cuda").manual_seed(0)
    ),
    "a list": lambda: [torch.full((2,), number) for number in range(4)],
}


@pytest.mark.cuda
@pytest.mark.usefixtures("on_the_gpu_by_default")
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_gives_the_bare_ones_batches_with_the_gpu_as_default(kind):
    def steps(batches):
        return [(batch + torch.rand(2)).tolist() for batch in batches]

    torch.manual_seed(0)
    bare = LOADERS[kind]()
    expected = steps(bare) + steps(bare)
    torch.manual_seed(0)
    loader = ckptio.ResumableLoader(LOADERS[kind]())
    batches = iter(loader)
    found = steps([next(batches)])
    saved = loader.state_dict(), ckptio.RNGState().state_dict()
    assert found + steps(batches) + steps(loader) == expected
    resumed = ckptio.ResumableLoader(LOADERS[kind]())
    resumed.load_state_dict(saved[0])
    ckptio.RNGState().load_state_dict(saved[1])
    assert found + steps(resumed) + steps(resumed) == expected


@pytest.mark.cuda
@pytest.mark.usefixtures("on_the_gpu_by_default")
@pytest.mark.parametrize("kind", ["in order", "shuffled"])
def test_so_does_a_seeded_loader_resume(kind):
    loader = ckptio.ResumableLoader(LOADERS[kind](), seed=0)
    batches = iter(loader)
    next(batches)
    resumed = ckptio.ResumableLoader(LOADERS[kind](), seed=0)
    resumed.load_state_dict(loader.state_dict())
    assert_identical(list(resumed), list(batches))


@pytest.mark.cuda
@pytest.mark.usefixtures("on_the_gpu_by_default")
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("options", [{}, {"background": False}, {"frozen_once": True}])
def test_the_rest_works_with_the_gpu_as_default(options, sharded, tmp_path):
    def make(seed):
        run = Run("cuda", seed)
        run.model[0].bias.requires_grad_(False)
        schedule = schedcb.CosineAnnealingLR(interval="step", warmup=2)
        run.state["schedule"] = schedule.attach(run.optimizer, total_steps=20)
        return run

    first = make(seed=0)
    first.train()
    with rollback(*first.state.values()):
        first.train()
    if sharded:
        save(first, tmp_path, sharded)
    else:
        with ckptio.CheckpointManager(tmp_path, **options) as manager:
            manager.save(1, first.state)
    expected = first.train()
    second = make(seed=1)
    restore(second, tmp_path, sharded)
    assert second.train() == expected


@pytest.mark.cuda
@pytest.mark.usefixtures("on_the_gpu_by_default")
@pytest.mark.parametrize("in_memory", [True, False])
def test_a_host_tensor_stays_there_with_the_gpu_as_default(in_memory, tmp_path):
    values = [torch.arange(100_000), torch.arange(100_000, device="cpu")]
    ckptio.save(values, tmp_path / "a.pt")
    ckptio.save_async(values, tmp_path / "b.pt").result()
    cacher = StateCacher(in_memory=in_memory)
    cacher.store("values", values)
    assert_identical(cacher.retrieve("values"), values)
    assert_identical(ckptio.load(tmp_path / "a.pt"), values)
    assert_identical(ckptio.load(tmp_path / "b.pt", mmap=True), values)


if __name__ == "__main__":
    join_ranks("cuda:gloo" if sys.argv[1] == "guard" else "gloo")
    if sys.argv[1] == "guard":
        guard_together()
    else:
        change_nodes(Path(sys.argv[2]))
    print("done")
    leave_ranks()
