"""Lightning's `CheckpointIO`, on ckptio."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from ckptio._format.pickles.pickling import Capture
from ckptio._integrations import lightning_compat
from ckptio._io import jobs
from ckptio._io.background import write_later
from ckptio._io.load import load
from ckptio._io.save import Destination, write_now
from ckptio._io.snapshot import pool
from ckptio._storage import files
from ckptio._storage.location import PathLike, anchored, locate


class CheckpointIO(lightning_compat.CheckpointIOBase):
    """Makes a Trainer's checkpoints whole, checked and fast: `Trainer(plugins=[CheckpointIO()])`.

    Args:
        background: Write while training goes on. Deletions keep their place behind the writes, and
            `fit` returns once all have landed. It holds up to two copies of the state, so that the
            second save of `save_last=True` need not wait for the first.
        durable: As for `ckptio.save`.
        storage_options: Arguments for a URL's fsspec file system.
    """

    def __init__(
        self,
        *,
        background: bool = False,
        durable: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._background = background
        self._durable = durable
        self._storage_options = dict(storage_options or {})
        self._last_write_landed = True

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        options = {**self._storage_options, **(storage_options or {})}
        destination = Destination(path, durable=self._durable, storage_options=options)

        def write(captured: Capture) -> None:
            self._last_write_landed = False
            destination.write(captured)
            self._last_write_landed = True

        if self._background and _prepare_caller():
            write_later(checkpoint, write, destination.location, owner=self, snapshots=2)
        else:
            jobs.wait_for_all()
            write_now(checkpoint, write, destination.location, owner=self)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        options = self._storage_options
        return load(path, map_location, weights_only=weights_only, storage_options=options)

    def remove_checkpoint(self, path: PathLike) -> None:
        location = anchored(locate(path, self._storage_options))

        def remove() -> None:
            if self._last_write_landed:  # Or this may be the only good checkpoint.
                files.remove(location)

        if self._background:
            jobs.start(remove, location, self)
        else:
            remove()

    def wait(self) -> None:
        """Wait for the background work, and raise if any of it has failed."""
        jobs.wait_for_all()
        jobs.raise_failure(self)

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            pool.clear()


def _prepare_caller() -> bool:
    """Ready the ModelCheckpoint that is saving, if any; tell whether the write may be put off."""
    caller, callbacks = lightning_compat.calling_model_checkpoint()
    for callback in callbacks:
        callback.file_exists = functools.partial(_exists_once_written, callback)
    if caller is not None and caller.save_last == "link":
        warnings.warn(
            "ModelCheckpoint(save_last='link') moves its link before a background write has "
            "landed, so its checkpoints are written in the foreground. Use save_last=True.",
            stacklevel=3,
        )
        return False
    return True


def _exists_once_written(callback: Any, filepath: str, trainer: Any) -> Any:
    """ModelCheckpoint looks for a free name; it must not take that of a file still in flight."""
    if filepath != callback.last_model_path:  # That one it takes in any case.
        jobs.wait_for(locate(filepath))
    return type(callback).file_exists(callback, filepath, trainer)
