"""Save a checkpoint to a temp folder, report it once it is complete, and remove the folder."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tunecb._lightning_compat import ASYNC_PLUGINS, DEFAULT_PLUGINS
from tunecb._ray import Run


def save_and_report(run: Run, trainer: Any, filename: str, metrics: Mapping[str, float]) -> None:
    """Save the Trainer as `filename` in a new folder, and report that. Every rank must call it."""
    run.wait_for_uploads()
    with _shared_folder(trainer) as (folder, keep):
        path = folder / filename
        _save(trainer, path)
        if trainer.strategy.broadcast(path.is_dir()):
            # The checkpoint is sharded, and each node holds a part of it.
            trainer.strategy.barrier()
            run.report(metrics, folder if trainer.local_rank == 0 and path.exists() else None)
            trainer.strategy.barrier()
        elif run.rank > 0:
            if not trainer.is_global_zero:
                keep()  # The folder is rank 0's, which may still be uploading it.
            run.report(metrics)
        else:
            run.report_and_delete(metrics, folder)
            keep()


@contextlib.contextmanager
def _shared_folder(trainer: Any) -> Iterator[tuple[Path, Callable[[], object]]]:
    """Yield a temp folder, and a function that cancels the folder's removal.

    All ranks use the same path, because the sharded strategies write to rank 0's path.
    """
    name = tempfile.mkdtemp(prefix="tunecb-") if trainer.is_global_zero else None
    folder = Path(trainer.strategy.broadcast(name))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder, cleanup.pop_all


def _save(trainer: Any, path: Path) -> None:
    strategy = trainer.strategy
    plugin = trainer.strategy.checkpoint_io
    with contextlib.ExitStack() as undo:
        if type(plugin) in DEFAULT_PLUGINS:
            undo.callback(setattr, strategy, "checkpoint_io", plugin)
            strategy.checkpoint_io = _DirectWriter()
        trainer.save_checkpoint(path, weights_only=False)
    _wait_for_writes(plugin)
    if trainer.is_global_zero and not path.exists():
        raise FileNotFoundError(
            f"The Trainer's checkpoint plugin did not write {path}. If it writes in the "
            "background, give it a `wait()` method."
        )


class _DirectWriter:
    """Replaces Lightning's default plugin, which first builds the whole file in memory.

    Lightning does that so that no reader sees a partial file. It is not needed here, because
    nothing reads the temp folder before it is reported.
    """

    def save_checkpoint(self, checkpoint: Any, path: Path, storage_options: None = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            torch.save(checkpoint, file)


def _wait_for_writes(plugin: Any) -> None:
    """Wait for a checkpoint plugin and the plugins that it wraps. Raise if a write has failed."""
    while plugin is not None:
        if callable(getattr(plugin, "wait", None)):
            plugin.wait()
        elif isinstance(plugin, ASYNC_PLUGINS):
            plugin.teardown()  # It has no other way to wait. The next save starts a new thread.
        plugin = getattr(plugin, "checkpoint_io", None)
