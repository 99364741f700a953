"""Turn a path, a URL or an open file into bytes that can be read at any offset."""

import contextlib
import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

from ckptio import _pending, _remote
from ckptio._errors import damaged
from ckptio._location import PathLike, Url, is_path, locate
from ckptio._streams import require_binary

_COPY_BYTES = 1 << 20


class Source:
    """The bytes of `file` from its present position to its end.

    Attributes:
        name: What messages call the file.
        size: The number of bytes.
        is_parallel: Whether several threads may read at once.
    """

    def __init__(self, file: IO[bytes], name: str, path: str | None = None) -> None:
        self.name = name
        self._path = path
        self._file = file
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - self._start
        # By exact type: a gzip file also has a descriptor, but to other bytes than it reads.
        raw: object = getattr(file, "raw", file)
        self.is_parallel = type(raw) is io.FileIO and hasattr(os, "preadv")
        self._fd = file.fileno() if self.is_parallel else -1

    def rewound(self) -> IO[bytes]:
        """Return the file at the first byte, for a reader that goes through it in order."""
        self._file.seek(self._start)
        return self._file

    @contextlib.contextmanager
    def as_path(self) -> Iterator[str]:
        """Provide the bytes as a local file, for a library that takes nothing else."""
        if self._path is not None:
            yield self._path
            return
        with tempfile.TemporaryDirectory(prefix="ckptio-") as folder:
            path = os.path.join(folder, "copy")
            with open(path, "wb") as copy:
                shutil.copyfileobj(self.rewound(), copy, _COPY_BYTES)
            yield path

    def read(self, offset: int, size: int) -> bytes:
        if self.is_parallel:
            data = os.pread(self._fd, size, self._start + offset)
            if len(data) == size:
                return data
        buffer = bytearray(size)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            count = self._read_some(view, self._start + offset)
            if not count:
                raise damaged(self.name, "it became shorter while it was read")
            view, offset = view[count:], offset + count

    def _read_some(self, view: memoryview, position: int) -> int:
        if self.is_parallel:
            return os.preadv(self._fd, [view], position)
        self._file.seek(position)
        data = self._file.read(min(len(view), _COPY_BYTES))
        view[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def open_source(
    path_or_url: PathLike | IO[bytes] | Url, storage_options: Mapping[str, Any] | None
) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        path = None
        if not is_path(path_or_url):
            require_binary(path_or_url, "read")
            file = cast(IO[bytes], path_or_url)
            name = _name_of(file)
        elif isinstance(location := _when_written(locate(path_or_url, storage_options)), Url):
            file, name = stack.enter_context(tempfile.TemporaryFile()), str(location)
            _remote.download(location, file)
            file.seek(0)
        elif os.path.isdir(location):
            raise IsADirectoryError(
                errno.EISDIR, "Found a folder; name a checkpoint file inside it", location
            )
        else:
            file, name = stack.enter_context(open(location, "rb")), location
            path = location if file.seekable() else None
        if not _can_seek(file):
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file, _COPY_BYTES)
            file.seek(0)
        yield Source(file, name, path)


def _when_written(location: str | Url) -> str | Url:
    _pending.wait_for(location)
    return location


def _name_of(file: IO[bytes]) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name else "The open file"


def _can_seek(file: IO[bytes]) -> bool:
    return file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")
