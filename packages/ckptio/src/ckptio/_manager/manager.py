"""`CheckpointManager`."""

import contextlib
import dataclasses
import datetime
import logging
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, SupportsFloat

import torch

from ckptio._base.memory import collector_paused
from ckptio._base.pacing import Poll
from ckptio._base.ranks import ALONE, Ranks
from ckptio._base.signals import StopFlag
from ckptio._manager.cadence import Cadence
from ckptio._manager.costs import Pause
from ckptio._manager.team import Team
from ckptio._manager.termination import Termination
from ckptio._manager.writer import StepWriter
from ckptio._run.choosing import UNUSABLE, Chooser
from ckptio._run.finding import step_to_restore
from ckptio._run.folder import RunFolder
from ckptio._run.following import Follower
from ckptio._run.naming import MANAGER
from ckptio._run.resume_check import ResumeCheck, new_token
from ckptio._run.retention import LastAndBest, last_good, require_count
from ckptio._run.run import Candidate, Run
from ckptio._run.strangers import require_no_strangers
from ckptio._state.entries import RUN, State
from ckptio._state.restoration import Restoration
from ckptio._state.run.handler import subject_of
from ckptio._state.watch import Watch
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.metadata import StepMetadata, as_numbers
from ckptio._step.ranks_record import Seat
from ckptio._step.reading import SavedStep
from ckptio._storage.locate import locate
from ckptio._storage.secrets import Private
from ckptio._storage.store import PathLike

_logger = logging.getLogger("ckptio")

_REBUILT = {  # The attributes that a pickle leaves out.
    "_run",
    "_cadence",
    "_retention",
    "_team",
    "_poll",
    "_checkpointer",
    "_writer",
    "_watch",
    "_check",
    "_stop",
    "_termination",
    "_is_terminating",
    "_warnings",
    "_is_time",
    "_is_stopping",
    "_is_following",
}


