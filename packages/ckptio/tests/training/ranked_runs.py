"""Run by test_ranks.py, once for each rank: `python ranked_runs.py SCENARIO FOLDER`."""

import copy
import math
import shutil
import signal
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptio
import ckptio.distributed
from testkit.archives import flip_bit
from testkit.compare import assert_identical
from testkit.disk import Disk
from testkit.kill import join_ranks, leave_ranks

join_ranks()
scenario, folder = sys.argv[1:]
RANK, SIZE, WORLD = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
DISK = Disk()


def on(rank, action):
    dist.barrier()
    if rank == RANK:
        action()
    dist.barrier()


def replicated():
    options = {"process_group": WORLD, "per_rank": ["seen"], "stop_signals": [signal.SIGUSR1]}
    with ckptio.CheckpointManager(f"{folder}/run", **options) as manager:
        torch.manual_seed(RANK)
        state = {"w": torch.ones(9), "seen": [RANK], "rng": ckptio.RNGState()}
        assert manager.restore(state) is None
        manager.save(1, state)
        expected = torch.rand(3)
        manager.save(2, state)
        manager.wait()
        on(0, lambda: flip_bit(Path(manager.path(2)), 100))
        state["seen"] = None
        with pytest.warns(UserWarning, match="Skipping step 2"):
            assert manager.restore(state) == 1
        assert_identical([state["seen"], torch.rand(3)], [[RANK], expected])

        assert not manager.should_stop()
        on(1, lambda: signal.raise_signal(signal.SIGUSR1))
        assert manager.should_stop()

        with pytest.raises(ValueError, match=r"different steps: \[3, 4\]"):
            manager.save(3 + RANK, state)
        with pytest.raises(TypeError, match=r"state\['seen'\]"):
            manager.save(3, state | {"seen": iter([]) if RANK else 0})
        with pytest.raises(ValueError, match=r"shape \(1,\)"):
            manager.restore(state | {"w": torch.ones(1 if RANK else 9)}, 1)
        DISK.failures = 1
        manager.save(3, state)
        with pytest.raises(OSError, match="No space"):
            manager.wait()


def agreeing():
    options = {"process_group": WORLD, "keep_last": 1, "keep_best": 1, "monitor": "loss"}
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    DISK.before_write = lambda write=DISK.before_write: (time.sleep(0.3), write())
    with ckptio.CheckpointManager(folder, **options) as manager:
        for step in 1, 2:
            manager.save(step, {"model": model}, {"loss": -step})
            assert (manager.best_step(), manager.steps()) == (step, [step])
            assert Path(manager.path(step)).exists()
        for rank in range(SIZE):  # One rank alone may ask.
            manager.save(3 + rank, {"model": model}, {"loss": 0})
            assert rank != RANK or manager.steps() == [2, 3 + rank]
        manager.wait()
        DISK.failures = 1
        manager.save(9, {"model": model}, {"loss": -9})
        assert manager.best_step() == 2
        with pytest.raises(OSError, match="No space"):
            manager.wait()

        manager.restore({"model": (bare := nn.Linear(2, 2))})
        assert_identical(bare.state_dict(), model.module.state_dict())
        before = (other := nn.Linear(2, 2 + RANK)).bias.tolist()
        with pytest.raises(ValueError, match="size mismatch"):  # It fits on rank 0.
            manager.restore({"model": other})
        assert other.bias.tolist() == before


