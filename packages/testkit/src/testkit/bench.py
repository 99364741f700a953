"""Time contenders against each other in one process, and measure their peak memory."""

import contextlib
import ctypes
import gc
import os
import platform
import random
import re
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

Job = Callable[[], object]

# A virtual machine may hand free memory back to its host after two seconds, and fresh pages then
# cost several times as much. A real run's saves are minutes apart.
GAP_SECONDS = 3.0


class Timing(NamedTuple):
    """Seconds on the clock, and seconds of CPU time in all of the process's threads.

    `spread` is half the range of the rounds' times on the clock, as a share of their median.
    """

    wall: float
    cpu: float
    spread: float = 0.0


def race_after_gaps(
    contenders: Mapping[str, Job], *, rounds: int = 5, before: Job = lambda: None
) -> dict[str, Timing]:
    """Return each contender's median times as a real run meets them: after an idle gap.

    Each has one untimed run first. Every round has a shuffled order. `before` runs ahead of each
    gap, and is not timed; nor is freeing the result.
    """
    names = list(contenders)
    shuffler = random.Random(0)
    times: dict[str, list[Timing]] = {name: [] for name in names}
    for name in names:
        _time(contenders[name], before)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            times[name].append(_time(contenders[name], before, GAP_SECONDS))
    return {name: _summarize(samples) for name, samples in times.items()}


def race(
    contenders: Mapping[str, Job],
    *,
    rounds: int = 5,
    before: Job = lambda: None,
    warm_up: bool = True,
) -> dict[str, float]:
    """Return each contender's median time in seconds, back to back.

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
            times[name].append(_time(contenders[name], before).wall)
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


def peak_anonymous_memory(job: Job) -> int:
    """Return how far anonymous memory rises during `job`, sampled each millisecond, on Linux.

    Unlike `extra_memory`, it does not count pages of the page cache that the process has mapped.
    """
    _release_free_memory()
    samples = [_status_bytes("RssAnon")]
    is_done = threading.Event()

    def sample() -> None:
        while not is_done.wait(0.001):
            samples.append(_status_bytes("RssAnon"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        job()
    finally:
        is_done.set()
        sampler.join()
    return max(*samples, _status_bytes("RssAnon")) - samples[0]


@contextlib.contextmanager
def memory_cap(more: int) -> Iterator[None]:
    """Let the process's private memory grow by no more than this, as `ulimit -d` does."""
    import resource  # Windows has none.

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (_status_bytes("VmData") + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def extra_gpu_memory(job: Job) -> int:
    """Return how far the bytes in tensors on the current GPU rise during `job`."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return torch.cuda.max_memory_allocated() - before


def empty(folder: Path) -> None:
    """Give the next save new files and an idle disk."""
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()


def set_cached(folder: Path, is_cached: bool) -> None:
    """Read the files under `folder` into the page cache, or drop them from it."""
    scratch = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            while is_cached and file.readinto(scratch):
                pass
            if not is_cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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
    """Prints a benchmark's figures, and whether each target holds.

    Args:
        is_brief: Whether a race has only three rounds, and none back to back.
    """

    def __init__(self, *, is_brief: bool = False) -> None:
        self._is_brief = is_brief
        self._print(describe_machine())

    def times(self, title: str, seconds: Mapping[str, float]) -> None:
        self.figures(title, {name: f"{value:.3f} s" for name, value in seconds.items()})

    def race(
        self,
        title: str,
        contenders: Mapping[str, Job],
        *,
        rounds: int = 5,
        before: Job = lambda: None,
    ) -> dict[str, Timing]:
        """Time the contenders after gaps and back to back, print both, and return the first."""
        real = race_after_gaps(contenders, rounds=3 if self._is_brief else rounds, before=before)
        repeated = {} if self._is_brief else race(contenders, rounds=min(rounds, 3), before=before)
        self.columns(title, real, repeated)
        return real

    def columns(
        self, title: str, real: Mapping[str, Timing], repeated: Mapping[str, float]
    ) -> None:
        rows = {
            name: f"{wall:11.3f} {f'±{spread:.0%}':>7} {cpu:7.3f} "
            + (f"{repeated[name]:13.3f}" if repeated else " " * 13)
            for name, (wall, cpu, spread) in real.items()
        }
        self.figures(title, {"seconds": "after a gap  spread     CPU  back to back", **rows})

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


def _summarize(samples: list[Timing]) -> Timing:
    walls = [sample.wall for sample in samples]
    wall = statistics.median(walls)
    cpu = statistics.median(sample.cpu for sample in samples)
    return Timing(wall, cpu, (max(walls) - min(walls)) / 2 / wall)


def _time(job: Job, before: Job, gap: float = 0) -> Timing:
    before()
    _release_free_memory()
    _wait_for_gpu()
    time.sleep(gap)
    start = time.perf_counter()
    start_cpu = time.process_time()
    result = job()
    _wait_for_gpu()
    timing = Timing(time.perf_counter() - start, time.process_time() - start_cpu)
    del result
    return timing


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
