"""The files of one cacher.

A large store is split among several files and threads, because writes to one file are serialized.
"""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from statecache._disk import CacheFile

_MAX_FILES = 4
_MIN_BYTES_PER_THREAD = 16 << 20
_BATCH_BYTES = 4 << 20
_BATCH_VIEWS = 1024  # IOV_MAX

Batch = Sequence[memoryview]


class CacheFiles:
    """Writes buffers to the files. If a write fails, all space reserved for the call is freed."""

    def __init__(self) -> None:
        self._files: list[CacheFile] = []

    def write(self, views: Batch, folder: str | os.PathLike[str]) -> list[tuple[CacheFile, int]]:
        """Write the views, and return the file and the offset of each."""
        self.wait()
        chunks = list(_split_among_threads(views))
        self._files = [file for file in self._files if file.is_writable]
        self._files += [CacheFile(folder) for _ in chunks[len(self._files) :]]
        plans: dict[CacheFile, list[tuple[Batch, int]]] = {}
        try:
            for file, chunk in zip(self._files, chunks, strict=False):
                plans[file] = [(each, file.reserve(_size(each))) for each in _batches(chunk)]
            _write_in_parallel(plans)
        except BaseException:
            for file, plan in plans.items():
                file.release([(start, _size(batch)) for batch, start in plan])
            self.wait()
            raise
        return [
            (file, offset)
            for file, plan in plans.items()
            for batch, start in plan
            for offset in itertools.accumulate(map(len, batch[:-1]), initial=start)
        ]

    def wait(self) -> None:
        """Wait until all released space has been returned to the file system."""
        for file in self._files:
            file.wait()


def _write_in_parallel(plans: dict[CacheFile, list[tuple[Batch, int]]]) -> None:
    (first, first_plan), *others = plans.items()
    with ThreadPoolExecutor(_MAX_FILES, "statecache") as pool:
        writes = []
        for file, plan in others:
            try:
                writes.append(pool.submit(file.write, plan))
            except RuntimeError:  # Threads can't be started while the interpreter exits.
                file.write(plan)
        first.write(first_plan)
    for write in writes:
        write.result()


def _split_among_threads(views: Batch) -> Iterator[Batch]:
    """Split the views into one chunk per thread, each with about the same number of bytes."""
    ends = list(itertools.accumulate(map(len, views)))
    count = max(1, min(_MAX_FILES, torch.get_num_threads(), ends[-1] // _MIN_BYTES_PER_THREAD))
    cuts = {bisect.bisect_right(ends, ends[-1] * part // count) for part in range(count + 1)}
    return (views[start:end] for start, end in itertools.pairwise(sorted(cuts)))


def _batches(views: Batch) -> Iterator[Batch]:
    """Split the views into batches that one system call can write."""
    start = size = 0
    for end, view in enumerate(views, 1):
        size += len(view)
        if size >= _BATCH_BYTES or end - start == _BATCH_VIEWS or end == len(views):
            yield views[start:end]
            start, size = end, 0


def _size(batch: Batch) -> int:
    return sum(map(len, batch))