class CheckpointManager:
    """Saves a training loop's state step by step, and restores the newest whole checkpoint.

    The state maps names to any ordinary objects. They are restored in place, and a number or other
    immutable value is written back into the mapping. With an optimizer or a loader in the state,
    the random state, schedulers, scaler and pending gradients come along. A resumed run compares
    its first steps with the old run's, and warns if they differ.

    Args:
        directory: A folder or an fsspec URL for this run alone. The first save creates it.
        save_every: When `should_save` is true: a number of steps, a `timedelta`, a duration such
            as "10min", or a share of the run's time such as "2%".
        keep_every: A number of steps or a duration. One step in each is kept for good.
        mirror: A second folder or URL. Steps are copied there while training goes on, and
            `restore` takes the newest from either place.
        frozen_once: Whether parameters that need no gradient go into one file that the steps share.
        keep_last: How many of the newest steps to keep; None keeps all.
        keep_best: How many of the best steps to keep as well; by default one, with a `monitor`.
        monitor: The metric that ranks the steps.
        mode: Whether the lowest ("min") or the highest ("max") value is best.
        background: Whether `save` returns as soon as the state is copied.
        overlap: Whether `save` returns even sooner, and copies the optimizers' tensors during the
            next forward and backward pass. Nothing but their next step may then change them.
        weights_only: As for `load`. If set, `save` refuses what `restore` would.
        stop_signals: Signals that make `should_stop` true, rather than end the process.
        process_group: The ranks that call `should_save`, `save`, `restore`, `follow`,
            `should_stop` and `close` together. By default those are all ranks, if all of them make
            the call with this folder.
        per_rank: Entries that each rank saves whole, and that a new rank keeps as they are.
            Whatever differs between the ranks is kept for each of them without this too.
        storage_options: Arguments for the fsspec file system of each URL.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> state = {"model": model, "optimizer": optimizer}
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
        keep_best: int | None = None,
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
        store = locate(directory, storage_options)
        second = None if mirror is None else locate(mirror, storage_options)
        if second and second.identity().rstrip("/") == store.identity().rstrip("/"):
            raise ValueError(f"The mirror must be another folder than {store}.")
        self._cadence = Cadence(save_every, keep_every, time.monotonic())
        self._retention = LastAndBest(
            keep_last=keep_last,
            keep_best=int(monitor is not None) if keep_best is None else keep_best,
            monitor=monitor,
            mode=mode,
            milestone_steps=self._cadence.milestones.steps or None,
        )
        self._warnings: list[str] = []  # Any thread adds to it, and the caller's issues them.
        self._run = Run(RunFolder(store, MANAGER, self._retention), second, self._warnings.append)
        self._team = Team(process_group, second or store, self._warnings.append)
        self._poll = Poll()
        self._checkpointer = Checkpointer(per_rank, weights_only=weights_only)
        self._writer = StepWriter(
            self._run,
            self._checkpointer,
            background=background,
            overlap=overlap,
            frozen_once=frozen_once,
        )
        self._watch = Watch()
        self._check = ResumeCheck()
        self._settings: dict[str, Any] = {  # What an unpickled manager is built from.
            "directory": store.address,
            "save_every": save_every,
            "keep_every": keep_every,
            "mirror": second and second.address,
            "frozen_once": frozen_once,
            "keep_last": keep_last,
            "keep_best": keep_best,
            "monitor": monitor,
            "mode": mode,
            "background": background,
            "overlap": overlap,
            "weights_only": weights_only,
            "process_group": process_group,
            "per_rank": self._checkpointer.per_rank,
            "storage_options": storage_options,
        }
        self._position: int | None = None  # The step that was last saved or restored.
        self._latest = StepMetadata({})  # The metadata of that step.
        self._metric_names: set[str] = set()  # On rank 0, those of all saves so far.
        self._closed = False
        self._is_time = False
        self._is_stopping = False
        self._is_following = False
        self._is_terminating = False
        self._stop = StopFlag(stop_signals)
        self._termination = Termination()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return state | {"_latest": vars(self._latest), "_settings": Private(self._settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = dict(state["_settings"])
        CheckpointManager.__init__(self, **settings)
        vars(self).update(state, _settings=settings, _latest=StepMetadata(**state["_latest"]))
        self._cadence.restart(self._position, time.monotonic())

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._is_stopping = True
            self._close(ALONE)  # Skip collectives: the other ranks may never join them.

    def should_save(self, step: int) -> bool:
        """Tell whether a save is due, by `save_every` or `keep_every`, or a signal has come.

        All ranks get the same answer. Call it once in each step.
        """
        cadence = self._cadence
        has_cadence = cadence.uses_clock or cadence.saves.steps or cadence.milestones.steps
        if not (has_cadence or self._stop.is_listening):
            raise ValueError("should_save needs save_every=, keep_every= or stop_signals=.")
        if not (self._closed or self._is_terminating):
            self._termination.listen()
            self._termination.expects_save = True
        ranks = self._team.for_call("should_save")
        if flags := self._poll.any(ranks, lambda: self._read_flags(ranks)):
            self._is_time, self._is_stopping, self._is_terminating = flags
        self._warn()
        is_ending = self._is_stopping or self._is_terminating
        return cadence.is_due_at(int(step)) or self._is_time or is_ending

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Write `state` as `step`; once that is durable, delete the steps that are not kept.

        Steps must not go down. Saving the latest one again replaces it, and adds to its metrics.
        If an earlier background save has failed, this raises that error after doing its own work.
        After a SIGTERM that has no other handler, the process ends here once the step is durable.

        Raises:
            FileExistsError: The folder has another live writer, or later steps of another run.
        """
        ranks = self._team.for_save(step)
        if ranks is None:
            self._is_time = False
            self._warn()
            return
        began = time.monotonic()
        pause = Pause()
        steps = ranks.each(self._check_step, step)
        if len(set(steps)) > 1:
            raise ValueError(f"The ranks are saving different steps: {steps}.")
        step = steps[0]
        with self._termination.saving(), collector_paused():
            resolved = self._checkpointer.resolve(ranks, state, is_restoring=False)
            if not self._writer.join(ranks, resolved, may_split_up=not self._team.is_given):
                self._team.split_up()
                ranks = ALONE
                resolved = self._checkpointer.resolve(ranks, state, is_restoring=False)
            drops = bool(self._watch.dropped(resolved))
            subject = subject_of(resolved)
            token = new_token() if subject.optimizers else ""
            metadata = ranks.exchange(
                lambda: self._watch.require_current(resolved, step),
                lambda all_: [self._metadata_for(step, metrics or {}, drops, token)] * len(all_),
            )
            save = self._writer.capture(step, metadata, resolved, self._team.lone_rank(), pause)
            ranks.first(self._writer.claim, save, self._position, drops_entries=drops)
            self._position = step
            self._latest = metadata
            self._is_time = False
            if subject.optimizers and metadata.witness:
                name = step, metadata.witness, self._team.lone_rank() or ranks.rank
                self._check.after_save(subject, self._run.journals(), name)
            try:
                self._writer.write(save)
            finally:
                now = time.monotonic()
                self._cadence.restart(step, now, cost=now - began)
                self._writer.costs.end(pause)
        self._warnings += self._watch.after_save(resolved, step)
        self._warn()
        if self._is_terminating or (ranks.size == 1 and self._termination.is_requested):
            self.wait()
            self._termination.end_process()

    def restore(
        self, state: Mapping[str, Any], step: int | None = None, *, strict: bool = True
    ) -> int | None:
        """Load the newest whole checkpoint, or exactly `step`, into `state`.

        It warns about a damaged step and tries the one before. It raises if all steps are damaged,
        and for any other error, so a run never restarts from scratch unnoticed. If the newest
        weights are NaN, it warns and takes the last sound ones.

        If an entry does not fit, it raises a `ValueError` and changes nothing. With `strict=False`
        it loads the parts that fit, and warns with those that it has left out. If none fits,
        it raises all the same.

        Returns:
            The step restored, or None if the folder has none.

        Raises:
            FileExistsError: The folder has no step, but it has another tool's checkpoints.
            FloatingPointError: The run has gone NaN again after it went back to that step.
        """
        began = time.monotonic()
        if step is not None:
            step = require_count("step", step, least=0)
        ranks, seat = self._team.for_restore(step)
        resolved = self._checkpointer.resolve(ranks, state, is_restoring=True)
        is_run = RUN in (each.name for each in resolved)
        if is_run and not self._closed:
            self._termination.listen()  # Before the loop, so that its workers are shielded.
        self._writer.queue.wait()
        chooser = Chooser(self._run, ranks, wanted=step)
        try:
            while candidate := chooser.propose():
                if chooser.go_back_if_nan(candidate):
                    continue
                self._writer.release_memory()  # The snapshot is as large as the state.
                try:
                    layout = step_to_restore(self._run, chooser.listing, candidate, ranks)
                    saved, restoration = self._checkpointer.restore(
                        ranks, seat, layout, resolved, strict=strict
                    )
                except UNUSABLE as error:
                    chooser.reject(candidate, error)
                    continue
                self._watch.after_restore(resolved, restoration, candidate.number)
                self._warnings += restoration.warnings
                if is_run:
                    is_sound = not (saved.metadata and saved.metadata.nan_weights)
                    self._writer.masks.learn(resolved.weights(), are_sound=is_sound)
                self._start_check(resolved, saved, restoration, candidate.number, seat, chooser)
                if ranks.rank == 0:
                    text = "Restored step %d from %s in %.3f s."
                    _logger.info(text, candidate.number, saved.name, time.monotonic() - began)
                self._go_on_from(candidate, saved, chooser, ranks, was_chosen=step is not None)
                return candidate.number
            ranks.first(require_no_strangers, self._run.folder)
            self._watch.begin(resolved, 0)
            if is_run:
                self._writer.masks.learn(resolved.weights())
            return None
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

        self._is_following = True
        return Follower(self._run, self._team.for_call("follow")).steps(timeout, should_stop)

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
        return self._run.store_of(self._run.find(require_count("step", step, least=0))).address

    def metrics(self, step: int) -> dict[str, float]:
        """Return the metrics that were saved with `step`, or added to it."""
        return self._run.metrics(require_count("step", step, least=0))

    def stats(self) -> dict[str, Any]:
        """Return this manager's totals so far, ready for a tracker.

        `saves`, `bytes` and `write_seconds` count the saves that have finished, and `pause_seconds`
        is the time spent in `save`. `resume` is None for a new run. After a restore it is
        "unchecked", until the next optimizer steps show it to be "identical" to the old run,
        "close" or "different".
        """
        return dataclasses.asdict(self._writer.costs) | {"resume": self._check.verdict()}

    def should_stop(self) -> bool:
        """Tell whether one of `stop_signals` has reached any rank. If so, save and exit."""
        self._is_stopping = self._team.for_call("should_stop").any(self._stop.is_set)
        return self._is_stopping

    def wait(self) -> None:
        """Wait for the background saves, and raise if one has failed. It skips the mirror."""
        self._writer.queue.wait()
        self._writer.queue.raise_error()  # Each rank's job has the error of any.
        self._warn()

    def close(self) -> None:
        """Wait for the saves and the mirror, and raise if the newest step has not reached both.

        It also frees the folder and the snapshot's memory, and restores the signals' handlers.
        """
        self._close(self._team.savers)

    def _close(self, ranks: Ranks) -> None:
        if self._closed:
            self._writer.queue.wait()  # A signal may have interrupted the first call.
            return
        with contextlib.ExitStack() as stack:
            self._closed = True
            stack.callback(self._termination.close)
            stack.callback(self._team.disconnect)
            stack.callback(self._writer.close)
            stack.callback(self._stop.close)
            self._writer.queue.wait()
            self._check.stop()
            stack.callback(self._writer.finish, ranks)
            ranks.together(self._writer.queue.raise_error)
        self._check_monitor()
        self._warn(stacklevel=4)

    def _check_monitor(self) -> None:
        """Warn of a `monitor` that neither a save nor an evaluator has recorded, as for a typo."""
        monitor = self._retention.monitor
        if monitor is None or not self._metric_names or monitor in self._metric_names:
            return
        if self._is_stopping:  # The run is cut short, perhaps before its first validation.
            return
        with contextlib.suppress(OSError):
            steps = self._run.describe(self._run.listing())
            if not any(monitor in each.metrics for each in steps.values()):
                names = sorted(self._metric_names)
                self._warnings.append(
                    f"The metrics {names} lack {monitor!r}, so no step is ranked."
                )

    def _warn(self, stacklevel: int = 3) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=stacklevel)
        self._check.warn()

    def _read_flags(self, ranks: Ranks) -> tuple[bool, bool, bool]:
        """Tell whether a save is due by rank 0's clock, and whether either kind of signal came."""
        cadence = self._cadence
        is_writing = self._writer.queue.is_busy
        is_time = ranks.rank == 0 and (
            cadence.is_time_to_save(time.monotonic(), is_writing)
            or cadence.is_time_for_milestone(self._latest, time.time())
        )
        return is_time, self._stop.is_set, self._termination.is_requested

    def _start_check(
        self,
        state: State,
        saved: SavedStep,
        done: Restoration,
        step: int,
        seat: Seat,
        chooser: Chooser,
    ) -> None:
        excuse = ""
        if saved.ranks.count != seat.size and seat.shares_the_folder:
            excuse = "the number of ranks that saved it was another"
        elif done.warnings or done.casts or done.unused:
            excuse = "the state is not the one that was saved"
        elif self._writer.costs.saves:
            excuse = "the run itself has gone back"
        token = saved.metadata.witness if saved.metadata else ""
        journals = self._run.journals()[: 1 if chooser.listing.outage else None]
        name = step, token, seat.rank
        self._check.after_restore(subject_of(state), journals, name, ranks=seat.size, excuse=excuse)

    def _go_on_from(
        self,
        restored: Candidate,
        saved: SavedStep,
        chooser: Chooser,
        ranks: Ranks,
        *,
        was_chosen: bool,
    ) -> None:
        number = restored.number
        listing = chooser.listing
        self._position = number
        self._latest = saved.metadata or StepMetadata({})
        self._is_time = False
        self._cadence.restart(number, time.monotonic())
        self._writer.restart(None if restored.is_mirrored else saved.frozen)
        if chooser.has_left_nan:
            retries = (*self._latest.nan_retry_from, number)
            self._latest = dataclasses.replace(self._latest, nan_retry_from=retries)
        if self._latest.nan_weights:
            good = ranks.first(lambda: last_good(self._run.describe(listing)))
            way_out = f"The last good step is {good}: call restore(state, step={good})."
            self._warnings.append(
                f"Step {number} has NaN in its weights. "
                + ("No good step is left." if good is None else way_out)
            )
        if self._run.mirror:
            may_have_later = was_chosen and listing.outage
            goes_back = number < listing.candidates[0].number or may_have_later
            history = listing.went_back_to + ((number,) if goes_back else ())
            self._latest = dataclasses.replace(self._latest, went_back_to=history)
            if not (goes_back or restored.is_mirrored or self._is_following):
                self._writer.mirror_what_is_missing(listing, ranks)

    def _check_step(self, step: int) -> int:
        if self._closed:
            raise ValueError("The manager is closed.")
        if require_count("step", step, least=0) < (self._position or 0):
            raise ValueError(
                f"Step {step} is before step {self._position}, where this run is. To go back, "
                "call restore(state, step=...) first."
            )
        return int(step)

    def _metadata_for(
        self, step: int, metrics: Mapping[str, SupportsFloat], drops_entries: bool, token: str
    ) -> StepMetadata:
        latest = self._latest
        is_again = step == self._position
        values = (latest.metrics if is_again else {}) | as_numbers(metrics)
        self._metric_names.update(values)
        keeps = drops_entries and not is_again
        metadata = StepMetadata(
            values,
            milestone=is_again and latest.milestone,
            milestone_clock=latest.milestone_clock,
            went_back_to=latest.went_back_to,
            nan_retry_from=latest.nan_retry_from,
            kept_for_entries=latest.kept_for_entries + ((self._position or 0,) if keeps else ()),
            revision=latest.revision + 1 if is_again else 0,
            witness=token,
            retention=self._retention.settings(),
        )
        return self._cadence.marked(metadata, step, self._position or 0, time.time())