def between_micro_batches():
    """Under DDP's `no_sync` each rank has gradients of its own, and under FSDP2 it has shards."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def run(name, is_sharded, stop):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(), nn.Linear(7, 1))
        if is_sharded:
            parallel = fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
        else:
            parallel = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(RANK)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        data = {"generator": np.random.default_rng(RANK), "sum": np.zeros(4, "f4")}
        state = {"agent": {"models": [model], "optimizers": [optimizer]}, "data": data}
        with ckptio.CheckpointManager(f"{folder}/{name}", process_group=WORLD) as manager:
            for step in range((manager.restore(state) or 0) + 1, stop + 1):
                data["sum"] += data["generator"].random(4, "f4")
                with parallel.no_sync() if step % 3 and not is_sharded else nullcontext():
                    parallel(torch.tensor(data["sum"][None])).sum().backward()
                if step % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
            manager.save(stop, state)
        return [(each.to_local() if is_sharded else each).tolist() for each in model.parameters()]

    warnings.simplefilter("error", UserWarning)
    for is_sharded in False, True:
        run(f"resumed {is_sharded}", is_sharded, 5)
        assert run(f"resumed {is_sharded}", is_sharded, 9) == run(f"{is_sharded}", is_sharded, 9)


def terminated():
    with ckptio.CheckpointManager(folder, save_every=10**6, process_group=WORLD) as manager:
        for step in range(1, 10**6):
            if manager.should_save(step):
                manager.save(step, {"step": step})
            if (step, RANK) == (5, 1):
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.001)


def sharded_state(seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(), nn.BatchNorm1d(7), nn.Linear(7, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
    torch.manual_seed(seed + RANK)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rng": ckptio.RNGState(), "log": {"steps": []}}
    return state | {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(5, 4)).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["log"]["steps"].append(1)


def whole(state):
    optimizer = state["optimizer"]
    tensors = dict(state["model"].named_parameters())
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}.{name}": value for name, value in moments.items()}
    gathered = {
        k: getattr(v, "full_tensor", v.clone)().detach().clone() for k, v in tensors.items()
    }
    return gathered | {"log": state["log"], "lr": optimizer.param_groups[0]["lr"]}


def sharded():
    state = sharded_state(0)
    with ckptio.CheckpointManager(folder, keep_last=2, process_group=WORLD) as manager:
        for step in 1, 2, 3:
            train(state, 1)
            manager.save(step, state, {"loss": step})
        assert (manager.steps(), manager.metrics(3)) == ([2, 3], {"loss": 3})
        train(state, 1)

        def lose_a_shard():
            filesystem = ckptio.get_filesystem(folder)
            filesystem.invalidate_cache()
            filesystem.rm_file(*filesystem.glob(f"{manager.path(3)}/shard-*-1.distcp"))

        on(0, lose_a_shard)
        with pytest.warns(UserWarning, match="Skipping step 3.*is missing"):
            assert manager.restore(resumed := sharded_state(5)) == 2
        train(resumed, 2)
        assert_identical(expected := whole(resumed), whole(state))
        manager.save(4, resumed)
        assert manager.steps() == [2, 4]
        on(0, lambda: ckptio.save(expected, f"{folder}/expected.pt"))

        with pytest.raises(ValueError, match=r"is sharded, and the ranks \[0\] have not listed it"):
            manager.save(5, resumed | ({"extra": resumed["model"][0].weight} if RANK else {}))


def sharded_in_the_background():
    def refuse(*arguments, **options):
        raise AssertionError("The manager has used the training group.")

    state = sharded_state(0)
    for overlap in False, True:
        run = Path(folder, str(overlap))
        with ckptio.CheckpointManager(run, process_group=WORLD, overlap=overlap) as manager:
            train(state, 1)
            expected = copy.deepcopy(whole(state))
            DISK.hold()
            with pytest.MonkeyPatch.context() as patch:
                for name in "allgather", "allreduce", "broadcast", "gather", "scatter", "barrier":
                    patch.setattr(dist.ProcessGroup, name, refuse)
                manager.save(1, state)
                assert not manager.should_stop()
            train(state, 2)  # Its collectives run while the save is under way.
            assert not (run / "step-000001" / ".metadata").exists()
            DISK.is_free.set()
            assert manager.steps() == [1]

            for step, rank, only in (1, 1, "shard"), (2, 1, "shard"), (3, 0, ".metadata"):
                DISK.failures, DISK.only = rank == RANK, only
                manager.save(step, state)
                with pytest.raises(OSError, match="No space"):
                    manager.wait()
                assert [len(list(each.iterdir())) for each in run.glob("step-*")] == [SIZE + 1]
                dist.barrier()
            DISK.only = ""
            assert manager.restore(resumed := sharded_state(5)) == 1
            assert_identical(whole(resumed), expected)


def sharded_wrappers():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")

    def build(seed, wrap, outputs=2):
        torch.manual_seed(seed)
        model = nn.Sequential(wrap(nn.Linear(128, 128)), nn.Linear(128, outputs))
        fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
        return {"model": model, "optimizer": AdamW8bit(model.parameters())}

    def weights_after_a_step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(128.0).sin() + RANK).square().sum().backward()
        state["optimizer"].step()
        return [each.full_tensor().detach().clone() for each in state["model"].parameters()]

    saved = weights_after_a_step(straight := build(0, torch.compile))
    ckptio.distributed.save(straight, folder)
    ckptio.distributed.restore(resumed := build(1, lambda module: module), folder)
    for _ in range(2):
        assert_identical(weights_after_a_step(resumed), weights_after_a_step(straight))
    with pytest.raises(ValueError, match=r"size mismatch for 1\.weight"):
        ckptio.distributed.restore(new_head := build(2, torch.compile, outputs=4), folder)
    with pytest.warns(UserWarning, match=r"not restored.*1\.weight"):
        ckptio.distributed.restore(new_head, folder, strict=False)
    assert_identical(next(new_head["model"].parameters()).full_tensor().detach(), saved[0])
    weights_after_a_step(new_head)


def long_run():
    def build(seed):
        state = sharded_state(seed)
        state["model"][0].requires_grad_(False)
        return state

    local, mirror = folder.split(",")
    options = {"process_group": WORLD, "mirror": mirror, "frozen_once": True, "keep_last": 1}
    state = build(0)
    with ckptio.CheckpointManager(local, save_every="0.05s", keep_every=2, **options) as manager:
        answers = []
        for _ in range(300):
            time.sleep(0.001 * RANK)
            answers.append(manager.should_save(1))
        dist.all_gather_object(everyones := [None] * SIZE, answers)
        assert everyones == [answers] * SIZE
        assert any(answers)
        for step in 1, 2, 3, 4:
            train(state, 1)
            if (step, RANK) == (3, 1):
                state["model"][0].weight.data.to_local()[0, 0] += 1
            manager.save(step, state)
        expected = copy.deepcopy(whole(state))
        on(0, lambda: ckptio.save(expected, f"{local}.pt"))
        on(1, lambda: state["model"][2].weight.data.to_local().fill_(math.nan))
        with pytest.warns(UserWarning, match="Step 5 has NaN in its weights"):  # noqa: PT031
            manager.save(5, state)
            manager.wait()
    on(0, lambda: shutil.rmtree(local))
    with ckptio.CheckpointManager(local, **options) as manager:
        with pytest.warns(UserWarning, match="last good step is 4"):
            assert [manager.restore(build(1), step) for step in manager.follow(timeout=0)] == [5]
        assert manager.restore(resumed := build(1), 4) == 4
        assert_identical(whole(resumed), expected)
        manager.save(5, resumed)


def one_shard_each(value, group=WORLD):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = DeviceMesh.from_group(group, "cpu")
    return {"w": DTensor.from_local(torch.tensor([value]), mesh, [Shard(0)])}


def two_writers():
    """Ranks 0 and 1 are a run, and ranks 2 and 3 are its requeued job."""
    group, _ = dist.new_subgroups(2)
    is_requeued = RANK >= 2
    refused = []

    def save(step):
        try:
            manager.save(step, one_shard_each(step, group))
            manager.wait()
        except FileExistsError:
            refused.append(step)

    with ckptio.CheckpointManager(folder, process_group=group, keep_last=1) as manager:
        if not is_requeued:
            save(11)
        dist.barrier()
        if is_requeued:
            assert manager.restore(one_shard_each(0, group)) == 11
            save(12)
        dist.barrier()
        if not is_requeued:
            save(13)
        dist.barrier()
        # A lock refuses the newcomer. With a lease it takes over, and the old job is refused.
        loser, kept = (13, 12) if "://" in folder else (12, 13)
        assert refused == ([loser] if is_requeued == (loser == 12) else [])
        reader = ckptio.CheckpointManager(folder, process_group=group)
        assert reader.restore(state := one_shard_each(0, group)) == kept
        assert state["w"].to_local().item() == kept


def s3_requests():
    from aiobotocore.client import AioBaseClient

    requests, call = [], AioBaseClient._make_api_call
    AioBaseClient._make_api_call = lambda *args: requests.append(args[1]) or call(*args)
    options = {"process_group": WORLD, "keep_every": 1, "keep_best": 1, "monitor": "loss"}
    with ckptio.CheckpointManager(folder, **options) as manager:
        costs = []
        for step in range(1, 31):
            requests.clear()
            manager.save(step, one_shard_each(step), {"loss": -step})
            assert manager.best_step() == step
            costs.append(len(requests))
        # The least of three, because a lease may be renewed during any save.
        assert 0 < min(costs[-3:]) == min(costs[2:5]), costs
        assert len(manager.steps()) == 30


def reshard():
    with pytest.warns(UserWarning, match=f"for 2 ranks, and there are {SIZE}"):
        ckptio.distributed.restore(state := sharded_state(7), f"{folder}/step-000004")
    assert_identical(whole(state), ckptio.load(f"{folder}/expected.pt"))
    train(state, 1)


def killed():
    state = sharded_state(0)
    train(state, 1)
    ckptio.distributed.save(state, f"{folder}/a")
    expected = whole(state)
    on(0, lambda: ckptio.save(expected, f"{folder}/expected.pt"))
    train(state, 1)
    DISK.failures = RANK
    with pytest.raises(OSError, match="No space"):
        ckptio.distributed.save(state, f"{folder}/a")
    if RANK == 1:
        DISK.before_write = lambda: (print("in the save"), time.sleep(60))
    ckptio.distributed.save(state, f"{folder}/a")


def after_the_kill():
    ckptio.distributed.restore(state := sharded_state(3), f"{folder}/a")
    assert_identical(whole(state), ckptio.load(f"{folder}/expected.pt"))
    ckptio.distributed.save(state, f"{folder}/a")


def lightning():
    import lightning.pytorch as pl

    from ckptio.lightning import CheckpointIO, ExactResume
    from testkit.trainers import make_loader, make_model, make_trainer, outcome

    warnings.filterwarnings("error", ".*is not the old run")

    def fit(seed, loader, *callbacks, resume=None):
        torch.manual_seed(seed + RANK)
        options = {"devices": SIZE, "strategy": "ddp", "plugins": [CheckpointIO(background=True)]}
        trainer = make_trainer(pl, "cpu", Path(folder), [ExactResume(), *callbacks], **options)
        loaders = make_loader(**loader), make_loader(shuffle=False)
        trainer.fit(make_model(pl), *loaders, ckpt_path=resume)
        dist.barrier()
        return outcome(trainer)

    def checkpoints(name, loader, **saving):
        run = Path(folder, name)
        expected = fit(0, loader, pl.callbacks.ModelCheckpoint(run, save_top_k=-1, **saving))
        assert len(files := sorted(run.glob("*.ckpt"))[:-1]) >= 2
        return files, expected

    stateful, each_step = {"stateful": True}, {"every_n_train_steps": 1}
    distributed = stateful | {"sampler": torch.utils.data.DistributedSampler}
    for name, loader, saving in ("a", {}, {}), ("b", stateful, {}), ("c", distributed, each_step):
        files, expected = checkpoints(name, loader, **saving)
        for file in files:
            assert_identical(fit(9, loader, resume=file), expected)
    with pytest.warns(UserWarning, match="is not the old run"):
        fit(9, stateful, resume=checkpoints("d", stateful, **each_step)[0][-1])


globals()[scenario]()
print("done")
leave_ranks()
