"""Read below an entry of `sys.path`, which is a folder or lies in a zip file."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def traversable(path: str) -> Any:
    """Return a `pathlib.Path`, or a `zipfile.Path` if the path leads into a zip file."""
    import pathlib
    import zipfile
    import zipimport

    if os.path.exists(path):
        return pathlib.Path(path)
    try:
        inside = zipimport.zipimporter(path)
    except (ImportError, ValueError):
        return pathlib.Path(path)
    return zipfile.Path(inside.archive).joinpath(*pathlib.Path(inside.prefix).parts)


def list_names(folder: str) -> list[str]:
    """Return the names in a folder, or none if it can't be read."""
    try:
        return [each.name for each in traversable(folder).iterdir()]
    except (OSError, ValueError):
        return []


def read_bytes(path: str) -> bytes:
    """Return a file's bytes, or none if it can't be read."""
    try:
        return bytes(traversable(path).read_bytes())
    except (OSError, KeyError, ValueError):
        return b""


def decode(data: bytes) -> str:
    """Return UTF-8, or UTF-16 with a BOM, as text. A stray byte becomes U+FFFD."""
    import webencodings  # type: ignore[import-untyped]

    text: str = webencodings.decode(data, "utf-8")[0]
    return text


def read_text(path: str) -> str:
    return decode(read_bytes(path)).replace("\r\n", "\n").replace("\r", "\n").lstrip()


def read_lines(path: str) -> list[str]:
    """Return the stripped lines that are neither empty nor comments."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def is_within(path: str, folder: str) -> bool:
    return real(path).startswith(os.path.join(real(folder), "")) or real(path) == real(folder)


def real(path: str) -> str:
    return os.path.normcase(os.path.realpath(absolute(path)))


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:  # The working folder was deleted, so nothing is in it.
        return os.path.join(os.devnull, path)
