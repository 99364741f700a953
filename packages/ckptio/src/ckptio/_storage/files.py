"""Write, list, rename and remove files, alike on a disk and behind a URL."""

import contextlib
import os
import shutil
from collections.abc import Callable

from ckptio._format.zip.batches import Write
from ckptio._storage import local, remote, tempfiles
from ckptio._storage.location import Url
from ckptio._storage.progress import Progress


def child(folder: str | Url, name: str) -> str | Url:
    if isinstance(folder, Url):
        return Url(f"{folder.text.rstrip('/')}/{name}", folder.options)
    return os.path.join(folder, name)


def put(
    location: str | Url,
    size: int,
    produce: Callable[[Write], None],
    *,
    durable: bool = True,
    progress: Progress | None = None,
) -> None:
    """Replace a file, whole or not at all, by the `size` bytes that `produce` writes."""
    progress = progress or Progress(False, location)
    progress.begin(size)
    if isinstance(location, Url):
        remote.upload(location, size, produce, progress)
    else:
        local.replace_file(location, size, progress.counting(produce), durable=durable)


def kind(location: str | Url) -> str | None:
    """Return "file" or "directory", or None if nothing is there."""
    if isinstance(location, Url):
        return remote.kind(location)
    return "directory" if os.path.isdir(location) else "file" if os.path.exists(location) else None


def list_names(folder: str | Url) -> list[str]:
    """Return the names in a folder; one that does not exist yet has none."""
    if isinstance(folder, Url):
        return remote.list_names(folder)
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def rename(old: str | Url, new: str | Url) -> None:
    """Rename a file or a local folder, inside its folder."""
    if isinstance(old, Url) and isinstance(new, Url):
        remote.move(old, new)
    else:
        os.rename(str(old), str(new))
        local.sync_folder(os.path.dirname(str(new)))


def remove(location: str | Url) -> None:
    """Remove a file, a link or a local folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if isinstance(location, Url):
            remote.remove(location)
        elif os.path.isdir(location) and not os.path.islink(location):
            shutil.rmtree(location)
        else:
            os.unlink(location)


def remove_if_empty(folder: str | Url) -> None:
    if not isinstance(folder, Url):  # In an object store, a folder goes with its last file.
        tempfiles.sweep(folder)
        with contextlib.suppress(OSError):
            os.rmdir(folder)
