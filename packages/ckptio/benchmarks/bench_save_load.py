"""`save` and `load` beside torch, safetensors and Lightning. Files go to $TMPDIR."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from lightning.fabric.utilities.cloud_io import _atomic_save as lightning_save

import ckptio
from testkit.bench import Report, extra_memory, race
from testkit.workloads import gpt2_weights, gpu_weights, many_tensors, with_adamw_state

fast_save = partial(ckptio.save, durable=False)


def clear(path):
    """Give each save a new file and an idle disk."""
    path.unlink(missing_ok=True)
    os.sync()


def write_and_sync(path, write):
    with path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def saves(report, title, state, path, *, flat, rounds=7):
    contenders = {
        "ckptio": partial(fast_save, state, path),
        "torch.save": partial(torch.save, state, path),
        "Lightning": partial(lightning_save, state, path),
    }
    if flat:
        contenders["safetensors"] = partial(safetensors.torch.save_file, state, path)
    seconds = race(contenders, rounds=rounds, before=partial(clear, path))
    report.times(f"{title}: save, durable=False", seconds)
    return {name: value / seconds["ckptio"] for name, value in seconds.items()}


def durable_saves(report, title, state, path, rounds=7):
    fast_save(state, path)
    data = path.read_bytes()
    contenders = {
        "ckptio": partial(ckptio.save, state, path),
        "bare write + fsync": partial(write_and_sync, path, lambda file: file.write(data)),
        "torch.save + fsync": partial(write_and_sync, path, partial(torch.save, state)),
    }
    seconds = race(contenders, rounds=rounds, before=partial(clear, path))
    report.times(f"{title}: save, durable", seconds)
    return seconds["bare write + fsync"] / seconds["ckptio"]


def loads(report, title, state, path, rounds=7):
    theirs = path.with_name("torch.pt")
    ckptio.save(state, path)
    write_and_sync(theirs, partial(torch.save, state))
    seconds = race(
        {"ckptio": partial(ckptio.load, path), "torch.load": partial(torch.load, theirs)},
        rounds=rounds,
    )
    report.times(f"{title}: load from the page cache; only ckptio verifies", seconds)
    theirs.unlink()
    return seconds["torch.load"] / seconds["ckptio"]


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
    states = {"1x": small, "10x": large}
    jobs = {name: partial(fast_save, state, path) for name, state in states.items()}
    saving = race(jobs, before=partial(clear, path))
    for name, state in states.items():
        ckptio.save(state, path.with_name(name))
    loading = race({name: partial(ckptio.load, path.with_name(name)) for name in states})
    for verb, seconds in ("save", saving), ("load", loading):
        report.times(f"{title}: {verb}", seconds)
        report.at_most("times as long", seconds["10x"] / seconds["1x"], 12)


def main(path):
    report = Report()

    title, state = "GPT-2", gpt2_weights()
    faster = saves(report, title, state, path, flat=True)
    report.at_least("times faster than torch.save", faster["torch.save"], 2.5)
    report.at_least("times faster than safetensors", faster["safetensors"], 1)
    report.at_least("times faster than a bare write", durable_saves(report, title, state, path), 1)
    report.at_least("times faster than torch.load", loads(report, title, state, path), 1.5)
    memory(report, title, state, path)

    title, state = "GPT-2 with AdamW state", with_adamw_state(state)
    saves(report, title, state, path, flat=False, rounds=3)
    durable_saves(report, title, state, path, rounds=3)
    loads(report, title, state, path, rounds=3)
    memory(report, title, state, path)

    title, state = "20,000 tensors of 4 KB", many_tensors()
    faster = saves(report, title, state, path, flat=True)
    report.at_least("times faster than torch.save", faster["torch.save"], 2)
    report.at_least("times faster than torch.load", loads(report, title, state, path), 1)
    memory(report, title, state, path)

    scaling(report, "2,000 and 20,000 tensors", many_tensors(2_000), state, path)
    small, large = many_tensors(50, 4_000_000), many_tensors(50, 40_000_000)
    scaling(report, "200 MB and 2 GB", small, large, path)

    if state := gpu_weights():
        saves(report, "GPT-2 on the GPU", state, path, flat=True)
        loads(report, "GPT-2 on the GPU", state, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "checkpoint.pt"))
