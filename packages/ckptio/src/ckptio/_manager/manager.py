"""`CheckpointManager`."""

import contextlib
import dataclasses
import datetime
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, SupportsFloat

import torch

from ckptio._base.memory import collector_paused
from ckptio._format.zip.reader import Reader
from ckptio._manager.cadence import Cadence
from ckptio._manager.folder import Folder, metadata_in
from ckptio._manager.following import Follower
from ckptio._manager.metadata import StepMetadata, as_numbers
from ckptio._manager.pacing import Poll
from ckptio._manager.restoring import restore_newest
from ckptio._manager.retention import Retention, last_good, require_count
from ckptio._manager.run import Copy, Listing, Run
from ckptio._manager.signals import StopFlag
from ckptio._manager.writer import StepWriter
from ckptio._storage.locate import locate
from ckptio._storage.store import PathLike
from ckptio._training import prepared_loader
from ckptio._training.distributed_state import DistributedState
from ckptio._training.frozen_index import FrozenIndex
from ckptio._training.ranks import Ranks
from ckptio._training.restore.watch import Watch

_REBUILT = {  # The attributes that a pickle leaves out.
    "_run",
    "_cadence",
    "_retention",
    "_ranks",
    "_poll",
    "_distributed",
    "_writer",
    "_watch",
    "_stop",
    "_warnings",
    "_is_time",
    "_is_stopping",
}


