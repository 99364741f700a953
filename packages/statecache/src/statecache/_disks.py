"""The files of one cacher. A large store is split among several, as each takes one writer only."""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from statecache._disk import Disk

_MOST_FILES = 4
_BYTES_A_THREAD = 16 << 20
_BATCH_BYTES = 4 << 20
_BATCH_VIEWS = 1024  # IOV_MAX

Batch = Sequence[memoryview]


class Disks:
    """Writes runs of bytes, all or none."""

    def __init__(self) -> None:
        self._disks: list[Disk] = []

    def write(self, views: Batch, folder: str | os.PathLike[str]) -> list[tuple[Disk, int]]:
        """Return the file and the offset of each view."""
        self.wait()
        shares = list(_shares(views))
        self._disks = [disk for disk in self._disks if disk.is_own]
        self._disks += [Disk(folder) for _ in shares[len(self._disks) :]]
        plans: dict[Disk, list[tuple[Batch, int]]] = {}
        try:
            for disk, share in zip(self._disks, shares, strict=False):
                plans[disk] = [(each, disk.reserve(_size(each))) for each in _batches(share)]
            _carry_out(plans)
        except BaseException:
            for disk, plan in plans.items():
                disk.release([(start, _size(batch)) for batch, start in plan])
            self.wait()
            raise
        return [
            (disk, offset)
            for disk, plan in plans.items()
            for batch, start in plan
            for offset in itertools.accumulate(map(len, batch[:-1]), initial=start)
        ]

    def wait(self) -> None:
        """Wait until the file system has all released space back."""
        for disk in self._disks:
            disk.wait()


def _carry_out(plans: dict[Disk, list[tuple[Batch, int]]]) -> None:
    (first, first_plan), *others = plans.items()
    with ThreadPoolExecutor(_MOST_FILES, "statecache") as pool:
        writes = []
        for disk, plan in others:
            try:
                writes.append(pool.submit(disk.write, plan))
            except RuntimeError:  # No thread starts once the interpreter is exiting.
                disk.write(plan)
        first.write(first_plan)
    for write in writes:
        write.result()


def _shares(views: Batch) -> Iterator[Batch]:
    """Cut the views into a run for each thread, of about equal size."""
    ends = list(itertools.accumulate(map(len, views)))
    count = max(1, min(_MOST_FILES, torch.get_num_threads(), ends[-1] // _BYTES_A_THREAD))
    cuts = {bisect.bisect_right(ends, ends[-1] * part // count) for part in range(count + 1)}
    return (views[start:end] for start, end in itertools.pairwise(sorted(cuts)))


def _batches(views: Batch) -> Iterator[Batch]:
    """Cut the views into runs that one system call writes."""
    start = size = 0
    for end, view in enumerate(views, 1):
        size += len(view)
        if size >= _BATCH_BYTES or end - start == _BATCH_VIEWS or end == len(views):
            yield views[start:end]
            start, size = end, 0


def _size(batch: Batch) -> int:
    return sum(map(len, batch))
