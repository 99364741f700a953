"""`Mirror`: copy a run's steps to a second folder, on a queue that training does not wait for."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from ckptio._base.errors import CorruptCheckpointError
from ckptio._manager.copying import BackgroundCopy
from ckptio._manager.folder import Folder, Step
from ckptio._manager.metadata import StepMetadata
from ckptio._manager.owned import OwnedFolder
from ckptio._manager.retention import Retention
from ckptio._manager.run import Listing
from ckptio._storage.network import ReplacedError


@dataclass(eq=False)
class _Start:
    """A writer's first step, and the step that it has restored before, if any."""

    step: int
    position: int | None
    is_applied: bool = False


class _Offer(NamedTuple):
    """The steps that the first folder keeps. With no `start`, they are an earlier process's."""

    steps: dict[int, Step]
    metadata: dict[int, StepMetadata]
    start: _Start | None


class Mirror(BackgroundCopy):
    """Brings the second folder up to the latest offer, and applies retention there.

    Offers replace each other, so a mirror that falls behind skips steps. No lock guards the step
    that is being copied: `offer` publishes before it reads the pin, and the job pins before it
    reads the offer again.
    """

    def __init__(
        self, source: Folder, target: Folder, retention: Retention, warn: Callable[[str], None]
    ) -> None:
        super().__init__(target, warn)
        self._source, self._target = source, OwnedFolder(target, retention)
        self._retention = retention
        self._start: _Start | None = None
        self._offer: _Offer | None = None
        self._copied: _Offer | None = None
        self._pinned: int | None = None
        self._only_reads = self._was_cut_off = False
        self._unreadable: set[Step] = set()

    def begin(self, step: int, position: int | None) -> None:
        """Start as the writer, before the first folder changes."""
        self._offer, self._start, self.refusal = None, _Start(step, position), None

    def offer(self, steps: dict[int, Step], metadata: dict[int, StepMetadata]) -> Container[int]:
        """Have these steps copied. Return those that the first folder may not delete yet."""
        self._offer = _Offer(dict(steps), dict(metadata), self._start) if metadata else None
        self._schedule()
        return () if (pinned := self._pinned) is None else {pinned}

    def catch_up(self, listing: Listing) -> None:
        """Copy what a killed run has not, unless this process has saved since, or only reads."""
        if self._start or self._only_reads:
            return
        newest = max(steps := listing.steps_in(0))
        copy = {number: step for number, step in listing.steps_in(1).items() if number == newest}
        own = self._source.metadata(steps[newest])
        if own and not own.is_same_save(self._target.folder.all_metadata(copy).get(newest)):
            self.offer(steps, self._source.describe(steps))

    def only_read(self) -> None:
        self._only_reads = True

    def close(self) -> None:
        """Copy what is missing now, and raise if that fails."""
        try:
            self._sync_a_last_time()
        except FileExistsError:
            raise
        except Exception as error:
            if self._offer is not None and self._offer is not self._copied:
                raise OSError(
                    f"Step {max(self._offer.metadata)} is in {self._source.store}, but could not "
                    f"be copied to the mirror: {error}"
                ) from error
        finally:
            self._offer = None
            self._target.ownership.release()

    def _refuse(self, error: FileExistsError) -> None:
        if self._start:
            super()._refuse(error)

    def _sync(self) -> bool:
        """Copy until nothing is missing. Return False if another writer may be at work there."""
        while (offer := self._offer) is not None:
            try:
                if not self._claim(offer):
                    return False
                self._tidy(offer)
                # Those requests took time, so the offer's steps may be gone by now.
                if (latest := self._offer) is None or latest.start is not offer.start:
                    continue
                if not self._copy_next(offer := latest):
                    self._copied = offer
            except (FileNotFoundError, ReplacedError):
                if self._offer is offer:  # Otherwise the run has gone back, or saved a step again.
                    raise
            finally:
                self._pinned = None
                if offer.start is None:
                    self._target.ownership.release()
            if self._copied is self._offer:
                break
        return True

    def _claim(self, offer: _Offer) -> bool:
        target, start, newest = self._target, offer.start, max(offer.metadata)
        if start is None:
            if target.ownership.seems_taken():
                return False
            target.claim(is_contested=True)
        elif start.is_applied:
            target.confirm(newest)
            if self._was_cut_off:
                target.scan()
        else:
            target.open(start.step, start.position)
            start.is_applied = True
        self._was_cut_off = False
        target.set_aside_abandoned(offer.metadata[newest].went_back_to)
        return True

    def _tidy(self, offer: _Offer) -> None:
        target = self._target
        self._source.late_metrics.copy(target.folder.late_metrics, target.steps)
        if offer.start:  # A process that only reads may have other settings than the run.
            target.prune()

    def _copy_next(self, offer: _Offer) -> bool:
        """Copy the oldest step that may not be skipped, and tell whether there was one."""
        there = self._target.describe()
        missing = {
            number: each
            for number, each in offer.metadata.items()
            if not (each.is_same_save(there.get(number)) or offer.steps[number] in self._unreadable)
        }
        essential = self._retention.essential(there | missing)
        self._pinned = number = next(filter(missing.__contains__, essential), None)
        if number is None or self._offer is not offer:
            return number is not None
        step, metadata = offer.steps[number], offer.metadata[number]
        try:
            self._copy_step(number, step.name, metadata)
        except (CorruptCheckpointError, FileNotFoundError):
            if number == max(offer.metadata) or self._offer is not offer:
                raise
            if not (error := self._damage_in(step.name, metadata.frozen)):
                raise
            self._unreadable.add(step)  # Or it would hold up every later step.
            self._warn(f"Step {number} can't be copied to the mirror: {error}")
        return True

    def _copy_step(self, number: int, name: str, metadata: StepMetadata) -> None:
        target, self._was_cut_off = self._target, True
        if metadata.frozen and metadata.frozen not in target.frozen_files:
            self._source.layout(metadata.frozen).copy(target.folder.store.child(metadata.frozen))
            target.frozen_files.add(metadata.frozen)
        self._source.layout(name).copy(target.folder.store.child(name))
        target.add(number, name, metadata)
        self._was_cut_off = False

    def _damage_in(self, *names: str) -> Exception | None:
        try:
            for name in filter(None, names):
                self._source.layout(name).verify()
        except (CorruptCheckpointError, FileNotFoundError) as error:
            return error
        return None
