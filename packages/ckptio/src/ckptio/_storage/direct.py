"""Direct I/O: move a local file's bytes between memory and the disk, past the page cache.

Filling fresh page cache costs several times as much as a memory copy, and pushes the dataset out.
The kernel wants addresses, offsets and sizes aligned, so other memory goes through reused blocks.
If it refuses a request all the same, the rest of that file goes through the page cache.
"""

import collections
import contextlib
import errno
import mmap
import os
import sys
from collections.abc import Iterator

from ckptio._base import buffers, linux
from ckptio._base.threads import Task, ThreadPool
from ckptio._storage.source import Bypass
from ckptio._storage.store import Piece

if sys.platform != "win32":
    import fcntl

BLOCK_BYTES = 4 << 20
PAGE_BYTES = mmap.PAGESIZE
_WRITERS = 6

idle_blocks: list[memoryview] = []


def take_block() -> memoryview:
    """Return aligned memory, with a page to spare. Append it to `idle_blocks` when it is free."""
    with contextlib.suppress(IndexError):
        return idle_blocks.pop()
    return memoryview(buffers.allocate(BLOCK_BYTES + PAGE_BYTES))


@contextlib.contextmanager
def borrowed_block() -> Iterator[memoryview]:
    block = take_block()
    yield block
    idle_blocks.append(block)


def set_direct(fd: int, is_on: bool) -> bool:
    """Switch direct I/O for an open file, and tell whether that has worked."""
    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if is_on else flags)
    except OSError:
        return False
    return True


class DirectWriter:
    """Writes a stream to a file that has direct I/O on, with several blocks in flight.

    Call `finish` after the last write, and `stop` in any case before the file is closed.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._offset = 0
        self._pool = ThreadPool(_WRITERS)
        self._in_flight: collections.deque[tuple[Task[None], memoryview | None]]
        self._in_flight = collections.deque()
        self._block = take_block()
        self._used = 0

    def write(self, pieces: list[Piece]) -> None:
        is_lent = False
        for piece in pieces:
            if len(piece) < BLOCK_BYTES - self._used:
                self._append(piece)
                continue
            rest = memoryview(piece)
            while len(rest) >= (room := BLOCK_BYTES - self._used):
                if not self._used and _is_aligned(rest):
                    self._send(rest[:room], None)
                    is_lent = True
                else:
                    self._append(rest[:room])
                    self._send(self._block[:BLOCK_BYTES], self._block)
                    self._block = take_block()
                    self._used = 0
                rest = rest[room:]
            self._append(rest)
        if is_lent:  # The caller may reuse its memory as soon as this returns.
            self._wait_until(0)

    def finish(self) -> None:
        aligned = self._used - self._used % PAGE_BYTES
        self._send(self._block[:aligned], None)
        self._wait_until(0)
        set_direct(self._fd, False)
        self._write_at(self._block[aligned : self._used], self._offset)
        idle_blocks.append(self._block)

    def stop(self) -> None:
        self._pool.close()

    def _append(self, piece: Piece) -> None:
        start = self._used
        self._used += len(piece)
        buffers.copy(self._block[start : self._used], piece)

    def _send(self, data: memoryview, block: memoryview | None) -> None:
        self._in_flight.append((self._pool.submit(self._write_at, data, self._offset), block))
        self._offset += len(data)
        self._wait_until(_WRITERS)

    def _wait_until(self, count: int) -> None:
        while len(self._in_flight) > count:
            task, block = self._in_flight.popleft()
            task.result()
            if block is not None:
                idle_blocks.append(block)

    def _write_at(self, data: memoryview, offset: int) -> None:
        while data:
            try:
                written = os.pwrite(self._fd, data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL or not set_direct(self._fd, False):
                    raise
                written = os.pwrite(self._fd, data, offset)
            if written == 0:
                raise OSError(errno.EIO, "The file system accepted no bytes")
            data = data[written:]
            offset += written


class DirectReader(Bypass):
    """Reads the parts of a local file that are not in the page cache. Threads may share it."""

    def __init__(self, fd: int, size: int) -> None:
        self._direct_fd = fd
        self._mapping = linux.Mapping(size, fd)  # Only to ask which pages are cached.
        self._is_refused = False

    def is_wanted(self, offset: int, size: int) -> bool:
        """Tell whether a range is large enough, and mostly not in the page cache."""
        is_large = size >= BLOCK_BYTES // 16
        return is_large and not self._is_refused and self._mapping.cached_share(offset, size) < 0.5

    def read_into(self, view: memoryview, offset: int) -> bool:
        lead = offset % PAGE_BYTES
        size = lead + len(view)
        try:
            if not lead and not size % PAGE_BYTES and _is_aligned(view):
                return os.preadv(self._direct_fd, [view], offset) == size
            with borrowed_block() as block:
                pages = block[: size + -size % PAGE_BYTES]
                is_whole = os.preadv(self._direct_fd, [pages], offset - lead) >= size
                buffers.copy(view, block[lead:size])
            return is_whole
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._is_refused = True
            return False


@contextlib.contextmanager
def open_reader(fd: int, size: int) -> Iterator[DirectReader | None]:
    """Open a file a second time, for direct reads. Yield None if it does not take them."""
    with contextlib.ExitStack() as stack:
        reader = None
        # The ranks of one machine read the same file, and the page cache lets them share one read.
        dist = sys.modules.get("torch.distributed")
        is_shared = dist and dist.is_available() and dist.is_initialized()
        if size > BLOCK_BYTES and not is_shared and linux.is_on_local_disk(fd):
            with contextlib.suppress(OSError):
                direct_fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
                stack.callback(os.close, direct_fd)
                reader = DirectReader(direct_fd, size)
        yield reader


def _is_aligned(view: memoryview) -> bool:
    return not view.readonly and buffers.address_of(view) % PAGE_BYTES == 0
