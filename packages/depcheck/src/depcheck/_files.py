"""Read below an entry of `sys.path`, which is a folder or lies in a zip file."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import zipfile


def list_names(folder: str) -> list[str]:
    """Return the names in a folder, or none if it can't be read."""
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        inside = _in_archive(folder)
        if inside is None:
            return []
        with inside.root:
            return [each.name for each in inside.iterdir()] if inside.is_dir() else []


def read_bytes(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError):
        inside = _in_archive(path)
        if inside is None:
            return None
        with inside.root:
            return inside.read_bytes() if inside.is_file() else None


def read_text(path: str) -> str:
    """Return a file's text, whatever its byte order mark and line ends; "" if there is none."""
    data = read_bytes(path) or b""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    text = text.removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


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


def _in_archive(path: str) -> zipfile.Path | None:
    archive = path
    while not os.path.exists(archive) and archive != os.path.dirname(archive):
        archive = os.path.dirname(archive)
    if not os.path.isfile(archive):
        return None
    import zipfile

    try:
        return zipfile.Path(archive).joinpath(*filter(None, path[len(archive) :].split(os.sep)))
    except (OSError, zipfile.BadZipFile):
        return None
