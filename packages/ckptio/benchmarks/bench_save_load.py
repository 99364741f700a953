"""`save` and `load` beside their peers and the disk's limits. Files go to $TMPDIR."""

import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import peers
import torch
from lightning.fabric.utilities.cloud_io import _atomic_save as lightning_save

import ckptio
from testkit.bench import Report, empty, extra_memory, race, set_cached
from testkit.workloads import bare_writing, copying, gpt2_weights, many_tensors

COPY = "one memory copy"
BARE = "bare direct write, synced"
OUR_SAVE = "ckptio, synced"
OUR_LOAD = "ckptio, checked"


def saves(report, title, state, path, chosen, rounds=5):
    contenders = {
        **{
            name: partial(peer.write, state, str(path))
            for name, peer in peers.savers(chosen).items()
        },
        "ckptio, durable=False": partial(ckptio.save, state, path, durable=False),
        BARE: bare_writing(path, state.values(), os.O_DIRECT),
        COPY: copying(state.values()),
    }
    return report.race(
        f"{title}: save", contenders, rounds=rounds, before=partial(empty, path.parent)
    )


def loads(report, title, state, path, chosen, *, is_cached, rounds=5):
    """Return the seconds of each peer. Each loads a file in its own format."""
    empty(path.parent)
    contenders = {}
    for number, (name, peer) in enumerate(peers.loaders(chosen).items()):
        own = str(path.with_name(f"{number}.{'pt' if peer.write else 'safetensors'}"))
        peer.prepare(state, own)
        contenders[name] = partial(peer.load, own)
        loaded = contenders[name]()
        if not all(torch.equal(loaded[key], tensor) for key, tensor in state.items()):
            raise AssertionError(f"{name} has loaded other values than were saved.")
    del loaded
    times = report.race(
        f"{title}: load, {'from the page cache' if is_cached else 'cold'}",
        contenders,
        rounds=rounds,
        before=partial(set_cached, path.parent, is_cached),
    )
    return {name: timing.wall for name, timing in times.items()}


def memory(report, title, state, path):
    if sys.platform != "linux":
        return
    jobs = {
        "Lightning save": partial(lightning_save, state, path),
        "ckptio save": partial(ckptio.save, state, path),
        "ckptio load": partial(ckptio.load, path),
    }
    sizes = {name: extra_memory(job) / 1e6 for name, job in jobs.items()}
    report.figures(f"{title}: extra memory", {name: f"{mb:.0f} MB" for name, mb in sizes.items()})
    report.at_most("ckptio, in MB", max(sizes["ckptio save"], sizes["ckptio load"]), 64)


def scaling(report, title, small, large, path):
    empty(path.parent)
    states = {"1x": small, "10x": large}
    jobs = {name: partial(ckptio.save, state, path) for name, state in states.items()}
    saving = race(jobs, before=partial(empty, path.parent))
    for name, state in states.items():
        ckptio.save(state, path.with_name(name))
    loading = race({name: partial(ckptio.load, path.with_name(name)) for name in states})
    for verb, seconds in ("save", saving), ("load", loading):
        report.times(f"{title}: {verb}, back to back", seconds)
        report.at_most("times as long", seconds["10x"] / seconds["1x"], 12)


def main(path):
    report = Report()

    title = "GPT-2"
    state = gpt2_weights()
    times = saves(report, title, state, path, peers.ON_A_DISK)
    report.at_most("times as long as the bare write", times[OUR_SAVE].wall / times[BARE].wall, 1.2)
    report.at_most("CPU time, in memory copies", times[OUR_SAVE].cpu / times[COPY].cpu, 4)
    for is_cached in True, False:
        seconds = loads(report, title, state, path, peers.ON_A_DISK, is_cached=is_cached)
        ours = seconds.pop(OUR_LOAD)
        report.at_least("times faster than the best peer", min(seconds.values()) / ours, 1)
    memory(report, title, state, path)

    title = "20,000 tensors of 4 KB"
    state = many_tensors()
    chosen = {name: peers.ON_A_DISK[name] for name in ("ckptio", "torch", "safetensors")}
    times = saves(report, title, state, path, chosen, rounds=3)
    faster = times["torch, not synced"].wall / times[OUR_SAVE].wall
    report.at_least("times faster than torch.save", faster, 2)
    seconds = loads(report, title, state, path, chosen, is_cached=True, rounds=3)
    faster = seconds["torch, not checked"] / seconds[OUR_LOAD]
    report.at_least("times faster than torch.load", faster, 2)
    memory(report, title, state, path)

    scaling(report, "2,000 and 20,000 tensors", many_tensors(2_000), state, path)
    small, large = many_tensors(50, 4_000_000), many_tensors(50, 40_000_000)
    scaling(report, "200 MB and 2 GB", small, large, path)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "checkpoint.pt"))
