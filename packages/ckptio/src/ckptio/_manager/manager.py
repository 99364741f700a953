"""`CheckpointManager`."""

import contextlib
import logging
import traceback
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, SupportsFloat

import torch

from ckptio._base.errors import CorruptCheckpointError, unreadable
from ckptio._base.memory import collector_paused
from ckptio._manager.folder import Folder, StepMetadata, metadata_in, read_metadata
from ckptio._manager.retention import Retention, require_count
from ckptio._manager.signals import StopFlag
from ckptio._manager.writer import StepWriter
from ckptio._storage.locate import locate
from ckptio._storage.store import PathLike
from ckptio._training.distributed_state import DistributedState
from ckptio._training.layout import Layout
from ckptio._training.ranks import Ranks
from ckptio._training.restore.watch import Watch

_logger = logging.getLogger("ckptio")


class CheckpointManager:
    """Saves a training loop's state step by step, and restores the newest whole checkpoint.

    The state maps names to objects with `state_dict` and `load_state_dict` or to tensors, which are
    restored in place, or to plain values, which are written back into the mapping. Tensors inside
    dicts and lists are filled in place too, where they fit.

    Args:
        directory: A folder or an fsspec URL for this run alone. The first save creates it.
        keep_last: How many of the newest steps to keep; None keeps all.
        keep_best: How many of the best steps to keep as well.
        monitor: The metric that ranks the steps.
        mode: Whether the lowest ("min") or the highest ("max") value is best.
        background: Whether `save` returns as soon as the state is copied.
        overlap: Whether `save` returns even sooner, and copies the optimizers' tensors during the
            next forward and backward pass. Nothing but their next step may then change them.
        weights_only: As for `load`. If set, `save` refuses what `restore` would.
        stop_signals: Signals that make `should_stop` true, rather than end the process.
        process_group: The ranks that call `save`, `restore`, `should_stop`, `wait` and `close`
            together. Without it the manager knows nothing of other ranks.
        per_rank: The entries that differ between ranks. An `RNGState` or a `ResumableLoader`
            always counts as one.
        storage_options: Arguments for a URL's fsspec file system.

    Examples:
        state = {"model": model, "optimizer": optimizer, "rng": RNGState()}
        with CheckpointManager("runs/a") as manager:
            done = manager.restore(state) or 0
            for step in range(done + 1, 1001):
                train_one_step()
                manager.save(step, state)
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep_last: int | None = 3,
        keep_best: int = 0,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        background: bool = True,
        overlap: bool = False,
        weights_only: bool = True,
        stop_signals: int | Iterable[int] = (),
        process_group: "torch.distributed.ProcessGroup | None" = None,
        per_rank: Iterable[str] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = Folder(locate(directory, storage_options))
        self._retention = Retention(
            keep_last=keep_last, keep_best=keep_best, monitor=monitor, mode=mode
        )
        self._ranks = Ranks(process_group)
        self._distributed = DistributedState(self._ranks, per_rank, weights_only=weights_only)
        self._background = background
        self._writer = StepWriter(self._ranks, background=background, overlap=overlap)
        self._watch = Watch()
        self._settings = vars(self._retention) | {  # What an unpickled manager is built from.
            "directory": self._folder.store.address,
            "overlap": overlap,
            "weights_only": weights_only,
            "process_group": process_group,
            "per_rank": self._distributed.per_rank,
            "storage_options": storage_options,
        }
        self._known_metrics: dict[int, dict[str, float]] = {}  # Saves rereading the steps.
        self._position: int | None = None  # The step that was last saved or restored.
        self._metrics: dict[str, float] = {}  # The metrics of that step.
        self._folder_is_clear = False  # Whether the folder is known to hold no later step.
        self._closed = False
        self._stop = StopFlag(stop_signals)

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = "_folder", "_retention", "_distributed", "_ranks", "_writer", "_stop", "_watch"
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "_settings" in state else _upgraded(state)
        CheckpointManager.__init__(self, background=state["_background"], **state["_settings"])
        vars(self).update(state)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None:
            self._ranks = Ranks(None)  # Skip collectives: the other ranks may never join them.
        self.close()

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Write `state` as `step`; once that is durable, delete the steps that are not kept.

        Steps must not go down. Saving the latest one again replaces it, and adds to its metrics.
        If an earlier background save has failed, this raises that error after doing its own work.
        """
        if len(set(steps := self._ranks.each(lambda: self._check_step(step)))) > 1:
            raise ValueError(f"The ranks are saving different steps: {steps}.")
        step = int(step)
        metadata = self._ranks.first(lambda: self._metadata_for(step, metrics or {}))
        with collector_paused():
            collected = self._distributed.collect(state)
            self._ranks.first(lambda: self._prepare_folder(step))
            self._position, self._metrics = step, metadata.metrics
            collected.records.update(metadata.as_records())
            target = self._folder.step(step, collected.layout)
            self._writer.write(
                target, collected, state, lambda: self._delete_surplus(step, metadata)
            )
        for problem in self._watch.problems(state, step):
            warnings.warn(problem, stacklevel=2)

    def restore(
        self, state: Mapping[str, Any], step: int | None = None, *, strict: bool = True
    ) -> int | None:
        """Load the newest whole checkpoint, or exactly `step`, into `state`.

        It warns about a damaged step and tries the one before. It raises if all steps are damaged,
        and for any other error, so a run never restarts from scratch unnoticed.

        If an entry does not fit, it raises a `ValueError` and changes nothing. With `strict=False`
        it loads the parts that fit, and warns with those that it has left out.

        Returns:
            The step restored, or None if the folder has none.
        """
        steps = self._ranks.first(lambda: self.steps()[::-1] if step is None else [step])
        first_error = None
        for candidate in steps:
            try:
                self._restore_step(state, candidate, strict=strict)
            except CorruptCheckpointError as error:
                if step is not None:
                    raise
                warnings.warn(f"Skipping step {candidate}: {error}", stacklevel=2)
                traceback.clear_frames(error.__traceback__)  # They hold what was read.
                first_error = first_error or error
            else:
                return self._position
        if first_error is not None:
            problem = f"has steps {steps[::-1]}, and all are damaged. To start afresh, move them."
            raise unreadable(str(self._folder.store), problem) from first_error
        self._watch.begin(state if isinstance(state, Mapping) else {}, 0)
        return None

    def steps(self) -> list[int]:
        """Return the steps in the folder, in order, after pending saves have finished."""
        return list(self._stored())

    def best_step(self) -> int | None:
        """Return the step with the best value of `monitor`, or None if no step has one."""
        if self._retention.monitor is None:
            raise ValueError("best_step needs monitor=, the name of the metric to rank by.")
        self._wait_for_writes()
        return next(iter(self._retention.ranked(self._folder.metrics({}))), None)

    def path(self, step: int) -> str:
        """Return the path or URL of a step that is in the folder, after pending saves."""
        return self._find(step).store.address

    def metrics(self, step: int) -> dict[str, float]:
        """Return the metrics that were saved with `step`."""
        metadata = read_metadata(self._find(step))
        return metadata.metrics if metadata else {}

    def should_stop(self) -> bool:
        """Tell whether one of `stop_signals` has reached any rank. If so, save and exit."""
        return self._ranks.any(self._stop.is_set)

    def wait(self) -> None:
        """Wait for the background saves, and raise if one of them has failed."""
        self._writer.queue.wait()
        self._ranks.each(self._writer.queue.raise_error)

    def close(self) -> None:
        """Wait, free the snapshot's memory, and restore the signals' previous handlers."""
        if self._closed:
            self._writer.queue.wait()  # A signal may have interrupted the first call.
            return
        try:
            self._closed = True
            self.wait()
        finally:
            self._stop.close()
            self._writer.close()

    def _wait_for_writes(self) -> None:
        self._writer.queue.wait()
        self._folder.wait_for_writes()  # Another manager may have been saving here.

    def _stored(self) -> dict[int, Layout]:
        self._wait_for_writes()
        return self._folder.steps()

    def _find(self, step: int) -> Layout:
        if require_count("step", step, least=0) not in (steps := self._stored()):
            where = self._folder.store
            raise FileNotFoundError(f"{where} has no step {step}; it has {list(steps)}.")
        return steps[step]

    def _restore_step(self, state: Mapping[str, Any], step: int, *, strict: bool) -> None:
        found = self._folder.step(step, self._ranks.first(lambda: type(self._find(step))))
        self._writer.release_memory()  # The snapshot is as large as the state.
        metadata: list[StepMetadata | None] = [None]
        restoration = self._distributed.restore(
            found, state, strict=strict, inspect=lambda reader: metadata.append(metadata_in(reader))
        )
        self._position, self._metrics = int(step), metadata[-1].metrics if metadata[-1] else {}
        self._folder_is_clear = False
        self._watch.after_restore(state, restoration, step)
        for message in restoration.warnings:
            warnings.warn(message, stacklevel=3)

    def _check_step(self, step: int) -> int:
        if self._closed:
            raise ValueError("The manager is closed.")
        if require_count("step", step, least=0) < (self._position or 0):
            raise ValueError(
                f"Step {step} is before step {self._position}, where this run is. To go back, "
                "call restore(state, step=...) first."
            )
        return int(step)

    def _metadata_for(self, step: int, metrics: Mapping[str, SupportsFloat]) -> StepMetadata:
        values = dict(self._metrics) if step == self._position else {}
        for name, value in metrics.items():
            values[name] = _as_number(name, value)
        monitor = self._retention.monitor
        if metrics and monitor is not None and monitor not in values:
            message = f"The metrics {list(values)} lack {monitor!r}, so the step is not ranked."
            warnings.warn(message, stacklevel=6)
        return StepMetadata(values)

    def _prepare_folder(self, step: int) -> None:
        """Make sure that the folder holds no later step, which `restore` would prefer."""
        if not self._background:
            self._wait_for_writes()  # A pending job would delete shards that are not committed yet.
        if self._folder_is_clear:
            return
        steps = self._stored()
        if self._position is None and steps and max(steps) >= step:
            raise FileExistsError(
                f"{self._folder.store} already holds step {max(steps)}. Call restore to go on "
                "from it, or give a new run a new folder."
            )
        # Do this before the write, so that a kill can't leave steps of two runs mixed.
        for stale in reversed(steps):
            if self._position is not None and stale > self._position:
                new_name = self._folder.set_aside(steps[stale])
                self._known_metrics.pop(stale, None)
                _logger.warning("Step %d is from an abandoned run; it is now %s.", stale, new_name)
        self._folder.remove([])  # What killed saves have left may be filling the disk.
        self._folder_is_clear = True

    def _delete_surplus(self, new_step: int, metadata: StepMetadata) -> None:
        if self._retention.keep_last is not None:
            known = self._known_metrics | {new_step: metadata.metrics}
            self._known_metrics = self._folder.metrics(known)
        self._folder.remove(self._retention.surplus(self._known_metrics))


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of a manager that 0.1.0 pickled."""
    parts = "_folder", "_retention", "_team", "_ranks", "_stop", "_notes"
    folder, retention, team, *_ = map(state.pop, parts)
    state["_settings"] = vars(retention) | {
        "directory": getattr(folder.location, "text", folder.location),
        "storage_options": getattr(folder.location, "options", None),
        "per_rank": team._per_rank,
        "weights_only": team._weights_only,
    }
    return state


def _as_number(name: object, value: Any) -> float:
    if isinstance(name, str) and not isinstance(value, (str, bytes)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    raise TypeError(f"Metrics map names to single numbers, got {name!r}: {value!r:.60}.")
