"""`Mirror`: copy a run's steps to a second folder, on a queue that training does not wait for."""

import contextlib
import logging
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ckptio._base.errors import CorruptCheckpointError
from ckptio._io.jobs import JobQueue
from ckptio._run.folder import RunFolder
from ckptio._run.naming import Step
from ckptio._run.owned import OwnedFolder
from ckptio._run.ownership import Ownership
from ckptio._run.retention import Retention
from ckptio._run.run import Run
from ckptio._run.soundness import Soundness
from ckptio._run.uploaders import Uploaders
from ckptio._step.metadata import StepMetadata
from ckptio._storage.network import ReplacedError

_logger = logging.getLogger("ckptio")

FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


@dataclass(eq=False)
class _Start:
    """A writer's first step, and the step that it has restored before, if any."""

    step: int
    position: int | None
    was_seen: bool
    is_applied: bool = False


class _Request(NamedTuple):
    """The steps that the first folder keeps. With no `start`, they are an earlier process's."""

    steps: dict[int, Step]
    metadata: dict[int, StepMetadata]
    retention: Retention
    start: _Start | None


class Mirror:
    """Brings the second folder up to the latest request, and applies retention there.

    Requests replace each other, so a mirror that falls behind skips steps. In an outage it tries
    again. No lock guards the step that is being copied: `request` is stored before it reads the
    pin, and the job pins before it reads the request again.

    Attributes:
        is_writer: Whether this process is known to be the run's writer, and not a reader.
        refusal: Set once the mirror has turned out to be another run's or another writer's.
        uploaders: The ranks that copy the shards.
    """

    def __init__(self, run: Run, target: RunFolder) -> None:
        self.is_writer = False
        self.refusal: FileExistsError | None = None
        self.uploaders = Uploaders(run.folder, target)
        self._turn = 0  # The latest turn of the uploaders whose request has been made.
        self._run = run
        self._source = run.folder
        self._target = OwnedFolder(target, run.warn)
        self._warn = run.warn
        self._level: set[int] = set()  # The earlier steps that are known to be the same in both.
        self._queue = JobQueue()
        self._start: _Start | None = None
        self._request: _Request | None = None
        self._fulfilled: _Request | None = None
        self._pinned: int | None = None
        self._unreadable: set[Step] = set()
        self._retry_seconds = 0.0  # It is 0 unless there is an outage.
        self._was_cut_off = False
        self._is_queued = False
        self._is_closing = False

    @property
    def has_taken_over(self) -> bool:
        """Whether it has set aside its own copies of the steps that the run has gone back from."""
        return self._start is not None and self._start.is_applied

    def begin(self, step: int, position: int | None) -> None:
        """Start as the writer, before the first folder changes."""
        self._request = None
        self._start = _Start(step, position, was_seen=not self._run.has_missed_mirror)
        self.is_writer = True
        self.refusal = None

    def request(self, steps: dict[int, Step], metadata: dict[int, StepMetadata]) -> Container[int]:
        """Have these steps copied. Return those that the first folder may not delete yet."""
        request = _Request(dict(steps), dict(metadata), self._source.retention, self._start)
        self._request = request if metadata else None
        self._schedule()
        pinned = self._pinned
        return () if pinned is None else {pinned}

    @contextlib.contextmanager
    def with_all_ranks(self, *, is_first: bool) -> Iterator[None]:
        """Have the ranks take part in what rank 0 requests in this block."""
        self.uploaders.open()
        try:
            yield
        finally:
            if is_first:
                self._turn = self.uploaders.opened
                self._schedule()

    def close(self) -> None:
        """Copy what is missing now, and raise if that fails."""
        try:
            self._is_closing = True
            self._queue.wait()
            if self.refusal:
                raise self.refusal
            self._sync()
            self._check_shared_file()
        except FileExistsError:
            if self.is_writer:
                raise
        except Exception as error:
            if self._request is not None and self._request is not self._fulfilled:
                raise OSError(
                    f"Step {max(self._request.metadata)} is in {self._source.store}, but could not "
                    f"be copied to the mirror: {error}"
                ) from error
        finally:
            self._request = None
            self.uploaders.dismiss(self.uploaders.opened)
            self._target.ownership.release()

    def _schedule(self, delay: float = 0) -> None:
        if not (self._is_queued or self._is_closing):
            self._is_queued = True
            due = time.monotonic() + delay
            file = self._target.folder.control  # No reader of a step waits for that name.
            self._queue.submit(
                lambda: self._attempt(due), file, delay_while=lambda: time.monotonic() < due
            )

    def _attempt(self, due: float) -> None:
        self._is_queued = False
        turn = self._turn
        if self._is_closing:
            return
        try:
            if not self.refusal:
                self._sync_or_retry(is_hurried=time.monotonic() < due)
        finally:
            self.uploaders.dismiss(turn)

    def _sync_or_retry(self, *, is_hurried: bool) -> None:
        try:
            is_done = self._sync()
            self._retry_seconds = 0
        except FileExistsError as error:
            if self.is_writer:
                self.refusal = error
                _logger.error("The mirror has stopped: %s", error)
            return
        except Exception as error:
            problem = f"Steps are not reaching the mirror {self._target.folder.store}: {error}"
            if is_hurried:  # As at exit. Another retry would be hurried too, without end.
                _logger.error("%s", problem)
            elif not self._retry_seconds:
                self._warn(f"{problem} Training goes on, and the copy will be tried again.")
            doubled = max(2 * self._retry_seconds, FIRST_RETRY_SECONDS)
            self._retry_seconds = min(doubled, _LONGEST_RETRY_SECONDS)
            is_done = False
        if not (is_done or is_hurried):
            self._schedule(self._retry_seconds or _LONGEST_RETRY_SECONDS)

    def _sync(self) -> bool:
        """Copy until nothing is missing. Return False if another writer may be at work there."""
        while request := self._request:
            try:
                if not self._claim(request):
                    return False
                self._tidy(request)
                # That took time, so the request's steps may be gone by now.
                latest = self._request
                if latest is None or latest.start is not request.start:
                    continue
                request = latest
                if not self._copy_next(request):
                    self._fulfilled = request
            except (CorruptCheckpointError, FileNotFoundError, ReplacedError):
                if self._request is request:  # Otherwise the run has gone back, or saved it again.
                    raise
            finally:
                self._pinned = None
                if request.start is None:
                    self._target.ownership.release()
            if self._fulfilled is self._request:
                break
        return True

    def _claim(self, request: _Request) -> bool:
        target = self._target
        start = request.start
        newest = max(request.metadata)
        if start is None:
            if not self.is_writer and self._leaves_it_to_another():
                return False
            self._level.clear()
            target.claim(is_contested=True)
        elif start.is_applied:
            target.confirm(newest)
            if self._was_cut_off:
                target.scan()
        else:
            target.open(start.step, start.position, was_seen=start.was_seen)
            self._level.clear()
            start.is_applied = True
        self._was_cut_off = False
        target.set_aside_abandoned(request.metadata[newest].went_back_to)
        return True

    def _leaves_it_to_another(self) -> bool:
        """At the close it is worth waiting to see whether the owner of a lease is alive."""
        if self._is_closing:
            return Ownership(self._source).is_locked_by_another()
        return self._target.ownership.seems_taken()

    def _check_shared_file(self) -> None:
        """Copy the newest step's frozen parameters again, if the mirror's have been damaged."""
        request = self._request
        name = request.metadata[max(request.metadata)].frozen if request and request.start else ""
        if name and self._target.soundness.damage_in(name):
            self._copy_shared(name)

    def _copy_shared(self, name: str) -> None:
        self.uploaders.copy(name)
        self._target.frozen_files.add(name)
        self._target.soundness.note(name)

    def _tidy(self, request: _Request) -> None:
        target = self._target
        self._source.late_metrics.copy(target.folder.late_metrics, target.steps)
        if request.start:  # A process that only reads may have other settings than the run.
            target.folder.retention = request.retention
            target.prune()
            target.prune_stale()

    def _copy_next(self, request: _Request) -> bool:
        """Copy the oldest step that may not be skipped, and tell whether there was one."""
        there = self._target.describe()
        self._level &= there.keys()
        missing = {}
        for known in request.metadata.keys() - self._level:
            each = request.metadata[known]
            if each.is_same_save(there.get(known)):
                self._level.add(known)
            elif request.steps[known] not in self._unreadable:
                missing[known] = each
        self._level.discard(max(request.metadata))  # It may be saved again.
        essential = request.retention.essential(self._target.unsettled() | missing)
        number = next((each for each in essential if each in missing), None)
        self._pinned = number
        if number is None or self._request is not request:
            return number is not None
        step = request.steps[number]
        metadata = request.metadata[number]
        try:
            self._copy_step(number, step.name, metadata)
        except (CorruptCheckpointError, FileNotFoundError) as caught:
            if number == max(request.metadata) or self._request is not request:
                raise
            is_damage = isinstance(caught, CorruptCheckpointError)  # Perhaps on another node.
            error = caught if is_damage else self._damage_in(step.name, metadata.frozen)
            if error is None:
                raise
            self._unreadable.add(step)  # Or it would hold up every later step.
            self._warn(f"Step {number} can't be copied to the mirror: {error}")
        return True

    def _copy_step(self, number: int, name: str, metadata: StepMetadata) -> None:
        target = self._target
        self._was_cut_off = True
        shared = metadata.frozen
        if shared and (
            shared not in target.frozen_files or target.soundness.damage_in_shared(shared)
        ):
            self._copy_shared(shared)
        self.uploaders.copy(name)
        target.add(number, name, metadata)
        self._was_cut_off = False

    def _damage_in(self, name: str, shared: str) -> Exception | None:
        """Check a step of the first folder, and its shared file if it has one."""
        check = Soundness(self._source).damage_in
        return check(name) or (check(shared) if shared else None)
