"""`store` and `restore` beside MONAI's StateCacher and `copy.deepcopy`. Files go to $TMPDIR."""

import copy
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from monai.utils import StateCacher as MonaiCacher

from statecache import SpikeGuard, StateCacher
from testkit.bench import Report, race
from testkit.workloads import bare_writing, copying, gpt2_weights, holding, many_tensors

COPY = "one memory copy"


def measure(report, title, module, *, in_memory):
    """Return the times, after a gap, of stores over an existing key, and of restores."""
    state, ours, theirs = module.state_dict(), StateCacher(in_memory), MonaiCacher(in_memory)
    tensors = list(state.values())
    copy_once = copying(tensors)

    def change_all():
        torch._foreach_add_(tensors, 1)
        os.sync()

    def retrieve_and_copy():
        for tensor, saved in zip(tensors, theirs.retrieve("a").values(), strict=True):
            tensor.copy_(saved)

    stores = {
        "statecache": partial(ours.store, "a", state),
        "MONAI": partial(theirs.store, "a", state),
    }
    restores = {"statecache": partial(ours.restore, "a", module), "MONAI": retrieve_and_copy}
    if in_memory:
        stores |= {"copy.deepcopy": partial(copy.deepcopy, state), COPY: copy_once}
        restores[COPY] = copy_once
    else:
        folder = tempfile.TemporaryDirectory()
        stores["bare direct write"] = bare_writing(Path(folder.name, "bare"), tensors, os.O_DIRECT)
    timings = [
        report.race(f"{title}: store, every tensor changed", stores, before=change_all),
        report.race(f"{title}: restore; for MONAI, retrieve + copy", restores, rounds=3),
    ]
    unchanged = {name: stores[name] for name in ("statecache", COPY) if name in stores}
    report.times(f"{title}: store, nothing changed, back to back", race(unchanged))
    return [{name: timing.wall for name, timing in each.items()} for each in timings]


def main():
    report, module = Report(), holding(gpt2_weights())
    store, restore = measure(report, "GPT-2, memory", module, in_memory=True)
    report.at_most("memory copies a store", store["statecache"] / store[COPY], 1.5)
    report.at_most("memory copies a restore", restore["statecache"] / restore[COPY], 1.5)
    store, restore = measure(report, "GPT-2, disk", module, in_memory=False)
    report.at_least("store, times faster than MONAI", store["MONAI"] / store["statecache"], 3)
    report.at_least(
        "restore, times faster than MONAI", restore["MONAI"] / restore["statecache"], 1.5
    )

    module = holding(many_tensors())
    store, restore = measure(report, "20,000 tensors, memory", module, in_memory=True)
    report.at_least("store, times faster than MONAI", store["MONAI"] / store["statecache"], 4)
    report.at_most("memory copies a restore", restore["statecache"] / restore[COPY], 3)
    store, restore = measure(report, "20,000 tensors, disk", module, in_memory=False)
    ours, theirs = (store[name] + restore[name] for name in ("statecache", "MONAI"))
    report.at_least("store + restore, times faster than MONAI", theirs / ours, 4)

    guard, losses = SpikeGuard(torch.zeros(1), every=10**9), (torch.rand(100_000) + 1).tolist()
    seconds = race({"observe": lambda: sum(map(guard.observe, losses))})["observe"]
    report.at_most("SpikeGuard between snapshots, µs a step", 1e6 * seconds / len(losses), 20)


if __name__ == "__main__":
    main()
