"""What a background save costs training, beside Lightning's and torch's. Files go to $TMPDIR."""

import itertools
import os
import pydoc_data.topics
import shutil
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptio
from ckptio.lightning import CheckpointIO
from testkit.bench import Report, race
from testkit.workloads import gpt2_weights, gpu_weights, host_buffer, many_tensors

DCP, LIGHTNING = "torch.distributed.checkpoint.async_save", "Lightning's AsyncCheckpointIO"


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()


def pauses(report, title, state, folder, names, rounds=5):
    """Time how long the caller waits to save `state` under each of `names`, back to back."""
    ours, theirs, futures = (
        CheckpointIO(background=True),
        AsyncCheckpointIO(TorchCheckpointIO()),
        [],
    )
    target = {name: host_buffer(tensor) for name, tensor in state.items()}
    savers = {
        "ckptio": ours.save_checkpoint if len(names) > 1 else ckptio.save_async,
        LIGHTNING: theirs.save_checkpoint,
        DCP: lambda state, path: futures.append(dcp.async_save(state, checkpoint_id=path)),
    }

    def save_each(save):
        for name in names:
            save(state, folder / name)

    def copy():
        for name, tensor in state.items():
            target[name].copy_(tensor)

    def settle():
        ours.wait()
        theirs.teardown()
        while futures:
            futures.pop().result()
        empty(folder)

    contenders = {name: partial(save_each, save) for name, save in savers.items()}
    seconds = race(contenders | {"one memory copy": copy}, before=settle, rounds=rounds)
    settle()
    ckptio.release_buffers()
    report.times(f"{title}: pause", seconds)
    return {name: value / seconds["ckptio"] for name, value in seconds.items()}


def endurance(report, state, folder):
    def usage():
        process = psutil.Process()
        return process.memory_info().rss / 1e6, threading.active_count(), process.num_fds()

    readings = {}
    with ckptio.CheckpointManager(folder) as manager:
        for step in range(1, 201):
            manager.save(step, state)
            if step in (10, 200):
                manager.wait()
                time.sleep(0.1)  # The writer's thread ends just after its future does.
                readings[step] = usage()
    rows = {f"after {n}": "{:.0f} MB, {} threads, {} files".format(*r) for n, r in readings.items()}
    report.figures("GPT-2: 200 saves in a row", rows)
    growth = [late - early for early, late in zip(readings[10], readings[200], strict=True)]
    report.at_most("more memory, in MB", growth[0], 10)
    report.at_most("more threads or files", max(growth[1:]), 0)
    empty(folder)


def fine_tune(report, folder, steps=9, every=3, rounds=3):
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    text = pydoc_data.topics.topics["specialnames"]  # Real prose: Python's reference manual.
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    batches = itertools.cycle(tokens[0, : 128 * 40].view(-1, 1, 128))

    def run(save, finish=lambda: None):
        for step in range(steps):
            batch = next(batches)
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % every == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(state, folder / f"{step}.pt")
        finish()

    def through(plugin):
        return partial(run, plugin.save_checkpoint, getattr(plugin, "wait", plugin.teardown))

    contenders = {
        "no saves": partial(run, lambda state, path: None),
        "torch.save": partial(run, torch.save),
        "Lightning's TorchCheckpointIO": through(TorchCheckpointIO()),
        LIGHTNING: through(AsyncCheckpointIO(TorchCheckpointIO())),
        "ckptio": through(CheckpointIO()),
        "ckptio, background": through(CheckpointIO(background=True)),
    }
    contenders["no saves"]()  # The first steps allocate the optimizer's state.
    title = f"distilgpt2 with AdamW, {steps} steps of 128 tokens and {steps // every} saves"
    seconds = race(contenders, rounds=rounds, before=partial(empty, folder), warm_up=False)
    report.times(f"{title}: wall time; only ckptio syncs", seconds)


def main(folder):
    report, weights = Report(), gpt2_weights()
    for title, names in ("GPT-2", ["a"]), ("GPT-2, twice as for save_last=True", ["a", "last"]):
        longer = pauses(report, title, weights, folder, names)
        report.at_most("memory copies a save", 1 / longer["one memory copy"] / len(names), 1.5)
        report.at_least(
            "times shorter than the better peer", min(longer[DCP], longer[LIGHTNING]), 1
        )
    longer = pauses(report, "20,000 tensors of 4 KB", many_tensors(), folder, ["a"], rounds=3)
    report.at_least("times shorter than async_save", longer[DCP], 3)
    endurance(report, weights, folder)
    del weights
    fine_tune(report, folder)
    if weights := gpu_weights():
        pauses(report, "GPT-2 on the GPU", weights, folder, ["a"])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
