"""Write batches of memory to a file descriptor, through the page cache."""

import errno
import os

from ckptio._base import linux
from ckptio._storage.store import Piece

_IOV_MAX = 1024


class Output:
    """Writes batches to a file descriptor, however few bytes each call accepts."""

    def __init__(self, fd: int, *, early_writeback: bool) -> None:
        self._fd = fd
        self._early_writeback = early_writeback
        self._offset = 0

    def write(self, pieces: list[Piece]) -> None:
        start = self._offset
        for first in range(0, len(pieces), _IOV_MAX):
            group = pieces[first : first + _IOV_MAX]
            end = self._offset + sum(map(len, group))
            while self._offset < end:
                written = self._write_some(group)
                self._offset += written
                if self._offset < end:
                    group = _after(group, written)
        if self._early_writeback and self._offset > start:
            linux.start_writeback(self._fd, start, self._offset - start)

    def _write_some(self, group: list[Piece]) -> int:
        if hasattr(os, "writev"):
            written = os.writev(self._fd, group)
        else:
            written = os.write(self._fd, b"".join(group))
        if written == 0:
            raise OSError(errno.EIO, "The file system accepted no bytes")
        return written


def _after(pieces: list[Piece], written: int) -> list[Piece]:
    """Return what is left of `pieces` after a short write."""
    done = 0
    while written >= len(pieces[done]):
        written -= len(pieces[done])
        done += 1
    return [memoryview(pieces[done])[written:], *pieces[done + 1 :]]
