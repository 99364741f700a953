"""An unnamed temporary file that holds a cacher's blobs.

The operating system deletes it when it is closed or the process dies. It needs only one file
descriptor, no matter how many keys it holds.
"""

import _thread
import bisect
import contextlib
import ctypes
import errno
import functools
import itertools
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence

from statecache._direct import DirectFile, Piece, split

_LARGE_BYTES = 1 << 20  # From here on a buffer takes direct I/O.
_BACKGROUND_BYTES = 16 << 20
_BATCH_VIEWS = 1024  # IOV_MAX
_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_COUNTER_BYTES = 8

# fallocate's offsets are passed as 64-bit values, which a 32-bit libc would misread.
libc = ctypes.CDLL(None) if sys.platform == "linux" and sys.maxsize > 2**32 else None


class _FreeList:
    """Tracks the free extents (byte ranges) of a file, and merges adjacent ones."""

    def __init__(self) -> None:
        self.end = _COUNTER_BYTES  # The file starts with the generation counter.
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        """Return the offset of the smallest free extent that fits. If none does, grow the file."""
        index = bisect.bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            self.end += size
            return self.end - size
        start = self._by_size[index][1]
        end = self._remove(start)
        if start + size < end:
            self._add(start + size, end)
        return start

    def free(self, start: int, end: int) -> tuple[int, int]:
        """Free an extent, merge it with its free neighbours, and return the merged extent."""
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end in self._end_of:
            end = self._remove(end)
        if end == self.end:
            self.end = start
        else:
            self._add(start, end)
        return start, end

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._by_size, (end - start, start))
        self._end_of[start] = end
        self._start_of[end] = start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end


