"""The fine-tunes that test_trainer_processes.py kills, and runs on two ranks."""

import contextlib
import functools
import glob
import importlib
import os
import random
import re
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, fully_shard

from ckptio._cli import main
from ckptio.transformers import prepare_trainer
from testkit.compare import assert_identical
from testkit.finetuning import (
    Plain,
    Rows,
    Stream,
    allow_loading_to_cpu_0,
    fsdp_on_the_cpu,
    make_model,
    make_trainer,
    on,
    outcome,
)
from testkit.kill import fork_and_kill, join_ranks, leave_ranks

warnings.filterwarnings("error", category=UserWarning, module="ckptio")
KILLS = 6


def join():
    rank, count, _ = sys.argv[-1].split(",", 2)
    os.environ |= {"RANK": rank, "WORLD_SIZE": count}
    join_ranks()


def fine_tune(folder, sharding, tick):
    """The one command for the first run and for each restart."""
    options = {"dataloader_num_workers": 1, "gradient_accumulation_steps": 2, "max_steps": 30}
    options |= {"data": Rows(is_random=True, count=30), "save_total_limit": 2} | sharding
    count = on(step_end=lambda state, control: tick())
    trainer = make_trainer(folder, model=lambda: make_model(64), callbacks=[count], **options)
    prepare_trainer(trainer).train(resume_from_checkpoint=True)
    torch.save(outcome(trainer), f"{folder}-{trainer.args.process_index}.pt")
    Path(f"{folder}.modules").write_text(" ".join(sys.modules))


def killed(root, ranks, state_dict_type=None):
    def attempt(folder, *should_kill):
        return fork_and_kill(ranks, functools.partial(fine_tune, folder, sharding), *should_kill)

    sharding = fsdp_on_the_cpu(state_dict_type) if state_dict_type else {}
    ranks, rng, folder, inside = int(ranks), random.Random(0), Path(root, "run"), 0
    assert attempt(Path(root, "straight")) == 0
    for name in Path(root, "straight.modules").read_text().split():
        with contextlib.suppress(Exception):
            importlib.import_module(name)  # Or each attempt would.
    for number in range(KILLS):
        delay = None if number % 2 else rng.uniform(0, 0.02)
        moment = functools.partial(is_time, folder, rng.randint(1, 3), delay)
        assert attempt(folder, moment) == -signal.SIGKILL
        inside += (folder / "_staging").exists()
        assert all(main(["verify", str(each)]) == 0 for each in folder.glob("checkpoint-*"))
    assert inside >= 2
    assert attempt(folder) == 0
    for rank in range(ranks):
        assert_identical(
            torch.load(f"{folder}-{rank}.pt"), torch.load(f"{root}/straight-{rank}.pt")
        )
    listings = [
        sorted(
            re.sub(r"shard-\w+", "", str(path.relative_to(each)))
            for path in each.glob("checkpoint-*/**/*")
        )
        for each in (folder, Path(root, "straight"))
    ]
    assert listings[0] == listings[1]
    assert sorted(os.listdir(folder)) == ["_ckptio", "checkpoint-29", "checkpoint-30"]
    print("bit-identical")


def is_time(folder, least, delay, steps):
    """After `least` steps, wait for `delay`, or else for a save that is half written."""
    if steps < least:
        return False
    if delay is None:
        return bool(glob.glob("_staging/*/*model*", root_dir=folder))
    time.sleep(delay)
    return True


def ranked(root):
    rank = dist.get_rank()

    def train(name, *, signals=(), **options):
        trainer = make_trainer(Path(root, name), **{"max_steps": 8} | options)
        prepare_trainer(trainer, stop_signals=signals).train(resume_from_checkpoint=True)
        return trainer

    def signal_rank_one(state, control):
        if rank == 1 and state.global_step == 1:
            signal.raise_signal(signal.SIGUSR1)

    # One rank's signal stops both, and the ranks divide a stream between them.
    expected = outcome(train("stream", data=Stream()))
    stop = on(step_end=signal_rank_one)
    stopped = train("stopped", data=Stream(), callbacks=[stop], signals=signal.SIGUSR1)
    assert stopped.state.global_step == 1
    assert_identical(outcome(train("stopped", data=Stream())), expected)

    # A callback that only rank 1 has sees the folder that rank 0 writes.
    def check(state, control):
        assert main(["verify", f"{root}/best/checkpoint-{state.global_step}"]) == 0

    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = train("best", callbacks=[on(save=check)] if rank else [], max_steps=3, **best)
    assert os.path.isdir(trainer.state.best_model_checkpoint)

    # Each rank is a node with a disk of its own, and one lacks the newest checkpoint.
    options = {"save_on_each_node": True, "max_steps": 3, "model": Plain}
    with mock.patch.dict(trainer.args.distributed_state._shared_state, local_process_index=0):
        with mock.patch.dict(os.environ, LOCAL_RANK="0"):
            expected = outcome(train(f"node-{rank}", **options))
            if rank:
                shutil.rmtree(Path(root, "node-1", "checkpoint-3"))
            resumed = train(f"node-{rank}", **options)
        assert_identical(outcome(resumed), expected)
        assert Path(root, f"node-{rank}", "checkpoint-3", "ckptio.json").exists()

    trainer = make_trainer(Path(root, "sharded"))
    fully_shard(trainer.model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    try:
        prepare_trainer(trainer)
    except NotImplementedError as error:
        print("checked", error)


def sharded(root, state_dict_type):
    def train(name, resume=None, *, prepare=prepare_trainer):
        trainer = make_trainer(Path(root, name), max_steps=9, is_random=False, **options)
        prepare(trainer).train(resume and f"{root}/{resume}")
        assert isinstance(trainer.model, FSDPModule)
        result = outcome(trainer)
        for group in result["optimizer"]["param_groups"]:
            group["betas"] = list(group["betas"])  # As torch leaves them, after a broadcast.
        return result

    def stock(trainer):
        return trainer

    options = fsdp_on_the_cpu(state_dict_type) | {"save_steps": 3, "logging_steps": 1}
    expected = train("stock", prepare=stock)
    assert_identical(train("ours"), expected)
    assert main(["verify", f"{root}/ours"]) == 0
    assert_identical(train("resumed", "ours/checkpoint-6"), expected)
    assert_identical(train("moved in", "stock/checkpoint-6"), expected)
    assert_identical(train("moved out", "ours/checkpoint-6", prepare=stock), expected)
    print("checked")


if __name__ == "__main__":
    allow_loading_to_cpu_0()
    if sys.argv[1] == "killed":
        killed(*sys.argv[2:])
    else:
        join()
        globals()[sys.argv[1]](*sys.argv[2:])
        leave_ranks()
