"""The manager's restore beside `torch.load` and `load_state_dict`. Files go to $TMPDIR."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import ckptio
from testkit.bench import Report, empty, peak_anonymous_memory, set_cached
from testkit.workloads import gpt2_weights, holding, with_adamw

TORCH = "torch.load and load_state_dict"


def restores(report, title, state, folder, rounds):
    """Restore as a new process does: into a model that is built, and an optimizer with no state."""
    empty(folder)
    with ckptio.CheckpointManager(folder / "run") as manager:
        manager.save(1, state)
    torch.save({name: each.state_dict() for name, each in state.items()}, folder / "torch.pt")

    def with_torch():
        saved = torch.load(folder / "torch.pt", map_location="cpu")
        for name, each in state.items():
            each.load_state_dict(saved[name])
        return saved  # So that freeing it is not timed.

    def prepare(is_cached):
        if "optimizer" in state:
            state["optimizer"].state.clear()
        set_cached(folder, is_cached)

    contenders = {"ckptio": partial(manager.restore, state), TORCH: with_torch}
    if "optimizer" not in state:  # It loads only into tensors that exist.
        dcp.save(state, checkpoint_id=folder / "dcp")
        contenders["torch.distributed.checkpoint"] = partial(
            dcp.load, state, checkpoint_id=folder / "dcp"
        )
    for is_cached, where, target in (True, "from the page cache", 2.5), (False, "cold", 2):
        times = report.race(
            f"{title}: restore, {where}; only ckptio verifies",
            contenders,
            rounds=rounds,
            before=partial(prepare, is_cached),
        )
        report.at_least("times faster than torch", times[TORCH].wall / times["ckptio"].wall, target)
    contenders["ckptio"]()
    extra = peak_anonymous_memory(contenders["ckptio"]) / 1e6
    report.at_most("anonymous memory beyond the state, in MB", extra, 128)


def main(folder):
    report, model = Report(), holding(gpt2_weights())
    restores(report, "GPT-2", {"model": model}, folder, rounds=5)
    restores(report, "GPT-2, with AdamW", with_adamw(model), folder, rounds=3)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
