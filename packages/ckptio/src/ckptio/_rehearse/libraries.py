"""Tell the script's own files from those of the libraries that it uses."""

import contextlib
import functools
import importlib.metadata
import json
import os
import sys
import sysconfig
import urllib.parse
import urllib.request
from pathlib import PurePath

_INSTALLED = {"site-packages", "dist-packages"}  # Of any environment, also of a layer below.


@functools.cache
def is_library(file: str) -> bool:
    is_installed = not _INSTALLED.isdisjoint(PurePath(file).parts)
    return is_installed or os.path.realpath(file).startswith(_folders())


@functools.cache
def _folders() -> tuple[str, ...]:
    """Return the standard library, ckptio, and each editable install that the script is not in."""
    script = os.path.realpath(sys.argv[0])
    own = os.path.dirname(sys.modules["ckptio"].__file__ or "")
    always = map(_as_prefix, [sysconfig.get_path("stdlib"), own])
    return *always, *(each for each in _editable() if not script.startswith(each))


def _editable() -> list[str]:
    folders = []
    for each in importlib.metadata.distributions():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            origin = json.loads(each.read_text("direct_url.json") or "")
            if origin["dir_info"]["editable"]:
                path = urllib.request.url2pathname(urllib.parse.urlsplit(origin["url"]).path)
                folders.append(_as_prefix(path))
    return folders


def _as_prefix(folder: str) -> str:
    return os.path.join(os.path.realpath(folder), "")
