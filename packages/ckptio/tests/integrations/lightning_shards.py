"""The fits under Lightning's sharded strategies that test_lightning_callers.py runs."""

import functools
import glob
import random
import signal
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch._dynamo  # Or each forked rank would import it.
import torch.distributed as dist

import ckptio
from ckptio.lightning import CheckpointIO, ExactResume
from testkit.compare import assert_identical
from testkit.kill import fork_and_kill, join_ranks, leave_ranks
from testkit.trainers import make_loader, make_model, make_trainer, sharded_strategy

warnings.filterwarnings("error", category=UserWarning, module="ckptio")
KILLS = 6


def fit(kind, folder, *callbacks, stock=False, saves=True, resume="last", **options):
    torch.manual_seed(0)
    model = make_model(pl)
    strategy = sharded_strategy(kind, model)
    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
    trainer = make_trainer(
        pl,
        "cpu",
        Path(folder),
        [*callbacks, *([saver] if saves else []), *([] if stock else [ExactResume()])],
        devices=2,
        strategy=strategy,
        plugins=[] if stock else [CheckpointIO(background=True)],
        **options,
    )
    training = make_loader(resumable="noisy")._loader
    trainer.fit(model, training, make_loader(shuffle=False), ckpt_path=resume)
    return [getattr(each, "to_local", each.detach)().tolist() for each in model.parameters()]


def folders(root, kind):
    root = Path(root)
    expected = fit(kind, root / "stock", stock=True, saves=False, resume=None)
    assert fit(kind, root / "ours") == expected
    fit(kind, root / "cut", max_steps=3)
    last = root / "cut" / "last.ckpt"
    assert fit(kind, root / "resumed", resume=last) == expected

    fit(kind, root / "epoch", max_epochs=1)
    fit(kind, root / "stock epoch", max_epochs=1, stock=True)
    ours, theirs = (
        fit(kind, root / f"after {name}", stock=True, saves=False, resume=root / name / "last.ckpt")
        for name in ("epoch", "stock epoch")
    )
    assert ours == theirs

    if dist.get_rank() == 0:
        shard = max(last.glob("*.distcp"))
        data = bytearray(shard.read_bytes())
        data[len(data) // 2 :: 64] = bytes(each ^ 1 for each in data[len(data) // 2 :: 64])
        shard.write_bytes(data)
    dist.barrier()
    with pytest.raises(ckptio.CorruptCheckpointError):
        fit(kind, root / "damaged", resume=last)
    print("checked")


def attempt(folder, *should_kill, **options):
    def work(tick):
        count = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: tick())
        weights = fit("model parallel", folder, count, max_epochs=15, **options)
        torch.save(weights, f"{folder}-{dist.get_rank()}.pt")

    return fork_and_kill(2, work, *should_kill)


def killed(root):
    folder, rng = Path(root, "run"), random.Random(0)

    def is_in_a_save():
        shards = glob.glob("last*.ckpt/*-0.distcp", root_dir=folder)
        return len(shards) > 1 or bool(glob.glob(".*.partial", root_dir=folder))

    def is_time(number, least, steps):
        return steps >= least and (number % 2 or is_in_a_save())

    inside = 0
    for number in range(KILLS):
        moment = functools.partial(is_time, number, rng.randint(2, 3))
        assert attempt(folder, moment) == -signal.SIGKILL
        inside += is_in_a_save()
    assert inside >= 1
    assert attempt(folder) == 0
    assert attempt(Path(root, "straight"), stock=True, saves=False, resume=None) == 0
    for rank in range(2):
        assert_identical(*(torch.load(f"{root}/{name}-{rank}.pt") for name in ("run", "straight")))
    print("bit-identical")


if __name__ == "__main__":
    if sys.argv[1] == "killed":
        killed(sys.argv[2])
    else:
        join_ranks()
        folders(*sys.argv[2:])
        leave_ranks()
