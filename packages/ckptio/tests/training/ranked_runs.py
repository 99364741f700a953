"""Run by test_ranks.py, once for each rank: `python ranked_runs.py SCENARIO FOLDER`."""

import signal
import sys
import time
import warnings
from pathlib import Path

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
    if RANK == 0:  # With no group given, one rank alone must not wait for the others.
        with ckptio.CheckpointManager(f"{folder}/alone") as manager:
            manager.save(1, {"rng": ckptio.RNGState()})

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
            manager.save(3, state | {"seen": Path() if RANK else 0})
        with pytest.raises(ValueError, match=r"shape \(1,\)"):
            manager.restore(state | {"w": torch.ones(1 if RANK else 9)}, 1)
        DISK.failures = 1
        manager.save(3, state)
        with pytest.raises(OSError, match="No space"):
            manager.wait()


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
    with pytest.raises(ValueError, match="Pass process_group"):
        ckptio.CheckpointManager(folder).save(1, state)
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

        with pytest.raises(ValueError, match=r"Only some ranks have \['extra'\]"):
            manager.save(5, resumed | ({"extra": torch.ones(1)} if RANK else {}))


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

    warnings.filterwarnings("error", "The resumed run may not be")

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
        assert len(files := sorted(run.iterdir())[:-1]) >= 2
        return files, expected

    stateful, each_step = {"stateful": True}, {"every_n_train_steps": 1}
    distributed = stateful | {"sampler": torch.utils.data.DistributedSampler}
    for name, loader, saving in ("a", {}, {}), ("b", stateful, {}), ("c", distributed, each_step):
        files, expected = checkpoints(name, loader, **saving)
        for file in files:
            assert_identical(fit(9, loader, resume=file), expected)
    with pytest.warns(UserWarning, match="give the loader a DistributedSampler"):
        fit(9, stateful, resume=checkpoints("d", stateful, **each_step)[0][0])


globals()[scenario]()
print("done")
leave_ranks()
