"""What a background save costs training, beside Lightning's and torch's. Files go to $TMPDIR."""

import itertools
import pydoc_data.topics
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
from testkit import workloads
from testkit.bench import GAP_SECONDS, Report, empty, race_after_gaps

DCP, LIGHTNING = "torch.distributed.checkpoint.async_save", "Lightning's AsyncCheckpointIO"
COPY = "one memory copy"


def pauses(report, title, state, folder, names, rounds=3):
    """Time how long the caller waits to save `state` under each of `names`, one after the other."""
    ours, theirs = CheckpointIO(background=True), AsyncCheckpointIO(TorchCheckpointIO())
    futures = []
    savers = {
        "ckptio": ours.save_checkpoint,
        LIGHTNING: theirs.save_checkpoint,
        DCP: lambda state, path: futures.append(dcp.async_save(state, checkpoint_id=path)),
    }

    def save_each(save):
        for name in names:
            save(state, folder / name)

    def settle():
        ours.wait()
        theirs.teardown()
        while futures:
            futures.pop().result()
        empty(folder)

    contenders = {name: partial(save_each, save) for name, save in savers.items()}
    contenders[COPY] = workloads.copying(state.values())
    times = report.race(f"{title}: pause", contenders, before=settle, rounds=rounds)
    settle()
    ours.teardown()
    return {name: each.wall / times["ckptio"].wall for name, each in times.items()}


def whole_save(report, state, folder):
    contenders = {
        "ckptio": lambda: ckptio.save_async(state, folder / "a").result(),
        COPY: workloads.copying(state.values()),
    }
    title = "GPT-2: a background save, to its end"
    times = report.race(title, contenders, before=partial(empty, folder))
    report.at_most("CPU time, in memory copies", times["ckptio"].cpu / times[COPY].cpu, 3)
    ckptio.release_buffers()


def managers_pause(report, title, state, folder):
    """Return the pause of each kind of manager, in memory copies."""
    steps, optimizer = itertools.count(1), state["optimizer"]
    managers = {
        "manager": ckptio.CheckpointManager(folder / "a", keep_last=1),
        "manager, overlap=True": ckptio.CheckpointManager(folder / "b", keep_last=1, overlap=True),
    }

    def settle():
        for manager in managers.values():
            manager.wait()

    contenders = {name: lambda m=m: m.save(next(steps), state) for name, m in managers.items()}
    moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
    contenders[COPY] = workloads.copying([*state["model"].parameters(), *moments])
    times = report.race(f"{title}: the manager's pause", contenders, before=settle)
    for manager in managers.values():
        manager.close()
    empty(folder)
    return [times[name].wall / times[COPY].wall for name in managers]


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


def fine_tune(report, folder, device="cpu", saves=3, rounds=3):
    """Train for longer than the gap between saves, so that each meets memory as in a real run."""
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    state = {"model": model, "optimizer": optimizer}
    text = pydoc_data.topics.topics["specialnames"]  # Real prose: Python's reference manual.
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    batches = itertools.cycle(tokens[0, : 128 * 40].view(-1, 1, 128).to(device))

    def train(steps):
        for batch in itertools.islice(batches, steps):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def run(save, finish=lambda: None):
        for _ in range(saves):
            save(next(numbers))
            train(every)
        finish()

    def with_state_dicts(save):
        return lambda n: save({k: v.state_dict() for k, v in state.items()}, folder / f"{n}.pt")

    def managed(name, **options):
        manager = ckptio.CheckpointManager(folder / name, keep_last=None, **options)
        return partial(run, lambda number: manager.save(number, state), manager.wait)

    train(2)  # The first steps allocate the optimizer's state.
    step_time = race_after_gaps({"": partial(train, 2)}, rounds=1)[""].wall / 2
    every, numbers = int(GAP_SECONDS / step_time) + 1, itertools.count(1)
    theirs = AsyncCheckpointIO(TorchCheckpointIO())
    contenders = {
        "no saves": partial(run, lambda number: None),
        "torch.save": partial(run, with_state_dicts(torch.save)),
        LIGHTNING: partial(run, with_state_dicts(theirs.save_checkpoint), theirs.teardown),
        "manager": managed("a"),
        "manager, overlap=True": managed("b", overlap=True),
    }
    times = race_after_gaps(contenders, rounds=rounds, before=partial(empty, folder))
    title = f"distilgpt2 with AdamW on {device}, {saves} saves of 1 GB, {every} steps after each"
    report.times(f"{title}; only ckptio syncs", {name: each.wall for name, each in times.items()})
    added = {name: each.wall - times["no saves"].wall for name, each in times.items()}
    report.at_most(
        "share of the time that torch.save adds", added["manager"] / added["torch.save"], 0.25
    )


def main(folder):
    report, weights = Report(), workloads.gpt2_weights()
    for title, names in ("GPT-2", ["a"]), ("GPT-2, twice as for save_last=True", ["a", "last"]):
        longer = pauses(report, title, weights, folder, names)
        report.at_most("memory copies a save", 1 / longer[COPY] / len(names), 1.5)
        report.at_least(
            "times shorter than the better peer", min(longer[DCP], longer[LIGHTNING]), 1
        )
    longer = pauses(report, "20,000 tensors of 4 KB", workloads.many_tensors(), folder, ["a"])
    report.at_least("times shorter than async_save", longer[DCP], 3)
    whole_save(report, weights, folder)
    endurance(report, weights, folder)

    state = workloads.with_adamw(workloads.holding(weights))
    _, overlapped = managers_pause(report, "GPT-2 with AdamW", state, folder)
    report.at_most("memory copies, with overlap", overlapped, 0.2)
    state = workloads.with_adamw(workloads.transformer())
    plain, _ = managers_pause(report, "24 layers with AdamW, 1,152 tensors", state, folder)
    report.at_most("memory copies", plain, 2)
    del weights, state
    fine_tune(report, folder)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
