"""Read and write a file object that the caller opened, and make one of a stream of chunks."""

import contextlib
import errno
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import Source, open_file
from ckptio._storage.store import NO_CACHE, Download, File, Piece, Produce, counting


@dataclass(frozen=True)
class Stream(File):
    """An open binary file. It is written in place, and its owner syncs and closes it."""

    file: IO[bytes]

    def __str__(self) -> str:
        name = getattr(self.file, "name", None)
        return name if isinstance(name, str) and name else "The open file"

    def identity(self) -> str:
        return f"<file object {id(self.file)}>"

    def open(self, download: Download = NO_CACHE) -> contextlib.AbstractContextManager[Source]:
        return open_file(self.file, str(self))

    def put(
        self, size: int, produce: Produce, progress: Progress = SILENT, *, durable: bool = True
    ) -> None:
        counting(produce, progress)(functools.partial(write_pieces, self.file))
        self.file.flush()


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[Piece]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        self._position += count
        return count


def reading(chunks: Iterator[Piece]) -> IO[bytes]:
    """Return a file that takes the next chunk only when it has used up the last."""
    return io.BufferedReader(_Chunks(chunks))


def write_pieces(file: IO[bytes], pieces: list[Piece]) -> None:
    # Join them into a copy, because the file may keep a reference to what it is given.
    data = b"".join(pieces)
    while data:
        written: int | None = file.write(data)
        if not isinstance(file, io.RawIOBase):
            return  # Only a raw file can write less than it is given.
        if not written:
            raise BlockingIOError(errno.EAGAIN, "The file accepted no bytes; is it non-blocking?")
        data = data[written:]
