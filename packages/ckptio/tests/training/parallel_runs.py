"""Run by test_parallelism.py: `python parallel_runs.py SCENARIO FOLDER`."""

import contextlib
import copy
import os
import shutil
import sys
import time
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ckptio
import ckptio.distributed
from ckptio import CheckpointManager
from ckptio._base import meetings
from ckptio._base.ranks import Ranks
from ckptio._cli import main
from ckptio._storage.local import LocalStore
from testkit.archives import flip_bit
from testkit.compare import assert_identical, differences
from testkit.kill import fork_ranks
from testkit.waiting import wait_until

torch.set_num_threads(1)
warnings.filterwarnings("error", category=UserWarning, module="__main__")
FOLDER = Path(sys.argv[2])


def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(40, 200), nn.Dropout(), nn.Linear(200, 200), nn.Linear(200, 1)
    return nn.Sequential(*layers)


def step_once(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 40)).square().mean().backward()
    optimizer.step()


def values_of(model):
    parts = (getattr(each, "to_local", each.detach)() for each in model.parameters())
    return [each.detach().clone() for each in parts]


def compare_with_a_run_without_ckptio(rank, name, build, save_at=3, **options):
    """`build(restore)` returns the model to call, its optimizer and the state."""
    model, optimizer, _ = build(lambda state: None)
    torch.manual_seed(rank)
    for _ in range(6):
        step_once(model, optimizer)
    expected = values_of(model)
    for start, seed in (0, rank), (save_at, 99):
        with CheckpointManager(FOLDER / name, **options) as manager:

            def restore(state):
                torch.manual_seed(seed)  # noqa: B023
                assert (manager.restore(state) or 0) == start  # noqa: B023

            model, optimizer, state = build(restore)
            for step in range(start + 1, 7):
                step_once(model, optimizer)
                if step == save_at:
                    manager.save(step, state)
        assert not differences(values_of(model), expected), (name, start)


class Tricky(nn.Sequential):
    """It has a layer that it never uses, and one that two reentrant checkpoints share."""

    def forward(self, x):
        return self[3](
            checkpoint(
                self[2], checkpoint(self[2], self[0](x), use_reentrant=True), use_reentrant=True
            )
        )


def ddp_on_three_ranks_is_exact():
    def ddp(module=network, wrap=lambda m: m, hook=False, listed=False, late=False, **options):
        def build(restore):
            inner = module()
            state = {"model": inner, "optimizer": torch.optim.AdamW(inner.parameters())}
            if late:
                restore(state)
            model = DistributedDataParallel(inner, **options)
            if hook:
                own = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
                model.register_comm_hook(own, powerSGD_hook.powerSGD_hook)
                state |= {"hook": own} if listed else {}
            if not late:
                restore(state)
            return wrap(model), state["optimizer"], state

        return build

    builds = {
        "defaults": ddp(),
        "small buckets as views": ddp(bucket_cap_mb=0.05, gradient_as_bucket_view=True),
        "unused parameters": ddp(find_unused_parameters=True),
        "static": ddp(lambda: Tricky(*network(), nn.Linear(2, 2)), static_graph=True),
        "wrapped after the restore": ddp(late=True),
        "compiled": ddp(wrap=lambda model: torch.compile(model, backend="eager")),
        "PowerSGD": ddp(hook=True, listed=True),
        "PowerSGD, unlisted": ddp(hook=True, late=True),
    }

    def run(rank):
        for name, build in builds.items():
            compare_with_a_run_without_ckptio(rank, name, build)
        compare_with_a_run_without_ckptio(rank, "first step", ddp(), save_at=1)

    fork_ranks(3, run)
    assert torch.load(FOLDER / "defaults" / "step-000003.pt")["optimizer"]["state"][0]["step"] == 3


