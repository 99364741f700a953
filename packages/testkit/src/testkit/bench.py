"""Time contenders against each other in one process, and measure their peak memory."""

import ctypes
import gc
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Job = Callable[[], object]


def race(
    contenders: Mapping[str, Job],
    *,
    rounds: int = 5,
    before: Job = lambda: None,
    warm_up: bool = True,
) -> dict[str, float]:
    """Return each contender's median time in seconds.

    The contenders take turns, and each round starts with another one. A timed run directly follows
    an untimed run of the same contender, so that none pays for the state of the caches that its
    neighbour left; `warm_up=False` drops that for long runs. `before` runs ahead of every run, and
    is not timed; nor is freeing the result.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(rounds):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            if warm_up:
                _time(contenders[name], before)
            times[name].append(_time(contenders[name], before))
    return {name: statistics.median(samples) for name, samples in times.items()}


def extra_memory(job: Job) -> int:
    """Return the bytes that `job` needs at its peak, beyond what it is given and what it returns.

    This reads the kernel's high-water mark, which misses no spike, and exists on Linux only.
    """
    _release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    start = _status_bytes("VmRSS")
    result = job()
    peak = _status_bytes("VmHWM")
    _release_free_memory()
    with_result = _status_bytes("VmRSS")
    del result
    _release_free_memory()
    return max(0, peak - start - max(0, with_result - _status_bytes("VmRSS")))


def describe_machine() -> str:
    import psutil  # Only benchmarks need it, and tests import this module too.

    processor = platform.processor() or platform.machine()
    if sys.platform == "linux":
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = model[1] if model else processor
    if torch.cuda.is_available():
        processor = f"{torch.cuda.get_device_name()}, {processor}"
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}"
    )


class Report:
    """Prints a benchmark's figures, and whether each target holds."""

    def __init__(self) -> None:
        self._print(describe_machine())

    def times(self, title: str, seconds: Mapping[str, float]) -> None:
        self.figures(title, {name: f"{value:.3f} s" for name, value in seconds.items()})

    def figures(self, title: str, figures: Mapping[str, object]) -> None:
        self._print(f"\n{title}")
        for name, figure in figures.items():
            self._print(f"  {name:<44}{figure!s:>12}")

    def at_least(self, what: str, value: float, target: float) -> None:
        self._verdict(value >= target, f"{what}: {value:.2f} (target: at least {target:g})")

    def at_most(self, what: str, value: float, target: float) -> None:
        self._verdict(value <= target, f"{what}: {value:.2f} (target: at most {target:g})")

    def _verdict(self, holds: bool, text: str) -> None:
        self._print(f"  {'holds ' if holds else 'MISSED'}  {text}")

    def _print(self, line: str) -> None:
        print(line, flush=True)  # noqa: T201


def _time(job: Job, before: Job) -> float:
    before()
    _release_free_memory()
    _wait_for_gpu()
    start = time.perf_counter()
    result = job()
    _wait_for_gpu()
    seconds = time.perf_counter() - start
    del result
    return seconds


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _release_free_memory() -> None:
    """Start as a new process would, with no freed pages for malloc to hand out again."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _status_bytes(field: str) -> int:
    line = Path("/proc/self/status").read_text().partition(f"{field}:")[2]
    return int(line.split()[0]) * 1024
