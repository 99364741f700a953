"""Choose the store for what the user passed: a path, a URL or an open file."""

import contextlib
import io
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from ckptio._storage.azure import AzureStore
from ckptio._storage.downloads import HttpStore
from ckptio._storage.gcs import GcsStore
from ckptio._storage.local import LocalStore
from ckptio._storage.remote import FsspecStore
from ckptio._storage.s3 import S3Store
from ckptio._storage.secrets import is_http
from ckptio._storage.store import File, PathLike, Store
from ckptio._storage.streams import Stream

# A scheme has at least two letters, because `C://data` is a Windows path. Schemes can be chained,
# as in `simplecache::s3://`.
_URL = re.compile(r"((?:[a-z][\w+.-]+::)*[a-z][\w+.-]+)://", re.IGNORECASE)
_COLLAPSED_URL = re.compile(r"([a-z][\w+.-]+):[/\\]")
_LOCAL_URL = re.compile(r"(?:file|local)://(?:localhost(?=/))?(?:/(?=[a-z]:))?", re.IGNORECASE)
_STORES = {"S3FileSystem": S3Store, "GCSFileSystem": GcsStore, "AzureBlobFileSystem": AzureStore}


def locate(
    path: Any, storage_options: Mapping[str, Any] | None = None, *, absolute: bool = True
) -> Store:
    """Return the store for a path or URL. It does no I/O.

    A local path has `~` expanded. If it is made `absolute`, a later `chdir` does not affect it.
    """
    if not _is_path(path):
        raise TypeError(f"Expected a path or a URL, got {type(path).__name__}.")
    # Cloud path classes give their URL through str(); their __fspath__ may download the file.
    text = str(path) if _URL.match(str(path)) else os.fsdecode(path)
    if local := _LOCAL_URL.match(text):
        text = text[local.end() :]
    elif url := _URL.match(text):
        return _store_class(text, url[1].split("::"))(text, storage_options or {})
    elif (url := _COLLAPSED_URL.match(text)) and url[1] in fsspec.available_protocols():
        raise ValueError(
            f"The path starts with '{url[0]}', which is what pathlib makes of '{url[1]}://'. "
            "Pass a URL as a string. If a folder really has that name, put './' before it."
        )
    if not text:
        raise ValueError("The path is empty.")
    text = os.path.expanduser(text)
    if absolute and not os.path.isabs(text):
        text = os.path.join(os.getcwd(), text)  # abspath would misread `link/..`.
    return LocalStore(text)


def locate_file(
    target: Any, storage_options: Mapping[str, Any] | None, method: Literal["read", "write"]
) -> File:
    """As `locate`, but also accept an open binary file that has `method`."""
    if _is_path(target):
        # A read happens at once, so its messages can show the path as the user wrote it.
        return locate(target, storage_options, absolute=method == "write")
    if isinstance(target, io.TextIOBase):
        raise TypeError(f"The file is open in text mode. Open it with '{method[0]}b'.")
    if not hasattr(target, method):
        found = type(target).__name__
        raise TypeError(f"Expected a path, a URL or an open binary file, got {found}.")
    return Stream(target)


def get_filesystem(path: PathLike, **kwargs: Any) -> fsspec.AbstractFileSystem:
    """Return the fsspec file system for a path or URL; `kwargs` go to its constructor."""
    store = locate(path or os.curdir, absolute=False)
    if isinstance(store, LocalStore):
        return fsspec.filesystem("file", **kwargs)
    return fsspec.core.url_to_fs(store.address, **kwargs)[0]


def _is_path(value: object) -> bool:
    """Tell a name from an open file. Some of fsspec's file objects are also path-like."""
    is_file = hasattr(value, "read") or hasattr(value, "write")
    return isinstance(value, (str, bytes, os.PathLike)) and not is_file


def _store_class(url: str, protocols: list[str]) -> type[FsspecStore]:
    if is_http(url):
        return HttpStore
    # FsspecStore reports an unknown protocol or a missing package when it is first used.
    with contextlib.suppress(ValueError, ImportError):
        *wrappers, backend = map(fsspec.get_filesystem_class, protocols)
        names = [base.__name__ for base in backend.__mro__ if base.__name__ in _STORES]
        if names and all(issubclass(each, CachingFileSystem) for each in wrappers):
            return _STORES[names[0]]
    return FsspecStore