def zero_is_exact_and_loads_on_other_ranks():
    def build(restore, kind=ZeroRedundancyOptimizer):
        model = DistributedDataParallel(network())
        groups = [{"params": [*model.module[n].parameters()], "lr": n + 0.1} for n in (0, 2, 3)]
        optimizer = kind(groups, torch.optim.AdamW)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        restore(state := {"model": model, "optimizer": optimizer})
        return model, optimizer, state

    def whole(optimizer):
        optimizer.consolidate_state_dict()
        return None if dist.get_rank() else dict(sorted(optimizer.state_dict()["state"].items()))

    def run(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(ZeroRedundancyOptimizer, "consolidate_state_dict")
            compare_with_a_run_without_ckptio(rank, "run", build)
        _, optimizer, state = build(CheckpointManager(FOLDER / "run").restore)
        saved = whole(optimizer)
        meetings.PATIENCE_SECONDS = 0.2
        if rank == 0:  # As 0.2.0 had it.
            with CheckpointManager(FOLDER / "gathered") as manager:
                manager.save(1, state)
        return saved

    def load(rank, name):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*bit for bit")
            _, optimizer, _ = build(CheckpointManager(FOLDER / name).restore)
        return whole(optimizer)

    saved = fork_ranks(3, run)[0]
    assert len(saved) == 6
    for name in "run", "gathered":
        assert_identical(fork_ranks(2, load, name)[0], saved)


def fsdp1_is_exact():
    def build_with(kind, **options):
        def build(restore):
            model = fsdp.FullyShardedDataParallel(
                network(), device_id=torch.device("cpu"), **options
            )
            model.set_state_dict_type(model, kind)
            optimizer = torch.optim.AdamW(model.parameters())
            restore(state := {"model": model, "optimizer": optimizer})
            return model, optimizer, state

        return build

    def run(rank):
        warnings.simplefilter("ignore", FutureWarning)
        for kind in fsdp.StateDictType.FULL_STATE_DICT, fsdp.StateDictType.SHARDED_STATE_DICT:
            for is_original in False, True:
                build = build_with(kind, use_orig_params=is_original)
                compare_with_a_run_without_ckptio(rank, f"{kind.name} {is_original}", build)

    fork_ranks(2, run)


def one_name_may_have_several_values():
    def build(rank, value, rows=2):
        """Two stages with equal keys over two ranks each, and an expert on each rank of a stage."""
        mesh = init_device_mesh(
            "cpu", (rows, dist.get_world_size() // rows), mesh_dim_names=("pp", "dp")
        )
        stage, place = mesh.get_coordinate()
        dense = nn.Linear(300, 300, bias=False)
        nn.init.constant_(dense.weight, value + stage)
        expert = nn.Linear(1, 1 + place, bias=False)
        nn.init.constant_(expert.weight, value + place)
        parts = {"dense": fsdp.fully_shard(dense, mesh=mesh["dp"]), "expert": expert}
        model = nn.ModuleDict(parts | {"head": nn.Linear(2, 2, bias=False)})
        nn.init.constant_(model.head.weight, value)
        total = DTensor.from_local(torch.full([2], value + rank), mesh["dp"], [Partial()])
        return {"model": model, "total": total}

    def contents(state):
        return [*values_of(state["model"])[:3], state["total"].to_local()]

    def run(rank):
        state = build(rank, 10.0)
        average = {"weight": state["model"].dense.weight.detach() * 2}
        with CheckpointManager(FOLDER / "run") as manager:
            manager.save(1, state | {"average": average})
            manager.restore(resumed := build(rank, 0.0) | {"average": {}})
            assert_identical(contents(resumed), contents(state))
            assert_identical(resumed["average"]["weight"].to_local(), average["weight"].to_local())
            with pytest.raises(
                ValueError, match=r"several values.*Resume with the saved run's mesh"
            ):
                manager.restore(build(rank, 0.0, rows=1))

    def refuse(rank):
        before = contents(state := build(rank, 0.0, rows=1))
        with pytest.raises(ValueError, match=r"dense\.weight; expert\.weight had different values"):
            CheckpointManager(FOLDER / "run").restore(state)
        assert_identical(contents(state), before)
        with pytest.warns(UserWarning, match="not restored|bit for bit"):
            CheckpointManager(FOLDER / "run").restore(state, strict=False)
        assert [each.mean().item() for each in contents(state)[:3]] == [0, rank, 10]

    fork_ranks(4, run)
    fork_ranks(2, refuse)
    size = sum(each.stat().st_size for each in (FOLDER / "run").rglob("*"))
    assert size < 1.1 * 4 * (300 * 300 * 4)  # Two stages, and their averages.
    assert main(["convert", str(FOLDER / "run"), str(FOLDER / "whole.pt")]) == 0
    experts = torch.load(FOLDER / "whole.pt")["model"]["expert.weight"]
    assert {k: v.tolist() for k, v in experts.items()} == {"rank 0": [[10]], "rank 1": [[11], [11]]}


def a_pipeline_may_be_cut_anew():
    def build(layers, seed=0, shard=False):
        torch.manual_seed(seed)
        every = {f"layer{n}": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for n in range(5)}
        model = nn.Sequential(OrderedDict((f"layer{n}", every[f"layer{n}"]) for n in layers))
        if shard:
            fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def by_name(state):
        optimizer = state["optimizer"]
        found = {n: {"": p, **optimizer.state[p]} for n, p in state["model"].named_parameters()}
        whole = lambda t: getattr(t, "full_tensor", t.clone)().detach()  # noqa: E731
        return {(n, key): whole(t) for n, each in found.items() for key, t in each.items()}

    def save(rank):
        state = build([[0, 1, 2], [3, 4]][rank])
        for layer in state["model"]:
            layer(torch.randn(3, 4)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        with CheckpointManager(FOLDER / "run") as manager:
            manager.save(1, state | {f"only on {rank}": [rank]})
        return by_name(state)

    def load(rank, cut, shard=False):
        own = {f"only on {n}": None for n in range(2) if n % len(cut) == rank}
        state = build(cut[rank], 1, shard) | own
        with warnings.catch_warnings(), CheckpointManager(FOLDER / "copy") as manager:
            warnings.filterwarnings("ignore", ".*for 2 ranks, and there are [13]")
            manager.restore(state, 1)
            manager.save(2, state)  # It would warn of another rank's entry as dropped.
        assert [state[name] for name in own] == [[int(name[-1])] for name in own]
        return by_name(state)

    def lose_a_layer(rank):
        with pytest.raises(ValueError, match=r"layer2\.0\.weight is not in the module"):
            CheckpointManager(FOLDER / "run").restore(build([[0, 1], [3, 4]][rank]))

    def load_with_torch_alone(rank):
        state = build(range(5), 1, shard=True)
        model, optimizer = get_state_dict(*state.values())
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=FOLDER / "run/step-000001")
        set_state_dict(*state.values(), model_state_dict=model, optim_state_dict=optimizer)
        return by_name(state)

    def joined(parts):
        return dict(sorted(item for part in parts for item in part.items()))

    saved = joined(fork_ranks(2, save))
    shutil.copytree(FOLDER / "run", FOLDER / "copy")
    for cut in [[0], [4, 3, 2, 1]], [[0, 1], [2], [3, 4]], [range(5)]:
        assert_identical(joined(fork_ranks(len(cut), load, cut)), saved)
    assert_identical(joined(fork_ranks(2, load, [range(5)] * 2, True)[:1]), saved)
    assert_identical(joined(fork_ranks(2, load_with_torch_alone)[:1]), saved)
    fork_ranks(2, lose_a_layer)


def small_differences_stay_in_one_file_and_large_ones_leave_rank_0():
    def build(rank, size=1):
        model = DistributedDataParallel(nn.Sequential(network(), nn.BatchNorm1d(1)))
        optimizer = torch.optim.AdamW(model.parameters())
        agent = {"model": model, "generator": np.random.default_rng(rank), "seen": 0}
        return {"agent": agent, "optimizer": optimizer, "replay": torch.zeros(size), "count": 0}

    def contents(state):
        agent = state["agent"]
        random = agent["generator"].bit_generator.state
        trained = agent["model"].state_dict(), state["optimizer"].state_dict()
        return copy.deepcopy([trained, random, agent["seen"], state["replay"], state["count"]])

    def run(rank, name, size, is_local=False, **options):
        state = build(rank, size)
        model = state["agent"]["model"]
        torch.manual_seed(rank)
        with model.no_sync() if is_local else contextlib.nullcontext():
            step_once(model, state["optimizer"])
        state["replay"].normal_()
        state["count"] = state["agent"]["seen"] = 10 + rank
        sent = [0]
        send = Ranks._send
        Ranks._send = lambda self, data, to: (sent.append(len(data)), send(self, data, to))
        with CheckpointManager(FOLDER / name, **options) as manager:
            manager.save(1, state)
            manager.restore(resumed := build(7, size))
            assert_identical(contents(resumed), contents(state))
            assert sum(sent) < 200_000
            return os.path.basename(manager.path(1))

    def grow(rank):
        with pytest.warns(UserWarning, match="for 2 ranks, and there are 3"):
            CheckpointManager(FOLDER / "small").restore(state := build(rank))
        assert state["count"] == [10, 11, 10][rank]
        assert state["agent"]["model"].module[1].num_batches_tracked == 1
        with pytest.raises(ValueError, match=r"replay had different values on the 2 ranks"):
            CheckpointManager(FOLDER / "large").restore(build(rank, 2 << 20))
        with pytest.warns(UserWarning, match="keeps its current one"):
            CheckpointManager(FOLDER / "listed", per_rank=["replay"]).restore(
                state := build(rank, 2 << 20)
            )
        assert bool(state["replay"].any()) == (rank < 2)

    def run_all(rank):
        return [
            run(rank, "small", 1),
            run(rank, "large", 2 << 20),
            run(rank, "listed", 2 << 20, per_rank=["replay"]),
            run(rank, "local steps", 1, is_local=True),
        ]

    assert fork_ranks(2, run_all)[0] == ["step-000001.pt", *["step-000001"] * 3]
    assert torch.load(FOLDER / "small" / "step-000001.pt")["count"] == 10
    fork_ranks(3, grow)


def no_process_group_is_needed():
    def build(rank):
        model = DistributedDataParallel(network())
        torch.manual_seed(rank)
        data = {"generator": np.random.default_rng(rank)}
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "data": data}

    def draws(state):
        return torch.rand(()).item(), state["data"]["generator"].random()

    def train(state, manager, saves):
        for step in 1, 2, 3:
            step_once(state["model"], state["optimizer"])
            if manager.should_save(step) and saves:
                manager.save(step, state)

    def only_rank_0_saves(rank):
        with CheckpointManager(FOLDER / "first", save_every=1) as manager:
            assert manager.restore(state := build(rank)) is None
            train(state, manager, saves=rank == 0)
        expected = draws(state)
        dist.barrier()
        fresh = draws(build(rank))
        manager = CheckpointManager(FOLDER / "first")
        told = pytest.warns(UserWarning, match=f"of rank 0 alone. Rank {rank} keeps its")
        with told if rank else contextlib.nullcontext():
            assert manager.restore(state := build(rank)) == 3
        assert draws(state) == (fresh if rank else expected)
        assert manager.restore(state) == 3  # They are told once.
        if rank == 0:
            assert manager.restore(state, 2) == 2

    def only_rank_0_has_a_manager(rank):
        state = build(rank)
        if rank == 0:
            with CheckpointManager(FOLDER / "alone", save_every="1h") as manager:
                assert (manager.restore(state), manager.should_save(1)) == (None, False)
                manager.save(1, state)

    def each_has_its_own_folder(rank, folder):
        with CheckpointManager(folder) as manager:
            manager.save(1 + rank, state := build(rank))
            expected = draws(state)
        assert CheckpointManager(folder).restore(state := build(7)) == 1 + rank
        assert draws(state) == expected

    def equal_paths_lead_to_other_disks(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalStore, "identity", lambda store: Path(store.address).name)
            with CheckpointManager(folder := FOLDER / f"disk {rank}" / "run") as manager:
                manager.save(1, state := build(rank))
                expected = draws(state)
            assert CheckpointManager(folder).restore(state := build(7)) == 1
            assert draws(state) == expected

    def one_is_late(rank):
        with CheckpointManager(FOLDER / "late") as manager:
            state = {"count": rank}
            if rank:
                wait_until(manager.steps, seconds=120)
            told = pytest.warns(UserWarning, match="saved step 1 without this rank's part")
            with told if rank else contextlib.nullcontext():
                manager.save(1, state)
            dist.barrier()
            time.sleep(rank * 2 * meetings.PATIENCE_SECONDS)
            manager.save(2, state)
            assert (manager.restore(state := {"count": None}), state) == (2, {"count": rank})

    def all_save_by_a_clock(rank):
        with CheckpointManager(FOLDER / "clock", save_every="0.05s", keep_last=None) as manager:
            for step in range(1, 60):
                time.sleep(0.002 * (1 + rank))
                if manager.should_save(step):
                    manager.save(step, {"count": rank})
            return manager.steps()

    def run(rank):
        meetings.PATIENCE_SECONDS = 1.0
        only_rank_0_saves(rank)
        meetings.PATIENCE_SECONDS = 0.3
        only_rank_0_has_a_manager(rank)
        each_has_its_own_folder(rank, FOLDER / f"rank {rank}")
        dist.barrier()
        one_is_late(rank)
        meetings.PATIENCE_SECONDS = 10.0
        equal_paths_lead_to_other_disks(rank)
        return all_save_by_a_clock(rank)

    first, second = fork_ranks(2, run)
    assert first == second != []


def each_node_may_have_its_own_disk():
    mirror = FOLDER / "mirror"

    def build(seed):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        model = nn.Sequential(fsdp.fully_shard(network(seed), mesh=mesh), nn.Linear(1, 1))
        model[0][0].requires_grad_(False)
        return {"model": model, "optimizer": torch.optim.AdamW(model[0].parameters())}

    def manager_of(rank, **options):
        folder = FOLDER / f"node {rank // 2}"
        return CheckpointManager(folder, mirror=mirror, keep_last=2, frozen_once=True, **options)

    def train(rank, steps):
        written = []
        put = LocalStore.put
        LocalStore.put = lambda self, *a, **k: (
            written.append(Path(self.address)),
            put(self, *a, **k),
        )
        with manager_of(rank) as manager:
            done = manager.restore(state := build(0)) or 0
            for step in range(done + 1, done + steps + 1):
                step_once(state["model"], state["optimizer"])
                manager.save(step, state)
        uploads = [each.name for each in written if mirror in each.parents and "shard" in each.name]
        assert uploads
        assert all(name.endswith(f"-{rank}.distcp") for name in uploads)
        return values_of(state["model"]), torch.rand(3)

    def load(rank):
        manager = manager_of(rank)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Step [0-9] can't be copied")
            step = manager.restore(state := build(5))
            manager.close()
        return step, (values_of(state["model"]), torch.rand(3))

    def steps_in(name):
        return sorted(int(each.name[5:]) for each in (FOLDER / name).glob("step-*"))

    def refuse(rank):
        own = FOLDER / f"bare {rank // 2}"
        with pytest.raises(OSError, match="With a disk on each node, pass mirror="):
            CheckpointManager(own, process_group=dist.group.WORLD).save(1, build(0))
        with pytest.raises(OSError, match="Rank 0 can't see shard"):
            ckptio.distributed.save(build(0), own / "step")
        dist.barrier()
        assert not list(own.rglob("*.distcp")) + list(own.rglob(".metadata"))

    saved = [(4, each) for each in fork_ranks(4, train, 4)]
    assert steps_in("node 0") == steps_in("node 1") == [3, 4]
    assert steps_in("mirror")[-1] == 4
    assert main(["verify", str(mirror)]) == main(["verify", str(FOLDER / "node 0")]) == 0

    shutil.rmtree(mirror)  # As if the run had been killed before any upload.
    assert_identical(fork_ranks(4, load), saved)
    assert main(["verify", str(mirror / "step-000004")]) == 0
    (shard,) = (FOLDER / "node 1" / "step-000004").glob("*-2.distcp")
    flip_bit(shard, shard.stat().st_size // 2)
    assert_identical(fork_ranks(4, load), saved)
    for node in "node 1", "node 0":
        shutil.rmtree(FOLDER / node)
        assert_identical(fork_ranks(4, load), saved)
    fork_ranks(4, train, 3)
    assert steps_in("node 0") == steps_in("node 1") == [6, 7]
    fork_ranks(4, refuse)


globals()[sys.argv[1]]()
print("done")