class CacheFile:
    """One file. Only the process that created it writes to it; a forked child may read it.

    Each `release` increments a generation counter at the start of the file. A child checks the
    counter after each read, to detect that the parent may have reused the space.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._fd = self._file.fileno()
        self._pid = os.getpid()
        self._free_list = _FreeList()
        self._generation = 0
        self._holes: dict[int, int] = {}  # Free, and not yet given back to the file system.
        self._freeing = threading.RLock()

    @property
    def is_writable(self) -> bool:
        return self._pid == os.getpid()

    def write(self, views: Sequence[memoryview]) -> list[int]:
        """Write the views, and return the offset of each. If this raises, call `keep_only`."""
        self.finish_freeing()
        offsets: list[int] = []
        aligned: list[Piece] = []
        try:
            for batch in _batches(views):
                size = sum(map(len, batch))
                start = self._free_list.allocate(size)
                offsets += itertools.accumulate(map(len, batch[:-1]), initial=start)
                if size >= _LARGE_BYTES:
                    self._fallocate(0, start, size)  # Threads can fill such blocks side by side.
                if len(batch[0]) >= _LARGE_BYTES and self._direct:
                    middle, ends = split(batch[0], start)
                    aligned += middle
                    for piece in ends:
                        self._write_at(*piece)
                else:
                    self._write_batch(batch, start)
            for piece in self._direct.write(aligned) if aligned and self._direct else ():
                self._write_at(*piece)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} while caching", self._folder) from error
        return offsets

    def read_into(self, pieces: Iterable[Piece]) -> None:
        """Fill each view from its offset."""
        aligned: list[Piece] = []
        rest: list[Piece] = []
        for view, offset in pieces:
            if len(view) >= _LARGE_BYTES and self._direct:
                middle, ends = split(view, offset)
                aligned += middle
                rest += ends
            else:
                rest.append((view, offset))
        if aligned and self._direct:
            rest += self._direct.read(aligned)
        for piece in rest:
            self._read_at(*piece)
        if not self.is_writable:
            counter = memoryview(bytearray(_COUNTER_BYTES))
            self._read_at(counter, 0)
            if int.from_bytes(counter, "little") != self._generation:
                raise RuntimeError(
                    "The parent process has deleted or overwritten keys on disk since the fork, so "
                    "this process can no longer read them. Retrieve them before forking."
                )

    def release(self, extents: list[tuple[int, int]]) -> None:
        """Start freeing each (offset, size) extent."""
        if not self.is_writable:
            return
        self.finish_freeing()
        # Update the counter before freeing, so that a child never mistakes new bytes for old ones.
        self._generation += 1
        with contextlib.suppress(OSError):  # On a full disk, freeing must still work.
            self._write_at(self._generation.to_bytes(_COUNTER_BYTES, "little"), 0)
        self._holes = dict(self._free_list.free(*each) for each in _merge_adjacent(extents))
        # Giving blocks back can take as long as writing them did.
        if libc and sum(size for _, size in extents) >= _BACKGROUND_BYTES:
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                _thread.start_new_thread(self.finish_freeing, ())
                return
        self.finish_freeing()

    def finish_freeing(self) -> None:
        if self.is_writable:
            with self._freeing:
                if holes := self._holes:
                    self._holes = {}
                    self._free(holes)

    def keep_only(self, extents: list[tuple[int, int]]) -> None:
        """Start the free list over, with all space free but these (offset, size) extents."""
        if not self.is_writable:
            return
        self.finish_freeing()
        if direct := vars(self).get("_direct"):
            direct.stop()  # Ctrl-C may have left its threads writing.
        self._free_list = _FreeList()
        holes: dict[int, int] = {}
        for start, end in _merge_adjacent(extents):
            gap = self._free_list.end
            self._free_list.end = end
            if gap < start:
                holes.update([self._free_list.free(gap, start)])
        self._free(holes)

    @functools.cached_property
    def _direct(self) -> DirectFile | None:
        with contextlib.suppress(OSError):
            return DirectFile(self._fd) if libc else None
        return None

    def _free(self, holes: dict[int, int]) -> None:
        if os.fstat(self._fd).st_size > self._free_list.end:
            self._file.truncate(self._free_list.end)
        for start, end in holes.items():
            if start < self._free_list.end:
                self._fallocate(_PUNCH_HOLE, start, end - start)

    def _write_batch(self, views: Sequence[memoryview], offset: int) -> None:
        size = sum(map(len, views))
        done = os.pwritev(self._fd, views, offset) if hasattr(os, "pwritev") else 0
        if done < size:
            for view in views:
                self._write_at(view[done:], offset + done)
                done = max(0, done - len(view))
                offset += len(view)

    def _fallocate(self, mode: int, offset: int, size: int) -> None:
        # Errors are ignored. If preallocation fails, the write itself reports a full disk. If
        # punching a hole fails, the space stays allocated and a later write reuses it.
        if libc:
            libc.fallocate(self._fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size))

    def _write_at(self, data: bytes | memoryview, offset: int) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._fd, data, offset)
            else:
                self._file.seek(offset)
                count = self._file.write(data)
            if not count:
                raise OSError(errno.EIO, "The file system wrote 0 bytes")
            data = memoryview(data)[count:]
            offset += count

    def _read_at(self, view: memoryview, offset: int) -> None:
        while view:
            if hasattr(os, "preadv"):
                count = os.preadv(self._fd, [view], offset)
            else:
                self._file.seek(offset)
                count = self._file.readinto(view)
            if not count:
                if self.is_writable:
                    raise OSError(errno.EIO, "The cache file was truncated", self._folder)
                return  # The parent truncated the file. `read_into` sees that in the counter.
            view = view[count:]
            offset += count


def _batches(views: Sequence[memoryview]) -> Iterator[list[memoryview]]:
    """Yield each large view alone, and the others in batches that one system call can write."""
    for is_large, group in itertools.groupby(views, key=lambda view: len(view) >= _LARGE_BYTES):
        while batch := list(itertools.islice(group, 1 if is_large else _BATCH_VIEWS)):
            yield batch


def _merge_adjacent(extents: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Merge adjacent (offset, size) extents, and return the results as [start, end]."""
    merged: list[list[int]] = []
    for offset, size in sorted(extents):
        if merged and merged[-1][1] == offset:
            merged[-1][1] += size
        else:
            merged.append([offset, offset + size])
    return merged
