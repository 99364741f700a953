"""`save` and its drop-in twin `atomic_save`."""

import functools
from collections.abc import Callable, Mapping
from typing import IO, Any, cast

from ckptio._base.gc import collector_paused
from ckptio._format.pickles.pickling import Capture, capture
from ckptio._format.zip.writer import Archive
from ckptio._io import jobs
from ckptio._storage import files, streams
from ckptio._storage.location import PathLike, Url, anchored, is_path, locate
from ckptio._storage.progress import Progress, ProgressOption


class Destination:
    """Where and how a checkpoint is to be written; the arguments are checked at once.

    Attributes:
        location: The absolute path or the URL, or None for an open file.
    """

    def __init__(
        self,
        path: PathLike | IO[bytes] | Url,
        *,
        durable: bool,
        storage_options: Mapping[str, Any] | None = None,
        progress: ProgressOption = False,
    ) -> None:
        self._file = cast(IO[bytes], path)
        self._durable = durable
        self.location: str | Url | None = None
        if is_path(path):
            self.location = anchored(locate(path, storage_options))
        else:
            streams.require_binary(path, "write")
        self._progress = Progress(progress, self.location or "checkpoint")

    def write(self, captured: Capture, extras: Mapping[str, bytes] | None = None) -> None:
        archive = Archive(captured, extras or {})
        with self._progress as progress:
            if self.location is not None:
                files.put(
                    self.location,
                    archive.size,
                    archive.write_to,
                    durable=self._durable,
                    progress=progress,
                )
                return
            progress.begin(archive.size)
            progress.counting(archive.write_to)(functools.partial(streams.write_pieces, self._file))
            self._file.flush()


def save(
    obj: object,
    path: PathLike | IO[bytes],
    *,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressOption = None,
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
        progress: None shows a bar for long work on a terminal, True always and False never. A
            function is called with the bytes done and their total.
    """
    destination = Destination(
        path, durable=durable, storage_options=storage_options, progress=progress
    )
    write_now(obj, destination.write, destination.location)


def atomic_save(checkpoint: object, filepath: PathLike | IO[bytes]) -> None:
    """`save`, under the name and arguments that Lightning's `cloud_io` gave it."""
    save(checkpoint, filepath)


def write_now(
    obj: object,
    write: Callable[[Capture], None],
    location: str | Url | None,
    *,
    owner: object = None,
) -> None:
    """Call `write` with `obj` as it is, after any background work on the same file."""
    if location is not None:
        jobs.wait_for(location)
    with collector_paused():
        write(capture(obj))
    jobs.raise_failure(owner)  # Last, so that an old failure doesn't cost this checkpoint too.
