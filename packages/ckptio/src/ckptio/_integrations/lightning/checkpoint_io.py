"""Lightning's `CheckpointIO`, on ckptio."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptio._base.memory import Capture
from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.sharded import ShardedFolders
from ckptio._io import jobs, snapshot
from ckptio._io.load import load
from ckptio._io.save import ArchiveWriter, write_later, write_now
from ckptio._storage.locate import locate, locate_file
from ckptio._storage.secrets import Private
from ckptio._storage.store import PathLike

_NOT_PICKLED = "_queue", "_trainer", "_must_land", "_sharded"

_logger = logging.getLogger("ckptio")


class CheckpointIO(compat.CheckpointIOBase):
    """Makes a Trainer's checkpoints whole, checked and fast: `Trainer(plugins=[CheckpointIO()])`.

    Args:
        background: Write a `ModelCheckpoint`'s files while training goes on, unless a logger
            uploads them. Deletions wait for the writes before them, and `fit` returns on every
            rank once all are done. It holds up to two copies of the state, so that the second save
            of `save_last=True` need not wait for the first.
        durable: As for `ckptio.save`.
        storage_options: Arguments for a URL's fsspec file system.
    """

    _last_write_failed = False
    _must_land = False
    _trainer: "weakref.ref[Any] | None" = None  # The Trainer whose other ranks wait in `teardown`.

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
        self._install()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return state | {"_storage_options": Private(self._storage_options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = dict(state["_storage_options"])
        vars(self).update(state, _storage_options=options, _queue=jobs.JobQueue())
        self._install()

    def _install(self) -> None:
        compat.around_sharded_strategies(_save_sharded, _load_sharded)
        if self._background:
            compat.around_saves(_save)

    @functools.cached_property
    def _sharded(self) -> ShardedFolders:
        return ShardedFolders(self._queue)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._last_write_failed = True  # Until the block has ended.
        yield
        self._last_write_failed = False

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        options = {**self._storage_options, **(storage_options or {})}
        file = locate_file(path, options, "write")

        def write(captured: Capture) -> None:
            with self._writing():
                ArchiveWriter(file, durable=self._durable)(captured)

        if self._background and not self._must_land:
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
        trainer = self._trainer and self._trainer()
        self._trainer = None
        self._queue.wait()
        snapshot.pools.pop(self._queue, None)
        if sharded := vars(self).pop("_sharded", None):
            sharded.close()
        error = self._queue.take_error()
        problem = error and repr(error)
        if trainer and not trainer.interrupted:  # After an error, the ranks may never meet.
            problem = trainer.strategy.broadcast(problem)
        if error or problem:
            raise error or OSError(f"Rank 0 could not write a checkpoint: {problem}")


def _save_sharded(
    stock: Callable[..., None],
    strategy: Any,
    checkpoint: dict[str, Any],
    filepath: PathLike,
    storage_options: Any = None,
) -> None:
    plugin = strategy.checkpoint_io
    if not (isinstance(plugin, CheckpointIO) and compat.saves_shards(strategy)) or storage_options:
        stock(strategy, checkpoint, filepath, storage_options)
        return
    in_background = plugin._background and not plugin._must_land
    path = os.fspath(filepath)
    plugin._sharded.save(strategy, checkpoint, path, plugin._writing, in_background=in_background)


def _load_sharded(
    stock: Callable[..., Any], strategy: Any, checkpoint_path: PathLike, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(strategy.checkpoint_io, CheckpointIO):
        strategy.checkpoint_io._sharded.check(os.fspath(checkpoint_path))
    return stock(strategy, checkpoint_path, *args, **kwargs)


def _save(
    stock: Callable[..., None], trainer: Any, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    """Tell the Trainer's plugin, if it is ours, whether this save may go on in the background."""
    plugin = trainer.strategy.checkpoint_io
    if not (isinstance(plugin, CheckpointIO) and plugin._background):
        stock(trainer, filepath, *args, **kwargs)
        return
    path = str(filepath)
    callbacks = compat.callbacks_of(trainer, "ModelCheckpoint")
    for callback in callbacks:
        callback.file_exists = functools.partial(exists_once_written, callback)
    owners = [
        c for c in callbacks if path in (c.best_model_path, c.last_model_path, *c.best_k_models)
    ]
    if owners:
        plugin._trainer = weakref.ref(trainer)
    if has_link := any(each.save_last == "link" for each in owners):
        _logger.info("%s is written in the foreground, as save_last='link' needs.", path)
    is_read = any(compat.reads_after_saving(each, trainer) for each in owners)
    before = plugin._must_land
    plugin._must_land = has_link or is_read or not owners
    try:
        stock(trainer, filepath, *args, **kwargs)
    finally:
        plugin._must_land = before  # A signal's handler may save in the middle of a save.


def exists_once_written(callback: Any, filepath: str, trainer: Any) -> Any:
    """Replace `ModelCheckpoint.file_exists`, so that it won't reuse a pending file's name."""
    if filepath != callback.last_model_path:  # It overwrites that file in any case.
        jobs.wait_for(locate(filepath))
    return type(callback).file_exists(callback, filepath, trainer)
