"""A file without a name that holds a cacher's bytes on disk.

The system frees it when it is closed or the process dies, and it costs one descriptor however many
keys there are.
"""

import bisect
import contextlib
import ctypes
import errno
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence

_RESERVE_BYTES = 1 << 20
_BACKGROUND_BYTES = 16 << 20
_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_COUNTER_BYTES = 8

# fallocate's offsets are passed as 64-bit values, which a 32-bit libc would misread.
libc = ctypes.CDLL(None) if sys.platform == "linux" and sys.maxsize > 2**32 else None


class _Space:
    """The free stretches of a file, with neighbours joined."""

    def __init__(self) -> None:
        self.end = _COUNTER_BYTES  # The file starts with a counter.
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        """Return the start of the smallest stretch that fits, or else of new space at the end."""
        place = bisect.bisect_left(self._by_size, (size, 0))
        if place == len(self._by_size):
            self.end += size
            return self.end - size
        start = self._by_size[place][1]
        end = self._remove(start)
        if start + size < end:
            self._add(start + size, end)
        return start

    def give_back(self, start: int, end: int) -> tuple[int, int]:
        """Free a stretch, and return the whole free stretch that it is now a part of."""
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
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end


class Disk:
    """The file. Only the process that made it changes it; a forked child may read it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._fd = self._file.fileno()
        self._pid = os.getpid()
        self._space = _Space()
        self._releases = 0
        self._freeing: threading.Thread | None = None

    @property
    def is_own(self) -> bool:
        return self._pid == os.getpid()

    def reserve(self, size: int) -> int:
        """Return the offset of free space, which is taken until it is released."""
        return self._space.take(size)

    def write(self, batches: Iterable[tuple[Sequence[memoryview], int]]) -> None:
        """Write each batch of views, end to end, at its offset."""
        try:
            for views, offset in batches:
                self._write_batch(views, offset)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} while caching", self._folder) from error

    def read_into(self, view: memoryview, offset: int) -> None:
        self._read_at(view, offset)
        if not self.is_own:
            self._read_at(counter := memoryview(bytearray(_COUNTER_BYTES)), 0)
            if int.from_bytes(counter, "little") != self._releases:
                raise RuntimeError(
                    "The parent process has deleted or overwritten keys on disk since the fork, so "
                    "this process can no longer read them. Retrieve them before forking."
                )

    def release(self, stretches: list[tuple[int, int]]) -> None:
        """Start giving the space at each (offset, size) back. `wait` before the next write."""
        if not self.is_own:
            return
        self.wait()
        self._releases += 1  # First, so that a child never takes other bytes for the old ones.
        with contextlib.suppress(OSError):  # On a full disk, freeing must still work.
            self._write_at(self._releases.to_bytes(_COUNTER_BYTES, "little"), 0)
        holes = dict(self._space.give_back(start, end) for start, end in _joined(stretches))
        # Freeing blocks and their pages can take longer than writing them did.
        if libc and sum(size for _, size in stretches) >= _BACKGROUND_BYTES:
            thread = threading.Thread(target=self._free, args=(holes,), name="statecache")
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                thread.start()
                self._freeing = thread
                return
        self._free(holes)

    def wait(self) -> None:
        if self._freeing and self.is_own:
            self._freeing.join()
            self._freeing = None

    def _free(self, holes: dict[int, int]) -> None:
        if os.fstat(self._fd).st_size > self._space.end:
            self._file.truncate(self._space.end)
        for start, end in holes.items():
            if start < self._space.end:
                self._fallocate(_PUNCH_HOLE, start, end - start)

    def _write_batch(self, views: Sequence[memoryview], offset: int) -> None:
        size = sum(map(len, views))
        if size >= _RESERVE_BYTES:
            self._fallocate(0, offset, size)  # Writing into ready blocks is faster.
        done = os.pwritev(self._fd, views, offset) if hasattr(os, "pwritev") else 0
        if done < size:
            for view in views:
                self._write_at(view[done:], offset + done)
                done, offset = max(0, done - len(view)), offset + len(view)

    def _fallocate(self, mode: int, offset: int, size: int) -> None:
        if libc:  # Where it fails, a write reports a full disk, and a hole is merely reused.
            libc.fallocate(self._fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size))

    def _write_at(self, data: bytes | memoryview, offset: int) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._fd, data, offset)
            else:
                self._file.seek(offset)
                count = self._file.write(data)
            if not count:
                raise OSError(errno.EIO, "The file system accepted no bytes")
            data, offset = memoryview(data)[count:], offset + count

    def _read_at(self, view: memoryview, offset: int) -> None:
        while view:
            if hasattr(os, "preadv"):
                count = os.preadv(self._fd, [view], offset)
            else:
                self._file.seek(offset)
                count = self._file.readinto(view)
            if not count:
                if self.is_own:
                    raise OSError(errno.EIO, "The cache's file has lost bytes", self._folder)
                return  # The parent has shortened it, which the counter shows.
            view, offset = view[count:], offset + count


def _joined(stretches: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the start and end of each run of neighbours among (offset, size) pairs."""
    runs: list[list[int]] = []
    for offset, size in sorted(stretches):
        if runs and runs[-1][1] == offset:
            runs[-1][1] += size
        else:
            runs.append([offset, offset + size])
    return runs
