"""The other scripts' comparisons, with the state on a GPU if there is one. Files go to $TMPDIR."""

import tempfile
import warnings
from pathlib import Path

import torch
from bench_background import fine_tune, managers_pause, pauses
from bench_long_run import lora
from bench_restore import restores
from bench_save_load import loads, saves

from testkit.bench import Report
from testkit.workloads import gpu_weights, holding, with_adamw


def main(folder):
    report, title, weights = Report(is_brief=True), "GPT-2 on the GPU", gpu_weights()
    saves(report, title, weights, folder / "checkpoint.pt")
    for is_cached in True, False:
        loads(report, title, weights, folder / "checkpoint.pt", is_cached=is_cached)
    pauses(report, title, weights, folder, ["a"])
    title, state = f"{title}, with AdamW", with_adamw(holding(weights))
    managers_pause(report, title, state, folder)
    restores(report, title, state, folder, rounds=3)
    lora(report, "from the GPU to the disk", str(folder / "lora"), "cuda")
    fine_tune(report, folder, "cuda", saves=2)


if __name__ == "__main__" and torch.cuda.is_available():
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
