"""`save` and `load` beside their peers and the disk's limits. Files go to $TMPDIR."""

import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.cloud_io import _atomic_save as lightning_save

import ckptio
from testkit.bench import Report, empty, extra_memory, race, set_cached
from testkit.workloads import bare_writing, copying, gpt2_weights, many_tensors

COPY, BARE = "one memory copy", ["bare buffered write, synced", "bare direct write, synced"]


def saves(report, title, state, path, rounds=5):
    contenders = {
        "ckptio": partial(ckptio.save, state, path),
        "ckptio, durable=False": partial(ckptio.save, state, path, durable=False),
        "torch.save, not synced": partial(torch.save, state, path),
        "safetensors, not synced": partial(safetensors.torch.save_file, state, path),
        "torch.distributed.checkpoint, synced": partial(dcp.save, state, checkpoint_id=path),
        BARE[0]: bare_writing(path, state.values()),
        BARE[1]: bare_writing(path, state.values(), os.O_DIRECT),
        COPY: copying(state.values()),
    }
    return report.race(
        f"{title}: save", contenders, rounds=rounds, before=partial(empty, path.parent)
    )


def loads(report, title, state, path, *, is_cached, rounds=5):
    """Return how many times as fast as torch ckptio is. Each loads the file that it wrote."""
    empty(path.parent)
    ckptio.save(state, path)
    torch.save(state, theirs := path.with_name("torch.pt"))
    times = report.race(
        f"{title}: load, {'from the page cache' if is_cached else 'cold'}; only ckptio verifies",
        {"ckptio": partial(ckptio.load, path), "torch.load": partial(torch.load, theirs)},
        rounds=rounds,
        before=partial(set_cached, path.parent, is_cached),
    )
    return times["torch.load"].wall / times["ckptio"].wall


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

    title, state = "GPT-2", gpt2_weights()
    times = saves(report, title, state, path)
    ours, bare = times["ckptio"], min(times[name].wall for name in BARE)
    report.at_most("times as long as the faster bare write", ours.wall / bare, 1.5)
    report.at_least(
        "times faster than torch.save", times["torch.save, not synced"].wall / ours.wall, 4
    )
    report.at_most("CPU time, in memory copies", ours.cpu / times[COPY].cpu, 4)
    for is_cached in True, False:
        faster = loads(report, title, state, path, is_cached=is_cached)
        report.at_least("times faster than torch.load", faster, 1.5)
    memory(report, title, state, path)

    title, state = "20,000 tensors of 4 KB", many_tensors()
    times = saves(report, title, state, path, rounds=3)
    faster = times["torch.save, not synced"].wall / times["ckptio"].wall
    report.at_least("times faster than torch.save", faster, 2)
    faster = loads(report, title, state, path, is_cached=True, rounds=3)
    report.at_least("times faster than torch.load", faster, 2)
    memory(report, title, state, path)

    scaling(report, "2,000 and 20,000 tensors", many_tensors(2_000), state, path)
    small, large = many_tensors(50, 4_000_000), many_tensors(50, 40_000_000)
    scaling(report, "200 MB and 2 GB", small, large, path)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "checkpoint.pt"))
