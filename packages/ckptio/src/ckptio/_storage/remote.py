"""The store for any fsspec URL. The stores for S3, GCS, Azure and HTTP build on it."""

import contextlib
import datetime
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from ckptio._storage import fsspec_compat, ranged, stalls
from ckptio._storage.local import LocalStore
from ckptio._storage.network import ReplacedError, StalledError, Url, translating_errors
from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import FileSource, Source
from ckptio._storage.store import NO_CACHE, Download, Produce, Stat, Store
from ckptio._storage.streams import write_pieces

# The fields of `info()` by which the file systems tell one version of a file from the next.
_VERSION_FIELDS = ("size", "etag", "generation", "blob_id", "xet_hash")
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")

fsspec_compat.register_fork_hooks()


class FsspecStore(Url, Store):
    """A URL that fsspec can reach, possibly behind a cache such as `simplecache::`."""

    def identity(self) -> str:
        return self.address

    def child(self, name: str) -> Store:
        return replace(self, address=f"{self.address.rstrip('/')}/{name}")

    def parent(self) -> Store:
        return replace(self, address=self.address.rstrip("/").rpartition("/")[0])

    def stat(self) -> Stat:
        return _described(self._info(*self._backend()))

    def kind(self) -> str | None:
        filesystem, path = self._backend()
        with contextlib.suppress(FileNotFoundError):
            return str(self._fresh_info(filesystem, path)["type"])
        return None

    @contextlib.contextmanager
    def open(self, download: Download = NO_CACHE) -> Iterator[Source]:
        filesystem, path = self._resolve()
        before = self._version(filesystem, path)
        try:
            with self._open_ranges(filesystem, path, before.size if before else None) as source:
                yield source
        except Exception as error:  # Bytes of two versions can cause any error.
            if isinstance(error, StalledError) or self._version(filesystem, path) == before:
                raise
            raise ReplacedError(str(self)) from None
        if self._version(filesystem, path) != before:
            raise ReplacedError(str(self))

    def put(
        self, size: int, produce: Produce, progress: Progress = SILENT, *, durable: bool = True
    ) -> None:
        self._upload(size, produce, progress)
        self._drop_cached_copy()

    def list_names(self) -> list[str]:
        return list(self._list() or ())

    def list_files(self, prefix: str) -> dict[str, Stat]:
        filesystem, path = self._backend()
        entries = self._list()
        if entries is None and filesystem.async_impl:  # An object store.
            with contextlib.suppress(PermissionError):  # The rights may cover only the folder.
                self._require_bucket(filesystem, path)
        files = {}
        for name, info in sorted((entries or {}).items()):
            if name.startswith(prefix) and info["type"] != "directory":
                files[name] = _described(info)
            elif name.startswith(prefix):
                inner = self._list(name) or {}
                files |= {f"{name}/{key}": _described(each) for key, each in inner.items()}
        return files

    def rename(self, new: Store) -> None:
        filesystem, path = self._backend()
        if self.kind() == "directory":
            for name in sorted(self.list_names()):
                self.child(name).rename(new.child(name))
            return
        target = replace(self, address=new.address)
        self._move(filesystem, path, target._backend()[1])
        self._drop_cached_copy()
        target._drop_cached_copy()

    def remove(self) -> None:
        filesystem, path = self._backend()
        with contextlib.suppress(FileNotFoundError):
            self._delete(filesystem, path)
        self._drop_cached_copy()

    def remove_if_empty(self) -> None:
        filesystem, path = self._backend()
        if not filesystem.async_impl and self._list() == {}:  # Object stores have no empty folders.
            with contextlib.suppress(OSError):
                self._call(filesystem, "rmdir", path)

    def _require_bucket(self, filesystem: Any, path: str) -> None:
        """Raise `FileNotFoundError` if the bucket is missing, so that it is not taken for empty."""
        self._call(filesystem, "info", path.partition("/")[0])

    def _upload_options(self, filesystem: Any, path: str) -> tuple[bool, dict[str, Any]]:
        """Tell whether an upload appears only once it is complete, and give its arguments."""
        return filesystem.async_impl, {}

    def _delete(self, filesystem: Any, path: str) -> None:
        self._call(filesystem, "rm_file", path)  # `rm` would take `e[1].ckpt` for a glob pattern.

    def _move(self, filesystem: Any, old: str, new: str) -> None:
        if filesystem.async_impl and hasattr(filesystem, "_mv_file"):
            self._call(filesystem, "mv_file", old, new)
        elif not filesystem.async_impl and _has_own(filesystem, "mv"):  # It has a real rename.
            self._call(filesystem, "mv", old, new)
        else:  # The inherited `mv` also copies and removes, but it expands glob patterns.
            self._call(filesystem, "cp_file", old, new)
            self._delete(filesystem, old)

    def _call(self, filesystem: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        with translating_errors(self, OSError):
            return _request(self._watchdog(filesystem), filesystem, method, *args, **kwargs)

    def _run(self, filesystem: Any, request: Callable[[], Awaitable[Any]]) -> Any:
        with translating_errors(self, OSError):
            return self._watchdog(filesystem).run(request)

    def _watchdog(self, filesystem: Any) -> stalls.Watchdog:
        async def probe() -> None:
            filesystem.invalidate_cache()
            await filesystem._info(filesystem._strip_protocol(self.address.rpartition("::")[2]))

        return stalls.Watchdog(getattr(filesystem, "loop", None), stalls.STALL_SECONDS, probe)

    def _list(self, subfolder: str = "") -> dict[str, Any] | None:
        """Return fsspec's description of each entry, or None if there is no such folder."""
        filesystem, path = self._backend()
        path = f"{path.rstrip('/')}/{subfolder}" if subfolder else path
        with translating_errors(self, OSError):
            filesystem.invalidate_cache(path)  # A cached listing hides other writers' files.
        try:
            listed = self._call(filesystem, "ls", path, detail=True)
        except FileNotFoundError:
            return None
        by_path = {info["name"].rstrip("/"): info for info in listed}
        return {each.rpartition("/")[2]: info for each, info in by_path.items() if each != path}

    def _resolve(self) -> tuple[Any, str]:
        """Return the file system to read from, and the path inside it."""
        # Don't keep the instance: it breaks after `fork`, and fsspec caches one per process.
        with translating_errors(self, OSError):
            filesystem, path = fsspec.core.url_to_fs(self.address, **self.options)
        # Skip a cache with no folder of its own. It belongs to one thread, so it would go stale
        # when another thread saves.
        while (
            isinstance(filesystem, CachingFileSystem)
            and filesystem.storage_options.get("cache_storage", "TMP") == "TMP"
        ):
            filesystem = filesystem.fs
        return filesystem, path

    def _backend(self) -> tuple[Any, str]:
        """Return the file system to write to. It skips caches, as they commit partial files."""
        filesystem, path = self._resolve()
        while isinstance(filesystem, CachingFileSystem):
            filesystem = filesystem.fs
        return filesystem, path

    def _upload(self, size: int, produce: Produce, progress: Progress) -> None:
        """Upload from a temporary file. `open(path, "wb")` would commit a part after an error."""
        filesystem, path = self._backend()
        if isinstance(filesystem, LocalFileSystem):
            LocalStore(path).put(size, produce, progress)
            return
        with tempfile.TemporaryDirectory(prefix="ckptio-") as folder:
            spool = os.path.join(folder, "upload")
            with open(spool, "wb") as file:
                produce(functools.partial(write_pieces, file))
            self._put_whole(filesystem, spool, path, progress)

    def _put_whole(self, filesystem: Any, spool: str, path: str, progress: Progress) -> None:
        is_atomic, options = self._upload_options(filesystem, path)

        def upload(target: str) -> None:
            watchdog = self._watchdog(filesystem)
            callback = _ProgressCallback(progress, watchdog)
            with translating_errors(self, OSError):
                _request(
                    watchdog, filesystem, "put_file", spool, target, callback=callback, **options
                )

        if is_atomic:
            upload(path)
            return
        folder = path.rpartition("/")[0]
        temporary = f"{folder}/.ckptio-{os.urandom(8).hex()}.tmp"
        try:
            if folder and not filesystem.async_impl:
                self._call(filesystem, "makedirs", folder, exist_ok=True)
            upload(temporary)
            self._move(filesystem, temporary, path)
        except StalledError:
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                self._delete(filesystem, temporary)
            raise

    def _drop_cached_copy(self) -> None:
        filesystem, path = self._resolve()
        # adlfs would keep the listings of the folders above.
        for each in itertools.accumulate(path.split("/"), "{}/{}".format):
            filesystem.invalidate_cache(each or path)
        if isinstance(filesystem, CachingFileSystem):
            filesystem.pop_from_cache(path)
            # simplecache keeps no metadata, so that call does not remove its copy.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(filesystem.storage[-1], filesystem.hash_name(path)))

    def _version(self, filesystem: Any, path: str) -> Stat | None:
        if isinstance(filesystem, CachingFileSystem):
            return None  # The user asked for the cached copy, even if it is outdated.
        info = self._info(filesystem, path)
        return None if info.get("size") is None else _described(info)

    def _info(self, filesystem: Any, path: str) -> Any:
        info = self._fresh_info(filesystem, path)
        if info["type"] == "directory":
            raise IsADirectoryError(f"{self} is a folder; name a checkpoint file inside it.")
        return info

    def _fresh_info(self, filesystem: Any, path: str) -> Any:
        with translating_errors(self, OSError):
            filesystem.invalidate_cache(path)
            filesystem.invalidate_cache(path.rpartition("/")[0])
        return self._call(filesystem, "info", path)

    @contextlib.contextmanager
    def _open_ranges(self, filesystem: Any, path: str, size: int | None) -> Iterator[Source]:
        if size is None:
            with translating_errors(self, OSError):
                file = filesystem.open(path, "rb")
            with file:
                yield FileSource(file, str(self))
            return
        with self._ranges(filesystem, path, size) as source:
            yield source

    def _ranges(
        self, filesystem: Any, path: str, size: int
    ) -> contextlib.AbstractContextManager[Source]:
        async def fetch_async(start: int, end: int) -> Any:
            request = functools.partial(filesystem._cat_file, path, start=start, end=end)
            with translating_errors(self):
                return await self._watchdog(filesystem).watch(request)

        if filesystem.async_impl:
            return ranged.on_loop(str(self), size, fetch_async, filesystem.loop)
        lock = threading.Lock()  # The reader may take a request too, and two at once are not safe.

        def fetch(start: int, end: int) -> Any:
            with lock, translating_errors(self):
                if _has_own(filesystem, "cat_file"):
                    return filesystem.cat_file(path, start=start, end=end)
                return _read_exactly(filesystem, path, start, end)

        return ranged.on_a_thread(str(self), size, fetch)


def _described(info: dict[str, Any]) -> Stat:
    when = next(filter(None, map(info.get, _TIME_FIELDS)), None)
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    # Azure quotes an ETag in some replies.
    version = " ".join(str(info.get(name)).strip('"') for name in _VERSION_FIELDS)
    modified = when if isinstance(when, int | float) else None
    return Stat(info.get("size") or 0, modified, f"{version} {when}")


def _request(
    watchdog: stalls.Watchdog, filesystem: Any, method: str, *args: Any, **kwargs: Any
) -> Any:
    """Call a method of a file system. Only an asynchronous one can be cancelled when it stalls."""
    if filesystem.async_impl:
        return watchdog.run(lambda: getattr(filesystem, f"_{method}")(*args, **kwargs))
    return getattr(filesystem, method)(*args, **kwargs)


def _has_own(filesystem: Any, method: str) -> bool:
    return getattr(type(filesystem), method, None) is not getattr(fsspec.AbstractFileSystem, method)


def _read_exactly(filesystem: Any, path: str, start: int, end: int) -> Any:
    """Read a range without the read-ahead of fsspec's files, which would be fetched twice."""
    with filesystem.open(path, "rb") as file:
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            file.cache = fsspec.caching.BaseCache(file.blocksize, file._fetch_range, file.size)
        file.seek(start)
        return file.read(end - start)


class _ProgressCallback(fsspec.Callback):  # type: ignore[misc]
    def __init__(self, progress: Progress, watchdog: stalls.Watchdog) -> None:
        super().__init__()
        self._progress = progress
        self._watchdog = watchdog
        self._counted = 0

    def call(self, *args: object, **kwargs: object) -> None:
        count = (self.value or 0) - self._counted
        if count > 0:
            self._watchdog.feed()
            self._progress.advance(count)
            self._counted += count
