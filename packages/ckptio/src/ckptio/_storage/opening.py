"""Turn a path, a URL or an open file into a `Source`."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, TypeAlias, cast

from ckptio._io import jobs
from ckptio._storage import downloads, remote
from ckptio._storage.downloads import CacheOption
from ckptio._storage.location import PathLike, Url, is_path, locate
from ckptio._storage.progress import Progress
from ckptio._storage.source import FileSource, Source
from ckptio._storage.streams import require_binary

Readable: TypeAlias = PathLike | IO[bytes] | Url


@contextlib.contextmanager
def open_source(
    target: Readable,
    storage_options: Mapping[str, Any] | None = None,
    *,
    cache_dir: CacheOption = False,
    progress: Progress | None = None,
    partly: bool = False,
) -> Iterator[Source]:
    """Open `target` once this process has finished writing to it."""
    opening: contextlib.AbstractContextManager[Source]
    if not is_path(target):
        require_binary(target, "read")
        opening = _open_file(cast(IO[bytes], target), name_of(target))
    else:
        jobs.wait_for(location := locate(target, storage_options))
        if not isinstance(location, Url):
            opening = _open_path(location)
        elif location.is_http and "::" not in location.text.partition("://")[0]:
            progress = progress or Progress(False, location)
            opening = downloads.open_http(location, cache_dir, progress, partly=partly)
        else:
            opening = remote.open_url(location)
    with opening as source:
        yield source


def name_of(target: Readable) -> str:
    """Return what messages call `target`."""
    if is_path(target):
        return str(locate(target))
    name = getattr(target, "name", None)
    return name if isinstance(name, str) and name else "The open file"


@contextlib.contextmanager
def _open_path(path: str) -> Iterator[Source]:
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "Found a folder; name a checkpoint file in it", path)
    with open(path, "rb") as file, _open_file(file, path, path) as source:
        yield source


@contextlib.contextmanager
def _open_file(file: IO[bytes], name: str, path: str | None = None) -> Iterator[Source]:
    if file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek"):
        yield FileSource(file, name, path)
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield FileSource(copy, name)
