"""The runs that test_loader_processes.py starts, signals and kills."""

import multiprocessing
import os
import signal
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckptio
from testkit.kill import join_ranks, leave_ranks


class Images(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, torch.rand(()).item(), bytes(100_000)  # Enough to fill a pipe.


def make_loader(**options):
    return ckptio.ResumableLoader(DataLoader(Images(), 2, collate_fn=list, **options))


def stopped(folder, method, name, order):
    """Train until the signal, and then for more than an epoch, which needs live workers."""
    os.setpgid(0, 0)
    loader = make_loader(num_workers=2, persistent_workers=True, multiprocessing_context=method)
    if order == "workers first":
        next(iter(loader))  # These workers start before there is a handler.
    with ckptio.CheckpointManager(folder, stop_signals=[signal.Signals[name]]) as manager:
        steps_after_signal = 0
        while steps_after_signal < 15:
            for _ in loader:
                print("workers", *(each.pid for each in multiprocessing.active_children()), ".")
                steps_after_signal += manager.should_stop()
                time.sleep(0.01)
        manager.save(1, {"loader": loader})


def ranked(folder, save_at):
    """Print each rank's samples, and save at step `save_at`. No rank sets a seed."""
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".* for 2 ranks, and there are 3")
    loader = make_loader(sampler=DistributedSampler(Images()))
    with ckptio.CheckpointManager(folder, process_group=dist.group.WORLD) as manager:
        step = manager.restore({"loader": loader}) or 0
        for batch in loader:
            step += 1
            print("after" if step > int(save_at) else "before", [sample[:2] for sample in batch])
            if step == int(save_at):
                manager.save(step, {"loader": loader})


if __name__ == "__main__":
    if sys.argv[1] == "ranked":
        join_ranks()
        ranked(*sys.argv[2:])
        leave_ranks()
    stopped(*sys.argv[2:])
