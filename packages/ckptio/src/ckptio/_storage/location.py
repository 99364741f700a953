"""Tell local paths from URLs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import fsspec
import fsspec.asyn

if TYPE_CHECKING:
    from collections.abc import Mapping

PathLike: TypeAlias = str | os.PathLike[str]

# Two letters at least, as `C://data` is a Windows path. `simplecache::s3://...` is a chain.
_URL = re.compile(r"(?:[a-z][\w+.-]+::)*([a-z][\w+.-]+)://", re.IGNORECASE)
_COLLAPSED_URL = re.compile(r"([a-z][\w+.-]+):[/\\]")
_LOCAL_URL = re.compile(r"(?:file|local)://(?:localhost(?=/))?(?:/(?=[a-z]:))?", re.IGNORECASE)
_QUERY = re.compile(r"\?[\w-]+=.*")
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")

if hasattr(os, "register_at_fork") and not hasattr(fsspec.asyn, "reset_after_fork"):
    # Such an fsspec leaves a forked child waiting forever for the parent's event loop.
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


@dataclass(frozen=True, repr=False)
class Url:
    """A file that fsspec reaches. As a string it shows no credentials and no signed query."""

    text: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        shown = _CREDENTIALS.sub("", self.text)
        return shown.partition("?")[0] if self.is_http else _QUERY.sub("", shown)

    @property
    def is_http(self) -> bool:
        return re.search(r"(^|::)https?://", self.text, re.IGNORECASE) is not None

    def resolve(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system and the path inside it."""
        filesystem, path = fsspec.core.url_to_fs(self.text, **self.options)
        return filesystem, path


def is_path(value: object) -> bool:
    """Tell a name from an open file; some of fsspec's files also pose as paths."""
    is_file = hasattr(value, "read") or hasattr(value, "write")
    return isinstance(value, (str, bytes, os.PathLike, Url)) and not is_file


def locate(path: Any, storage_options: Mapping[str, Any] | None = None) -> str | Url:
    """Return `path` as a `Url`, or as a local path with `~` expanded."""
    if isinstance(path, Url):
        return path
    if not is_path(path):
        raise TypeError(f"Expected a path or a URL, got {type(path).__name__}.")
    # Cloud path classes give their URL through str(); their __fspath__ may download the file.
    text = str(path) if _URL.match(str(path)) else os.fsdecode(path)
    if local := _LOCAL_URL.match(text):
        text = text[local.end() :]
    elif _URL.match(text):
        return Url(text, storage_options or {})
    elif (url := _COLLAPSED_URL.match(text)) and url[1] in fsspec.available_protocols():
        raise ValueError(
            f"The path starts with '{url[0]}', which is what pathlib makes of '{url[1]}://'. "
            f"Pass a URL as a string, or put './' before a folder that is really called so."
        )
    if not text:
        raise ValueError("The path is empty.")
    return os.path.expanduser(text)


def anchored(location: str | Url) -> str | Url:
    """Make a local path absolute, so that a later `chdir` can't move it."""
    if isinstance(location, Url) or os.path.isabs(location):
        return location
    return os.path.join(os.getcwd(), location)  # abspath would misread `link/..`.


def get_filesystem(path: PathLike, **kwargs: Any) -> fsspec.AbstractFileSystem:
    """Return the fsspec file system for a path or URL; `kwargs` go to its constructor."""
    location = locate(path or os.curdir, kwargs)
    if isinstance(location, Url):
        return location.resolve()[0]
    return fsspec.filesystem("file", **kwargs)
