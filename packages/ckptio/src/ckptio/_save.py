"""`save` and its drop-in twin `atomic_save`."""

import functools
from collections.abc import Mapping
from typing import IO, Any, cast

from ckptio import _local, _remote, _streams
from ckptio._gc import collector_paused
from ckptio._location import PathLike, Url, is_path, locate
from ckptio._pickling import capture
from ckptio._writer import Archive


def save(
    obj: object,
    path: PathLike | IO[bytes],
    *,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write `obj` so that `path` holds the old checkpoint or the new one, never a part.

    The file is torch's own zip format, written straight from the tensors' memory. No other thread
    may change them until this returns.

    Args:
        obj: Anything that `torch.save` accepts.
        path: A path, whose parents are created, or an fsspec URL. An open binary file also works:
            it is written and flushed, but keeping it whole and syncing it are up to its owner.
        durable: Sync a local file and its folder, so that it also survives a power cut. Without
            it the save is still safe from the death of the process.
        storage_options: Arguments for a URL's fsspec file system.
    """
    with collector_paused():
        archive = Archive(capture(obj))
    if not is_path(path):
        _streams.require_binary(path, "write")
        file = cast(IO[bytes], path)
        archive.write_to(functools.partial(_streams.write_pieces, file))
        file.flush()
    elif isinstance(location := locate(path, storage_options), Url):
        _remote.upload(location, archive.write_to)
    else:
        _local.replace_file(location, archive.size, archive.write_to, durable=durable)


def atomic_save(checkpoint: object, filepath: PathLike | IO[bytes]) -> None:
    """`save`, under the name and arguments that Lightning's `cloud_io` gave it."""
    save(checkpoint, filepath)
