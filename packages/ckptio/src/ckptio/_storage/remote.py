"""Write, read and list behind an fsspec URL: S3 on its own path, and any other file system."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from ckptio._base.errors import CorruptCheckpointError
from ckptio._base.threads import Helpers
from ckptio._format.zip.batches import Write
from ckptio._storage import local
from ckptio._storage.location import Url
from ckptio._storage.network import ReplacedError, reporting, retrying
from ckptio._storage.progress import Progress
from ckptio._storage.ranged import CONNECTIONS, RangedSource
from ckptio._storage.s3 import S3Object, is_s3
from ckptio._storage.source import FileSource, Source
from ckptio._storage.streams import write_pieces

# The fields of `info()` by which the file systems tell one version of a file from the next.
_VERSION_FIELDS = ("size", "etag", "generation", "mtime", "created", "updated", "last_modified")


def upload(url: Url, size: int, produce: Callable[[Write], None], progress: Progress) -> None:
    """Replace a file whole. `fs.open(path, "wb")` would commit a part of it on any exception."""
    filesystem, path = _store_of(url)
    if is_s3(filesystem):
        S3Object(url, filesystem, path).upload(size, produce, progress)
    elif isinstance(filesystem, LocalFileSystem):
        local.replace_file(path, size, progress.counting(produce), durable=True)
    else:
        with tempfile.TemporaryDirectory(prefix="ckptio-") as folder:
            with open(spool := os.path.join(folder, "upload"), "wb") as file:
                produce(functools.partial(write_pieces, file))
            with reporting(url, OSError):
                _put_whole(filesystem, spool, path, progress)
    _drop_cached_copy(url)


@contextlib.contextmanager
def open_url(url: Url) -> Iterator[Source]:
    """Open one version of a file; raise `ReplacedError` if another has taken its place."""
    filesystem, path = _resolve(url)
    if is_s3(filesystem):
        size, fetch = S3Object(url, filesystem, path).open()
        with Helpers(CONNECTIONS) as helpers:
            yield RangedSource(str(url), size, fetch, helpers)
        return
    before = _version(url, filesystem, path)
    try:
        with _open_other(url, filesystem, path, before["size"]) as source:
            yield source
    except CorruptCheckpointError:
        if _version(url, filesystem, path) == before:
            raise
        raise ReplacedError(str(url)) from None
    if _version(url, filesystem, path) != before:
        raise ReplacedError(str(url))


def kind(url: Url) -> str | None:
    if url.is_http:
        return "file"
    filesystem, path = _store_of(url)
    with contextlib.suppress(FileNotFoundError), reporting(url, OSError):
        return str(filesystem.info(path)["type"])
    return None


def list_names(url: Url) -> list[str]:
    filesystem, path = _store_of(url)
    if is_s3(filesystem):
        return S3Object(url, filesystem, path).list_names()
    with reporting(url, OSError):
        filesystem.invalidate_cache(path)  # A cached listing hides other writers' files.
        try:
            paths = filesystem.ls(path, detail=False)
        except FileNotFoundError:
            if filesystem.async_impl:  # An object store: is it the bucket that is missing?
                filesystem.info(path.partition("/")[0])
            return []
    return [each.rstrip("/").rpartition("/")[2] for each in paths if each.rstrip("/") != path]


def remove(url: Url) -> None:
    filesystem, path = _store_of(url)
    with reporting(url, OSError):
        filesystem.rm_file(path)  # `rm` would take `e[1].ckpt` for a pattern.
    _drop_cached_copy(url)


def move(old: Url, new: Url) -> None:
    filesystem, path = _store_of(old)
    with reporting(old, OSError):
        filesystem.invalidate_cache(path)
        _move(filesystem, path, _store_of(new)[1])
    _drop_cached_copy(old)


def _resolve(url: Url) -> tuple[Any, str]:
    # Never kept: an instance breaks after `fork`, and fsspec caches one for each process.
    with reporting(url, OSError):
        filesystem, path = url.resolve()
    # A cache with no folder of its own is one thread's, and would miss what another has saved.
    while (
        isinstance(filesystem, CachingFileSystem)
        and filesystem.storage_options.get("cache_storage", "TMP") == "TMP"
    ):
        filesystem = filesystem.fs
    return filesystem, path


def _store_of(url: Url) -> tuple[Any, str]:
    """Return the file system behind any `simplecache::` and its like, which commit parts too."""
    if url.is_http:
        raise ValueError(f"{url} can only be loaded. Save to a path or to an object store.")
    filesystem, path = _resolve(url)
    while isinstance(filesystem, CachingFileSystem):
        filesystem = filesystem.fs
    return filesystem, path


def _drop_cached_copy(url: Url) -> None:
    filesystem, path = _resolve(url)
    if isinstance(filesystem, CachingFileSystem):
        filesystem.pop_from_cache(path)
        # simplecache keeps no metadata, so that call does not reach its copy.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(filesystem.storage[-1], filesystem.hash_name(path)))


def _put_whole(filesystem: Any, spool: str, path: str, progress: Progress) -> None:
    if filesystem.async_impl:  # An object store, where an upload shows only once it is complete.
        filesystem.put_file(spool, path, callback=_Counter(progress))
        return
    folder = path.rpartition("/")[0]
    temporary = f"{folder}/.ckptio-{os.urandom(8).hex()}.tmp"
    try:
        if folder:
            filesystem.makedirs(folder, exist_ok=True)
        filesystem.put_file(spool, temporary, callback=_Counter(progress))
        _move(filesystem, temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(temporary)
        raise


def _move(filesystem: Any, old: str, new: str) -> None:
    if type(filesystem).mv is not fsspec.AbstractFileSystem.mv:  # It has a real rename.
        filesystem.mv(old, new)
    else:  # The inherited `mv` does the same, but globs.
        filesystem.cp_file(old, new)
        filesystem.rm_file(old)


class _Counter(fsspec.Callback):  # type: ignore[misc]
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress, self._counted = progress, 0

    def call(self, *args: object, **kwargs: object) -> None:
        self._progress.advance(self.value - self._counted)
        self._counted = self.value


def _version(url: Url, filesystem: Any, path: str) -> dict[str, Any]:
    if isinstance(filesystem, CachingFileSystem):
        return {"size": None}  # The caller has asked for the cache's copy, whatever came since.
    with reporting(url, OSError):
        filesystem.invalidate_cache(path.rpartition("/")[0])
        info = filesystem.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder; name a checkpoint file inside it")
    return {name: info.get(name) for name in _VERSION_FIELDS}


@contextlib.contextmanager
def _open_other(url: Url, filesystem: Any, path: str, size: int | None) -> Iterator[Source]:
    def fetch_once(start: int, end: int) -> bytes:
        with reporting(url):
            data: bytes = filesystem.cat_file(path, start=start, end=end)
            return data

    if size is None:
        with reporting(url, OSError):
            file = filesystem.open(path, "rb")
        with file:
            yield FileSource(file, str(url))
        return
    # Only the asynchronous file systems are safe to use from several threads.
    with Helpers(CONNECTIONS if filesystem.async_impl else 1) as helpers:
        lock = contextlib.nullcontext() if filesystem.async_impl else threading.Lock()

        def fetch(start: int, end: int) -> bytes:
            with lock:
                return retrying(lambda: fetch_once(start, end))

        yield RangedSource(str(url), size, fetch, helpers)
