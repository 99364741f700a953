"""List, rename and remove files, alike on a disk and behind a URL."""

import contextlib
import os
import shutil

from ckptio import _local
from ckptio._location import Url


def child(folder: str | Url, name: str) -> str | Url:
    if isinstance(folder, Url):
        return Url(f"{folder.text.rstrip('/')}/{name}", folder.options)
    return os.path.join(folder, name)


def list_names(folder: str | Url) -> list[str]:
    """Return the names in a folder; one that does not exist yet has none."""
    try:
        if not isinstance(folder, Url):
            return os.listdir(folder)
        filesystem, path = folder.resolve()
        filesystem.invalidate_cache(path)  # A cached listing hides other writers' files.
        return [name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return []


def rename(folder: str | Url, old: str, new: str) -> None:
    if isinstance(folder, Url):
        filesystem, path = folder.resolve()
        filesystem.cp_file(f"{path}/{old}", f"{path}/{new}")  # `mv` would glob the names.
        filesystem.rm_file(f"{path}/{old}")
    else:
        os.rename(os.path.join(folder, old), os.path.join(folder, new))
        _local.sync_folder(folder)


def remove(location: str | Url) -> None:
    """Remove a file, a link or a local folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if isinstance(location, Url):
            filesystem, path = location.resolve()
            filesystem.rm_file(path)
        elif os.path.isdir(location) and not os.path.islink(location):
            shutil.rmtree(location)
        else:
            os.unlink(location)
