"""`CheckpointManager`."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, SupportsFloat

from ckptio import _pending, _state
from ckptio._background import write_later
from ckptio._errors import CorruptCheckpointError, unreadable
from ckptio._folder import Folder, Note
from ckptio._load import is_restricted, load
from ckptio._location import PathLike, Url, anchored, locate
from ckptio._pickling import Capture
from ckptio._retention import Retention, require_count
from ckptio._save import Destination, write_now
from ckptio._signals import StopFlag
from ckptio._snapshot import pool
from ckptio._trial import require_loadable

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
        storage_options: Arguments for a URL's fsspec file system.

    Example:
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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = Folder(anchored(locate(directory, storage_options)))
        self._retention = Retention(
            keep_last=keep_last, keep_best=keep_best, monitor=monitor, mode=mode
        )
        self._background = background
        self._weights_only = weights_only
        self._notes: dict[int, Note] = {}  # Spares reading each file again after every save.
        self._position: int | None = None  # The step that was last saved or restored.
        self._metrics: dict[str, float] = {}  # Those of that step.
        self._folder_is_clear = False  # Whether it is known to hold nothing past that step.
        self._closed = False
        self._stop = StopFlag(stop_signals)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *exc_info: object) -> None:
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
        if self._closed:
            raise ValueError("The manager is closed.")
        step = require_count("step", step, least=0)
        note = self._note_for(step, metrics or {})
        contents = _state.collect(state)
        if is_restricted(self._weights_only):
            require_loadable(contents)
        self._clear_the_way(step)
        destination = Destination(self._folder.file(step), durable=True)

        def write(captured: Capture) -> None:
            destination.write(captured, note.as_records())
            self._notes[step] = note
            self._delete_surplus()

        self._position, self._metrics = step, note.metrics
        run = write_later if self._background else write_now
        run(contents, write, destination.location, owner=self)

    def restore(self, state: Mapping[str, Any], step: int | None = None) -> int | None:
        """Load the newest whole checkpoint, or exactly `step`, into `state`.

        It warns and falls back past a damaged file. Any other error is raised, and so is damage to
        every file: a run never starts again from scratch unnoticed.

        Returns:
            The step restored, or None if the folder has none.
        """
        steps = self.steps()[::-1] if step is None else [self._require_step(step)]
        first_damage = None
        for candidate in steps:
            file, placement = self._folder.file(candidate), _state.Placement()
            try:
                note = self._folder.note(candidate)
                saved = load(_as_argument(file), placement, **self._load_options())
            except CorruptCheckpointError as error:
                if step is not None:
                    raise
                warnings.warn(f"Skipping step {candidate}: {error}", stacklevel=2)
                first_damage = first_damage or error
                continue
            _state.check_fit(state, saved, file)
            _state.restore(state, saved, placement)
            self._position, self._metrics = candidate, note.metrics if note else {}
            self._folder_is_clear = False
            return candidate
        if first_damage is not None:
            problem = f"has steps {steps[::-1]}, and all are damaged. To start afresh, move them."
            raise unreadable(str(self._folder.location), problem) from first_damage
        return None

    def steps(self) -> list[int]:
        """Return the steps in the folder, in order, once those in flight have landed."""
        _pending.wait_for_all()
        return self._folder.steps()

    def best_step(self) -> int | None:
        """Return the step with the best value of `monitor`, or None if no step has one."""
        if self._retention.monitor is None:
            raise ValueError("best_step needs monitor=, the name of the metric to rank by.")
        _pending.wait_for_all()
        return next(iter(self._retention.ranked(self._folder.notes({}))), None)

    def path(self, step: int) -> str:
        """Return the path or URL of a step's file, once any write to it has landed."""
        file = self._folder.file(require_count("step", step, least=0))
        _pending.wait_for(file)
        return _as_argument(file)

    def metrics(self, step: int) -> dict[str, float]:
        """Return the metrics that were saved with `step`."""
        note = self._folder.note(self._require_step(step))
        return note.metrics if note else {}

    def should_stop(self) -> bool:
        """Tell whether one of `stop_signals` has come, so that the loop should save and leave."""
        return self._stop.is_set

    def wait(self) -> None:
        """Wait for the background saves, and raise if one of them has failed."""
        _pending.wait_for_all()
        _pending.raise_failure(self)

    def close(self) -> None:
        """Wait, free the snapshot's memory, and give the signals their old handlers back."""
        self._closed = True
        try:
            self.wait()
        finally:
            pool.clear()
            self._stop.close()

    def _load_options(self) -> dict[str, Any]:
        location = self._folder.location
        options = location.options if isinstance(location, Url) else None
        return {"weights_only": self._weights_only, "storage_options": options}

    def _require_step(self, step: int) -> int:
        if require_count("step", step, least=0) not in (steps := self.steps()):
            raise FileNotFoundError(f"{self._folder.location} has no step {step}; it has {steps}.")
        return int(step)

    def _note_for(self, step: int, metrics: Mapping[str, SupportsFloat]) -> Note:
        values = dict(self._metrics) if step == self._position else {}
        for name, value in metrics.items():
            values[name] = _as_number(name, value)
        monitor = self._retention.monitor
        if metrics and monitor is not None and monitor not in values:
            message = f"The metrics {list(values)} lack {monitor!r}, so the step is not ranked."
            warnings.warn(message, stacklevel=3)
        return Note(values)

    def _clear_the_way(self, step: int) -> None:
        """Make sure that no later step is in the folder, where it would shadow this one."""
        if self._position is not None and step < self._position:
            raise ValueError(
                f"Step {step} is before step {self._position}, where this run is. To go back, "
                "call restore(state, step=...) first."
            )
        if self._folder_is_clear:
            return
        steps = self.steps()
        if self._position is None and steps and steps[-1] >= step:
            raise FileExistsError(
                f"{self._folder.location} already holds step {steps[-1]}. Call restore to go on "
                "from it, or give a new run a new folder."
            )
        # Before the write, so that a kill can't leave the two histories mixed.
        for stale in reversed(steps):
            if self._position is not None and stale > self._position:
                new_name = self._folder.set_aside(stale)
                self._notes.pop(stale, None)
                _logger.warning("Step %d is from an abandoned run; it is now %s.", stale, new_name)
        self._folder_is_clear = True

    def _delete_surplus(self) -> None:
        if self._retention.keep_last is None:
            self._notes.clear()
            return
        self._notes = self._folder.notes(self._notes)
        for step in self._retention.surplus(self._notes):
            self._folder.remove(step)


def _as_argument(file: str | Url) -> str:
    return file.text if isinstance(file, Url) else file


def _as_number(name: object, value: Any) -> float:
    problem = f"Metrics map names to single numbers, got {name!r}: {value!r:.60}."
    if not isinstance(name, str) or isinstance(value, (str, bytes)):
        raise TypeError(problem)
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(problem) from error
