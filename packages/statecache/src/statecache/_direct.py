"""Direct I/O: move large buffers between memory and a file, past the page cache.

Fresh page cache costs several times as much as a copy, and would hold the memory that a cacher on
disk is meant to spare. The kernel wants aligned memory, so the bytes go through reused blocks.
"""

import _thread
import collections
import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable

BLOCK_BYTES = 1 << 20
_THREADS = 8  # They mostly wait for the disk, so they need no core each.

Piece = tuple[memoryview, int]  # Writable memory, and its offset in the file.


def split(view: memoryview, offset: int) -> tuple[list[Piece], list[Piece]]:
    """Cut a buffer into aligned pieces of a block at most, and the unaligned rest at its ends."""
    head = -offset % mmap.PAGESIZE
    tail = len(view) - (len(view) - head) % mmap.PAGESIZE
    starts = range(head, tail, BLOCK_BYTES)
    aligned = [(view[n : min(n + BLOCK_BYTES, tail)], offset + n) for n in starts]
    return aligned, [(view[:head], offset), (view[tail:], offset + tail)]


class DirectFile:
    """A second descriptor of an open file. Opening it raises where there is no direct I/O."""

    def __init__(self, fd: int) -> None:
        self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_DIRECT)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._blocks = [_block() for _ in range(_THREADS)]
        self._queue: collections.deque[tuple[int, Piece]] = collections.deque()
        self._locks: list[threading.Lock] = []

    def write(self, pieces: list[Piece]) -> list[Piece]:
        """Write aligned pieces. Return those that failed, for the usual way to try or explain."""
        fd = self._fd  # Not `self`: a thread that starts late would keep the file open.

        def write_one(view: memoryview, offset: int, block: memoryview) -> int:
            _copy(block, view)
            return os.pwrite(fd, block, offset)

        return self._for_each(write_one, pieces)

    def read(self, pieces: list[Piece]) -> list[Piece]:
        """As `write`, but fill the pieces."""
        fd = self._fd

        def read_one(view: memoryview, offset: int, block: memoryview) -> int:
            count = os.preadv(fd, [block], offset)
            _copy(view, block)
            return count

        return self._for_each(read_one, pieces)

    def stop(self) -> None:
        """Drop the pieces that have not begun, and wait for the others."""
        self._queue.clear()
        for lock in self._locks:
            with lock:
                pass

    def _for_each(
        self, move: Callable[[memoryview, int, memoryview], int], pieces: list[Piece]
    ) -> list[Piece]:
        queue = collections.deque(enumerate(pieces))
        self._queue = queue
        self._locks = [threading.Lock() for _ in self._blocks[1 : len(pieces)]]
        unfinished = dict(enumerate(pieces))

        def work(block: memoryview, lock: contextlib.AbstractContextManager[object]) -> None:
            with lock, contextlib.suppress(IndexError, OSError):
                while True:
                    number, (view, offset) = queue.popleft()
                    if move(view, offset, block[: len(view)]) == len(view):
                        del unfinished[number]

        try:
            # Ctrl-C can't cut this call in two, unlike `Thread.start`. At exit it is refused.
            with contextlib.suppress(RuntimeError):
                for each in zip(self._blocks[1:], self._locks, strict=False):
                    _thread.start_new_thread(work, each)
            work(self._blocks[0], contextlib.nullcontext())
        finally:
            self.stop()
        return list(unfinished.values())


def _block() -> memoryview:
    return memoryview(mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE))


def _copy(target: memoryview, source: memoryview) -> None:
    """Copy without the GIL, and without torch's own threads."""
    to, origin = (ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (target, source))
    ctypes.memmove(to, origin, len(source))