class CheckpointManager:
    """Saves a training loop's state step by step, and restores the newest whole checkpoint.

    The state maps names to objects with `state_dict` and `load_state_dict` or to tensors, which are
    restored in place, or to plain values, which are written back into the mapping. Tensors inside
    dicts and lists are filled in place too, where they fit.

    Args:
        directory: A folder or an fsspec URL for this run alone. The first save creates it.
        save_every: When `should_save` is true: a number of steps, a `timedelta`, a duration such
            as "10min", or a share of the run's time such as "2%".
        keep_every: A number of steps or a duration. One step in each is kept for good.
        mirror: A second folder or URL. Steps are copied there while training goes on, and
            `restore` takes the newest from either place.
        frozen_once: Whether parameters that need no gradient go into one file that the steps share.
        keep_last: How many of the newest steps to keep; None keeps all.
        keep_best: How many of the best steps to keep as well.
        monitor: The metric that ranks the steps.
        mode: Whether the lowest ("min") or the highest ("max") value is best.
        background: Whether `save` returns as soon as the state is copied.
        overlap: Whether `save` returns even sooner, and copies the optimizers' tensors during the
            next forward and backward pass. Nothing but their next step may then change them.
        weights_only: As for `load`. If set, `save` refuses what `restore` would.
        stop_signals: Signals that make `should_stop` true, rather than end the process.
        process_group: The ranks that call `should_save`, `save`, `restore`, `follow`,
            `should_stop`, `wait` and `close` together. Without it the manager knows of no others.
        per_rank: The entries that differ between ranks. An `RNGState` or a `ResumableLoader`
            always counts as one.
        storage_options: Arguments for the fsspec file system of each URL.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> state = {"model": model, "optimizer": optimizer, "rng": RNGState()}
        >>> with CheckpointManager("runs/a", save_every=10) as manager:
        ...     for step in range((manager.restore(state) or 0) + 1, 51):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(4)).backward()
        ...         optimizer.step()
        ...         if manager.should_save(step):
        ...             manager.save(step, state)
        >>> CheckpointManager("runs/a").steps()
        [30, 40, 50]
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        save_every: int | str | datetime.timedelta | None = None,
        keep_every: int | str | datetime.timedelta | None = None,
        mirror: PathLike | None = None,
        frozen_once: bool = False,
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
        stores = [locate(each, storage_options) for each in (directory, mirror) if each is not None]
        if mirror is not None and len({each.identity().rstrip("/") for each in stores}) == 1:
            raise ValueError(f"The mirror must be another folder than {stores[0]}.")
        self._warnings: list[str] = []  # Any thread adds to it, and the caller's issues them.
        self._run = Run([Folder(each) for each in stores], self._warnings.append)
        self._cadence = Cadence(save_every, keep_every, time.monotonic())
        keeping: dict[str, Any] = {"keep_last": keep_last, "keep_best": keep_best}
        keeping |= {"monitor": monitor, "mode": mode}
        period = self._cadence.milestones.steps or None
        self._retention = Retention(**keeping, milestone_steps=period)
        self._ranks = Ranks(process_group)
        self._poll = Poll(self._ranks)
        self._distributed = DistributedState(self._ranks, per_rank, weights_only=weights_only)
        self._background = background
        self._writer = StepWriter(
            self._run,
            self._retention,
            self._distributed,
            self._warnings.append,
            background=background,
            overlap=overlap,
            frozen_once=frozen_once,
        )
        self._watch = Watch()
        self._settings = keeping | {  # What an unpickled manager is built from.
            "directory": stores[0].address,
            "save_every": save_every,
            "keep_every": keep_every,
            "mirror": None if mirror is None else stores[1].address,
            "frozen_once": frozen_once,
            "overlap": overlap,
            "weights_only": weights_only,
            "process_group": process_group,
            "per_rank": self._distributed.per_rank,
            "storage_options": storage_options,
        }
        self._position: int | None = None  # The step that was last saved or restored.
        self._latest = StepMetadata({})  # The metadata of that step.
        self._closed = self._is_time = self._is_stopping = False
        self._stop = StopFlag(stop_signals)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return state | {"_latest": vars(self._latest)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CheckpointManager.__init__(self, background=state["_background"], **state["_settings"])
        vars(self).update(state, _latest=StepMetadata(**state["_latest"]))
        self._cadence.restart(self._position, time.monotonic())

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None:
            self._ranks = Ranks(None)  # Skip collectives: the other ranks may never join them.
        self.close()

    def should_save(self, step: int) -> bool:
        """Tell whether a save is due, by `save_every` or `keep_every`, or a stop signal has come.

        All ranks get the same answer. Call it once in each step.
        """
        cadence = self._cadence
        if cadence.uses_clock or self._stop.is_listening:
            if flags := self._poll.any(self._read_flags):
                self._is_time, self._is_stopping = flags
        elif not (cadence.saves.steps or cadence.milestones.steps):
            raise ValueError("should_save needs save_every=, keep_every= or stop_signals=.")
        self._warn()
        return cadence.is_due_at(int(step)) or self._is_time or self._is_stopping

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Write `state` as `step`; once that is durable, delete the steps that are not kept.

        Steps must not go down. Saving the latest one again replaces it, and adds to its metrics.
        If an earlier background save has failed, this raises that error after doing its own work.

        Raises:
            FileExistsError: The folder has another live writer, or later steps of another run.
        """
        began = time.monotonic()
        if len(set(steps := self._ranks.each(lambda: self._check_step(step)))) > 1:
            raise ValueError(f"The ranks are saving different steps: {steps}.")
        step = int(step)
        metadata = self._ranks.first(lambda: self._metadata_for(step, metrics or {}))
        with collector_paused():
            division = self._writer.collect(state)
            self._ranks.first(lambda: self._writer.prepare(step, self._position, metadata))
            self._position, self._latest, self._is_time = step, metadata, False
            try:
                self._writer.write(step, metadata, division, state)
            finally:
                self._cadence.restart(step, now := time.monotonic(), cost=now - began)
        self._warnings += self._watch.problems(state, step)
        self._warn()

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
        if step is not None:
            step = require_count("step", step, least=0)
        prepared_loader.record_orders(state.values() if isinstance(state, Mapping) else ())
        self._writer.queue.wait()
        try:
            found = restore_newest(
                self._run,
                self._ranks,
                step,
                lambda copy: self._restore_copy(state, copy, strict=strict),
                self._warnings.append,
            )
            if found is None:
                self._watch.begin(state if isinstance(state, Mapping) else {}, 0)
                return None
            listing, copy = found
            self._go_on_from(copy, listing, was_chosen=step is not None)
            return copy.number
        finally:
            self._warn()

    def follow(self, *, timeout: float | None = None) -> Iterator[int]:
        """Yield the newest step that has not been yielded yet, as another process saves them.

        The step is not deleted until the loop's body ends. The loop ends once no new step has come
        for `timeout` seconds, or one of `stop_signals` has.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, got {timeout!r}.")

        def should_stop() -> bool:
            self._warn()
            return self.should_stop()

        if self._writer.mirror:
            self._writer.mirror.only_read()
        return Follower(self._run, self._ranks, self._warnings.append).steps(timeout, should_stop)

    def add_metrics(self, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record metrics for a step that is already saved. Any process may call it.

        They replace any of the same name, and count for `keep_best` from the writer's next save on.
        """
        self._run.add_metrics(require_count("step", step, least=0), as_numbers(metrics))
        self._warn()

    def steps(self) -> list[int]:
        """Return the steps in the folder or its mirror, in order, after pending saves."""
        listing = self._run.listing()
        self._warn()
        return listing.numbers()

    def best_step(self) -> int | None:
        """Return the step with the best value of `monitor`, or None if no step has one."""
        if self._retention.monitor is None:
            raise ValueError("best_step needs monitor=, the name of the metric to rank by.")
        steps = self._run.describe(self._run.listing())
        self._warn()
        return next(iter(self._retention.ranked(steps)), None)

    def path(self, step: int) -> str:
        """Return the path or URL of a step, after pending saves."""
        return self._run.layout(self._run.find(require_count("step", step, least=0))).store.address

    def metrics(self, step: int) -> dict[str, float]:
        """Return the metrics that were saved with `step`, or added to it."""
        return self._run.metrics(require_count("step", step, least=0))

    def should_stop(self) -> bool:
        """Tell whether one of `stop_signals` has reached any rank. If so, save and exit."""
        self._is_stopping = self._ranks.any(self._stop.is_set)
        return self._is_stopping

    def wait(self) -> None:
        """Wait for the background saves, and raise if one has failed. It skips the mirror."""
        self._writer.queue.wait()
        self._ranks.each(self._writer.queue.raise_error)
        self._warn()

    def close(self) -> None:
        """Wait for the saves and the mirror, and raise if the newest step has not reached both.

        It also frees the folder and the snapshot's memory, and restores the signals' handlers.
        """
        if self._closed:
            self._writer.queue.wait()  # A signal may have interrupted the first call.
            return
        with contextlib.ExitStack() as stack:
            self._closed = True
            stack.callback(self._writer.close)
            stack.callback(self._stop.close)
            self._writer.queue.wait()
            ranks = self._ranks.in_background if self._writer.mirror else self._ranks
            stack.callback(ranks.first, self._writer.finish)  # The copy may take any time.
            self._ranks.each(self._writer.queue.raise_error)
        self._warn()

    def _warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=3)

    def _read_flags(self) -> tuple[bool, bool]:
        """Tell whether a save is due by rank 0's clock, and whether a signal has come."""
        cadence, is_writing = self._cadence, self._writer.queue.is_busy
        is_time = self._ranks.rank == 0 and (
            cadence.is_time_to_save(time.monotonic(), is_writing)
            or cadence.is_time_for_milestone(self._latest, time.time())
        )
        return is_time, self._stop.is_set

    def _restore_copy(self, state: Mapping[str, Any], copy: Copy, *, strict: bool) -> None:
        self._writer.release_memory()  # The snapshot is as large as the state.
        records: list[tuple[StepMetadata | None, FrozenIndex | None]] = [(None, None)]

        def inspect(reader: Reader) -> None:
            records.append((metadata_in(reader), FrozenIndex.read(reader)))

        layout = self._run.layout(copy)
        restoration = self._distributed.restore(layout, state, strict=strict, inspect=inspect)
        metadata, frozen = records[-1]
        self._position, self._latest = copy.number, metadata or StepMetadata({})
        self._writer.restart(None if copy.place else frozen)
        self._watch.after_restore(state, restoration, copy.number)
        self._warnings += restoration.warnings

    def _go_on_from(self, copy: Copy, listing: Listing, *, was_chosen: bool) -> None:
        self._is_time = False
        self._cadence.restart(copy.number, time.monotonic())
        if self._latest.nan_in:
            good = self._ranks.first(lambda: last_good(self._run.describe(listing)))
            way_out = f"The last good step is {good}: call restore(state, step={good})."
            self._warnings.append(
                f"Step {copy.number} has NaN in its {' and '.join(self._latest.nan_in)}. "
                + ("No good step is left." if good is None else way_out)
            )
        if mirror := self._writer.mirror:
            goes_back = copy.number < listing.copies[0].number or bool(
                was_chosen and listing.outage
            )
            history = listing.went_back_to + ((copy.number,) if goes_back else ())
            self._latest = dataclasses.replace(self._latest, went_back_to=history)
            if not (goes_back or copy.place or self._ranks.rank):
                mirror.catch_up(listing)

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
        latest, is_again = self._latest, step == self._position
        values = (latest.metrics if is_again else {}) | as_numbers(metrics)
        monitor = self._retention.monitor
        if metrics and monitor is not None and monitor not in values:
            message = f"The metrics {list(values)} lack {monitor!r}, so the step is not ranked."
            warnings.warn(message, stacklevel=6)
        metadata = StepMetadata(
            values,
            milestone=is_again and latest.milestone,
            milestone_clock=latest.milestone_clock,
            went_back_to=latest.went_back_to,
            revision=latest.revision + 1 if is_again else 0,
            retention=self._retention.settings(),
        )
        return self._cadence.marked(metadata, step, self._position or 0, time.time())
