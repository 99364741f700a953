"""Bytes that can be read at any offset: the base class, a file, and a part of another source."""

import abc
import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Protocol

from ckptio._base import linux
from ckptio._base.errors import damaged

_COPY_BYTES = 8 << 20


class Bypass(Protocol):
    """A way to read a source past the page cache."""

    def is_wanted(self, offset: int, size: int) -> bool:
        """Tell whether a range should be read this way."""

    def read_into(self, view: memoryview, offset: int) -> bool:
        """Fill `view`, of a block at most. Return False if it must be read in the usual way."""


class Source(abc.ABC):
    """What every reader reads from.

    Attributes:
        name: What messages call the file.
        size: The number of bytes.
        is_parallel: Whether several threads should read at once.
        fd: The descriptor of a local file that is the whole source, if there is one.
        bypass: Direct I/O, if the file takes it.
    """

    is_parallel = False
    fd: int | None = None
    bypass: Bypass | None = None

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size

    @abc.abstractmethod
    def read_into(self, view: memoryview, offset: int) -> None:
        """Fill `view` with the bytes from `offset` on."""

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:  # noqa: B027 (a hint only)
        """Announce the (start, end) spans that will be read next, in their order."""

    def chunks(self) -> Iterator[bytes]:
        self.expect([(0, self.size)])
        for offset in range(0, self.size, _COPY_BYTES):
            yield self.read(offset, min(_COPY_BYTES, self.size - offset))

    @contextlib.contextmanager
    def as_path(self) -> Iterator[str]:
        """Provide the bytes as a local file, for a library that takes nothing else."""
        with tempfile.TemporaryDirectory(prefix="ckptio-") as folder:
            path = os.path.join(folder, "copy")
            with open(path, "wb") as copy:
                copy.writelines(self.chunks())
            yield path

    @contextlib.contextmanager
    def as_file(self) -> Iterator[IO[bytes]]:
        """Provide the bytes as an open file, for a reader that goes through them in order."""
        with self.as_path() as path, open(path, "rb") as file:
            yield file


class FileSource(Source):
    """The bytes of a seekable `file`, from its present position to its end."""

    def __init__(self, file: IO[bytes], name: str, path: str | None = None) -> None:
        self._file = file
        self._path = path
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        super().__init__(name, file.tell() - self._start)
        # By exact type: a gzip file also has a descriptor, but it holds the compressed bytes.
        is_plain = type(getattr(file, "raw", file)) is io.FileIO
        self._fd = file.fileno() if is_plain else -1
        self.fd = self._fd if is_plain and self._start == 0 else None
        self._has_pread = is_plain and hasattr(os, "preadv")
        # A FUSE mount fetches ahead of a reader that goes in order, and starts over at each jump.
        self.is_parallel = self._has_pread and not linux.is_on_fuse(self._fd)

    def read(self, offset: int, size: int) -> bytes:
        if self._has_pread:
            data = os.pread(self._fd, size, self._start + offset)
            if len(data) == size:
                return data
        return super().read(offset, size)

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            count = self._read_some(view, self._start + offset)
            if not count:
                raise damaged(self.name, "it became shorter while it was read")
            view = view[count:]
            offset += count

    @contextlib.contextmanager
    def as_path(self) -> Iterator[str]:
        with contextlib.nullcontext(self._path) if self._path else super().as_path() as path:
            yield path

    @contextlib.contextmanager
    def as_file(self) -> Iterator[IO[bytes]]:
        self._file.seek(self._start)
        yield self._file

    def _read_some(self, view: memoryview, position: int) -> int:
        if self._has_pread:
            return os.preadv(self._fd, [view], position)
        self._file.seek(position)
        data = self._file.read(min(len(view), _COPY_BYTES))
        view[: len(data)] = data
        return len(data)


class Slice(Source):
    """The `size` bytes at `start` of another source."""

    def __init__(self, whole: Source, start: int, size: int) -> None:
        if start < 0 or start + size > whole.size:
            raise damaged(whole.name, f"it is cut off at {whole.size:,} bytes")
        super().__init__(whole.name, size)
        self.is_parallel = whole.is_parallel
        self._whole = whole
        self._start = start

    def read_into(self, view: memoryview, offset: int) -> None:
        self._whole.read_into(view, self._start + offset)

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        self._whole.expect((self._start + start, self._start + end) for start, end in spans)


class Fetched(Source):
    """Another source's bytes, read into memory in one go."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source.size)
        self._data = memoryview(bytearray(source.size))
        source.read_into(self._data, 0)

    def read_into(self, view: memoryview, offset: int) -> None:
        if offset + len(view) > self.size:
            raise damaged(self.name, f"it is cut off at {self.size:,} bytes")
        view[:] = self._data[offset : offset + len(view)]


@contextlib.contextmanager
def open_file(file: IO[bytes], name: str, path: str | None = None) -> Iterator[Source]:
    """Return an open file as a source. One that can't seek is copied to a temporary file first."""
    if file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek"):
        yield FileSource(file, name, path)
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield FileSource(copy, name)
