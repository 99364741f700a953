"""The manager's restore beside `torch.load` and `load_state_dict`. Files go to $TMPDIR."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import fsspec
import torch

import ckptio
import ckptio.distributed
from testkit.bench import Report, peak_anonymous_memory, set_cached
from testkit.s3 import S3Server
from testkit.server import MISSING_SERVER
from testkit.workloads import gpt2_weights, holding, with_adamw

TORCH = "torch.load and load_state_dict"


def contenders_at(place, state):
    """Save the state in three ways, and return the job that restores each."""
    with ckptio.CheckpointManager(f"{place}/run", background=False) as manager:
        manager.save(1, state)
    ckptio.distributed.save(state, f"{place}/sharded")
    with fsspec.open(f"{place}/torch.pt", "wb") as file:
        torch.save({name: each.state_dict() for name, each in state.items()}, file)

    def with_torch():
        with fsspec.open(f"{place}/torch.pt") as file:
            saved = torch.load(f"{place}/torch.pt" if "://" not in place else file, "cpu")
        for name, each in state.items():
            each.load_state_dict(saved[name])
        return saved  # So that freeing it is not timed.

    return {
        "ckptio": partial(manager.restore, state),
        "ckptio, a sharded step": partial(ckptio.distributed.restore, state, f"{place}/sharded"),
        TORCH: with_torch,
    }


def restores(report, title, state, contenders, target, prepare=lambda: None):
    """Restore as a new process does: into a model that is built, and an optimizer with no state."""

    def before():
        if "optimizer" in state:
            state["optimizer"].state.clear()
        prepare()

    times = report.race(f"{title}; only ckptio verifies", contenders, before=before)
    theirs = times.pop(TORCH).wall
    for name, least in zip(times, (target, 1), strict=True):
        report.at_least(f"{name}, times faster than torch", theirs / times[name].wall, least)


def memory(report, contenders):
    contenders[TORCH]()
    for name in contenders.keys() - {TORCH}:
        extra = peak_anonymous_memory(contenders[name]) / 1e6
        report.at_most(f"{name}, MB of anonymous memory beyond a live state", extra, 256)


def on_the_disk(report, title, state):
    with tempfile.TemporaryDirectory() as folder:
        contenders = contenders_at(folder, state)
        for is_cached, where in (True, "from the page cache"), (False, "cold"):
            prepare = partial(set_cached, Path(folder), is_cached)
            restores(report, f"{title}: restore, {where}", state, contenders, 2, prepare)
        memory(report, contenders)


def elsewhere(report, title, state, place):
    contenders = contenders_at(place, state)
    restores(report, title, state, contenders, 1)
    memory(report, contenders)


def main(server):
    report = Report(is_brief=True)
    model = holding(gpt2_weights())
    on_the_disk(report, "GPT-2", {"model": model})
    state = with_adamw(model)
    on_the_disk(report, "GPT-2 with AdamW", state)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        elsewhere(report, "GPT-2 with AdamW: restore from tmpfs", state, folder)
    elsewhere(report, "GPT-2 with AdamW: restore from MinIO", state, server.new_bucket())


if __name__ == "__main__":
    if not S3Server.is_installed():
        sys.exit(f"This benchmark needs `minio` on the PATH, {MISSING_SERVER}.")
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder, "s3")) as server:
        main(server)
