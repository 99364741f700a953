"""`CheckpointManager`."""

import contextlib
import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, SupportsFloat

import torch

from ckptio._base.errors import CorruptCheckpointError, unreadable
from ckptio._format.pickles.pickling import Capture
from ckptio._io import jobs
from ckptio._io.background import write_later
from ckptio._io.save import Destination, write_now
from ckptio._io.snapshot import pool
from ckptio._manager.folder import Folder, Note, read_note
from ckptio._manager.retention import Retention, require_count
from ckptio._manager.signals import StopFlag
from ckptio._storage.location import PathLike, Url, anchored, locate
from ckptio._training.distributed_state import Prepared, Stored, Team
from ckptio._training.ranks import Ranks

_logger = logging.getLogger("ckptio")


class CheckpointManager:
    """Saves a training loop's state step by step, and restores the newest whole checkpoint.

    The state maps names to objects with `state_dict` and `load_state_dict` or to tensors, which are
    restored in place, or to plain values, which are written back into the mapping.

    Args:
        directory: A folder or an fsspec URL for this run alone. The first save creates it.
        keep_last: How many of the newest steps to keep; None keeps all.
        keep_best: How many of the best steps to keep as well.
        monitor: The metric that ranks the steps.
        mode: Whether the lowest ("min") or the highest ("max") value is best.
        background: Whether `save` returns as soon as the state is copied.
        weights_only: As for `load`. If set, `save` refuses what `restore` would.
        stop_signals: Signals that make `should_stop` true, rather than end the process.
        process_group: The ranks that call `save`, `restore`, `should_stop`, `wait` and `close`
            together. Without it the manager knows nothing of other ranks.
        per_rank: The entries that differ between ranks. An `RNGState` always counts as one.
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
        weights_only: bool = True,
        stop_signals: int | Iterable[int] = (),
        process_group: "torch.distributed.ProcessGroup | None" = None,
        per_rank: Iterable[str] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = Folder(anchored(locate(directory, storage_options)))
        self._retention = Retention(
            keep_last=keep_last, keep_best=keep_best, monitor=monitor, mode=mode
        )
        self._background = background
        self._team = Team(process_group, per_rank, weights_only=weights_only)
        self._ranks = self._team.ranks
        self._notes: dict[int, Note] = {}  # Spares reading each file again after every save.
        self._position: int | None = None  # The step that was last saved or restored.
        self._metrics: dict[str, float] = {}  # Those of that step.
        self._folder_is_clear = False  # Whether it is known to hold nothing past that step.
        self._closed = False
        self._stop = StopFlag(stop_signals)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None:
            self._ranks = Ranks(None)  # The other ranks may never come to meet this one.
        self.close()

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Write `state` as `step`; once that is durable, delete the steps that are not kept.

        Steps must not go down. Saving the latest one again replaces it, and adds to its metrics.
        If an earlier background save has failed, this raises that after doing its own work.
        """
        if len(set(steps := self._ranks.each(lambda: self._check_step(step)))) > 1:
            raise ValueError(f"The ranks are saving different steps: {steps}.")
        step = int(step)
        note = self._ranks.first(lambda: self._note_for(step, metrics or {}))
        prepared = self._team.prepare(state)
        stored = self._folder.place(step, is_sharded=prepared.shared is not None)
        self._ranks.first(lambda: self._clear_the_way(step))
        self._position, self._metrics = step, note.metrics
        if stored.is_sharded:
            self.wait()
            self._team.write_sharded(stored.location, prepared, note.as_records())
            self._ranks.first(lambda: self._delete_surplus(step, note))
        else:
            self._ranks.first(lambda: self._write_file(step, stored, prepared, note))

    def restore(self, state: Mapping[str, Any], step: int | None = None) -> int | None:
        """Load the newest whole checkpoint, or exactly `step`, into `state`.

        It warns and falls back past a damaged file. Any other error is raised, and so is damage to
        every file: a run never starts again from scratch unnoticed.

        Returns:
            The step restored, or None if the folder has none.
        """
        steps = self._ranks.first(lambda: self.steps()[::-1] if step is None else [step])
        first_damage = None
        for candidate in steps:
            try:
                self._restore_step(state, candidate)
            except CorruptCheckpointError as error:
                if step is not None:
                    raise
                warnings.warn(f"Skipping step {candidate}: {error}", stacklevel=2)
                first_damage = first_damage or error
            else:
                return self._position
        if first_damage is not None:
            problem = f"has steps {steps[::-1]}, and all are damaged. To start afresh, move them."
            raise unreadable(str(self._folder.location), problem) from first_damage
        return None

    def steps(self) -> list[int]:
        """Return the steps in the folder, in order, once those in flight have landed."""
        return list(self._stored())

    def best_step(self) -> int | None:
        """Return the step with the best value of `monitor`, or None if no step has one."""
        if self._retention.monitor is None:
            raise ValueError("best_step needs monitor=, the name of the metric to rank by.")
        jobs.wait_for_all()
        return next(iter(self._retention.ranked(self._folder.notes({}))), None)

    def path(self, step: int) -> str:
        """Return the path or URL of a step that is in the folder, once it has landed."""
        location = self._find(step).location
        return location.text if isinstance(location, Url) else location

    def metrics(self, step: int) -> dict[str, float]:
        """Return the metrics that were saved with `step`."""
        note = read_note(self._find(step))
        return note.metrics if note else {}

    def should_stop(self) -> bool:
        """Tell whether one of `stop_signals` has come to any rank: time to save and leave."""
        return any(self._ranks.each(lambda: self._stop.is_set))

    def wait(self) -> None:
        """Wait for the background saves, and raise if one of them has failed."""
        jobs.wait_for_all()
        self._ranks.each(lambda: jobs.raise_failure(self))

    def close(self) -> None:
        """Wait, free the snapshot's memory, and give the signals their old handlers back."""
        if self._closed:
            return
        self._closed = True
        try:
            self.wait()
        finally:
            pool.clear()
            self._stop.close()

    def _stored(self) -> dict[int, Stored]:
        jobs.wait_for_all()
        return self._folder.steps()

    def _find(self, step: int) -> Stored:
        if require_count("step", step, least=0) not in (steps := self._stored()):
            where = self._folder.location
            raise FileNotFoundError(f"{where} has no step {step}; it has {list(steps)}.")
        return steps[step]

    def _restore_step(self, state: Mapping[str, Any], step: int) -> None:
        def describe() -> tuple[bool, Note | None]:
            stored = self._find(step)
            return stored.is_sharded, read_note(stored)

        is_sharded, note = self._ranks.first(describe)
        self._team.restore(self._folder.place(step, is_sharded=is_sharded), state)
        self._position, self._metrics = int(step), note.metrics if note else {}
        self._folder_is_clear = False

    def _check_step(self, step: int) -> int:
        if self._closed:
            raise ValueError("The manager is closed.")
        if require_count("step", step, least=0) < (self._position or 0):
            raise ValueError(
                f"Step {step} is before step {self._position}, where this run is. To go back, "
                "call restore(state, step=...) first."
            )
        return int(step)

    def _note_for(self, step: int, metrics: Mapping[str, SupportsFloat]) -> Note:
        values = dict(self._metrics) if step == self._position else {}
        for name, value in metrics.items():
            values[name] = _as_number(name, value)
        monitor = self._retention.monitor
        if metrics and monitor is not None and monitor not in values:
            message = f"The metrics {list(values)} lack {monitor!r}, so the step is not ranked."
            warnings.warn(message, stacklevel=6)
        return Note(values)

    def _clear_the_way(self, step: int) -> None:
        """Make sure that no later step is in the folder, where it would shadow this one."""
        if self._folder_is_clear:
            return
        steps = self._stored()
        if self._position is None and steps and max(steps) >= step:
            raise FileExistsError(
                f"{self._folder.location} already holds step {max(steps)}. Call restore to go on "
                "from it, or give a new run a new folder."
            )
        # Before the write, so that a kill can't leave the two histories mixed.
        for stale in reversed(steps):
            if self._position is not None and stale > self._position:
                new_name = self._folder.set_aside(steps[stale])
                self._notes.pop(stale, None)
                _logger.warning("Step %d is from an abandoned run; it is now %s.", stale, new_name)
        self._folder_is_clear = True

    def _write_file(self, step: int, stored: Stored, prepared: Prepared, note: Note) -> None:
        def write(captured: Capture) -> None:
            destination = Destination(stored.location, durable=True)
            destination.write(captured, prepared.records | note.as_records())
            self._delete_surplus(step, note)

        run = write_later if self._background else write_now
        run(prepared.contents, write, stored.location, owner=self)

    def _delete_surplus(self, new_step: int, note: Note) -> None:
        if self._retention.keep_last is not None:
            self._notes = self._folder.notes(self._notes | {new_step: note})
        self._folder.remove(self._retention.surplus(self._notes))


def _as_number(name: object, value: Any) -> float:
    if isinstance(name, str) and not isinstance(value, (str, bytes)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    raise TypeError(f"Metrics map names to single numbers, got {name!r}: {value!r:.60}.")
