"""Lightning's `CheckpointIO`, on ckptio."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from ckptio._base.memory import Capture
from ckptio._integrations import lightning_compat
from ckptio._io import jobs, snapshot
from ckptio._io.load import load
from ckptio._io.save import ArchiveWriter, write_later, write_now
from ckptio._storage.locate import locate, locate_file
from ckptio._storage.store import PathLike


class CheckpointIO(lightning_compat.CheckpointIOBase):
    """Makes a Trainer's checkpoints whole, checked and fast: `Trainer(plugins=[CheckpointIO()])`.

    Args:
        background: Write while training goes on. Deletions wait for the writes before them, and
            `fit` returns once all are done. It holds up to two copies of the state, so that the
            second save of `save_last=True` need not wait for the first.
        durable: As for `ckptio.save`.
        storage_options: Arguments for a URL's fsspec file system.
    """

    _last_write_failed = False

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
        self._queue = jobs.JobQueue()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_queue"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _queue=jobs.JobQueue())

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        options = {**self._storage_options, **(storage_options or {})}
        file = locate_file(path, options, "write")

        def write(captured: Capture) -> None:
            self._last_write_failed = True  # Until it returns.
            ArchiveWriter(file, durable=self._durable)(captured)
            self._last_write_failed = False

        if self._background and _prepare_caller():
            write_later(checkpoint, write, file, self._queue, max_snapshots=2)
        else:
            self._queue.wait()
            write_now(checkpoint, write, file, self._queue)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        options = self._storage_options
        return load(path, map_location, weights_only=weights_only, storage_options=options)

    def remove_checkpoint(self, path: PathLike) -> None:
        store = locate(path, self._storage_options)

        def remove() -> None:
            if not self._last_write_failed:  # If it did, this may be the only good checkpoint.
                store.remove()

        if self._background:
            self._queue.submit(remove, store)
        else:
            remove()

    def wait(self) -> None:
        """Wait for the background work, and raise if any of it has failed."""
        self._queue.wait()
        self._queue.raise_error()

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            snapshot.pools.pop(self._queue, None)


def _prepare_caller() -> bool:
    """Make any calling ModelCheckpoint aware of pending writes. Tell whether it allows them."""
    caller, callbacks = lightning_compat.calling_model_checkpoint()
    for callback in callbacks:
        callback.file_exists = functools.partial(exists_once_written, callback)
    if caller is not None and caller.save_last == "link":
        warnings.warn(
            "ModelCheckpoint(save_last='link') moves its link before a background write has "
            "finished, so its checkpoints are written in the foreground. Use save_last=True.",
            stacklevel=3,
        )
        return False
    return True


def exists_once_written(callback: Any, filepath: str, trainer: Any) -> Any:
    """Replace `ModelCheckpoint.file_exists`, so that it won't reuse a pending file's name."""
    if filepath != callback.last_model_path:  # It overwrites that file in any case.
        jobs.wait_for(locate(filepath))
    return type(callback).file_exists(callback, filepath, trainer)
