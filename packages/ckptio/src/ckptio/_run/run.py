"""`Run`: a reader's view of a run's steps, in its folder and in its mirror."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptio._base.errors import CorruptCheckpointError
from ckptio._run.folder import RunFolder
from ckptio._run.journal import Journal
from ckptio._run.naming import Step
from ckptio._step.metadata import StepMetadata
from ckptio._storage.network import StalledError
from ckptio._storage.store import Store


class Candidate(NamedTuple):
    """A step in one of the run's folders. It is plain data, so ranks can send it."""

    number: int
    is_mirrored: bool
    step: Step


class Listing(NamedTuple):
    """What a run's folders hold.

    Attributes:
        candidates: The steps that count, in the order in which a restore tries them.
        went_back_to: The run's history, as in `StepMetadata`.
        outage: Why the mirror could not be read, if it could not.
    """

    candidates: list[Candidate]
    went_back_to: tuple[int, ...] = ()
    outage: str = ""

    def numbers(self) -> list[int]:
        return sorted({each.number for each in self.candidates})

    def steps(self, *, in_mirror: bool) -> dict[int, Step]:
        oldest_first = reversed(self.candidates)
        return {each.number: each.step for each in oldest_first if each.is_mirrored == in_mirror}


class Run:
    """A folder, and perhaps its mirror.

    Attributes:
        folder: The first folder.
        mirror: The second one.
        warn: Takes each warning about the run. Any thread may call it.
        has_missed_mirror: Whether the mirror was down when the step to go on from was chosen.
    """

    def __init__(
        self, folder: RunFolder, mirror: Store | None, warn: Callable[[str], None]
    ) -> None:
        self.folder = folder
        self.mirror = RunFolder(mirror, folder.naming, folder.retention) if mirror else None
        self.warn = warn
        self.has_missed_mirror = False

    def journals(self) -> list[Journal]:
        return [each.journal for each in (self.folder, self.mirror) if each]

    def folder_of(self, candidate: Candidate) -> RunFolder:
        return self.mirror if self.mirror and candidate.is_mirrored else self.folder

    def store_of(self, candidate: Candidate) -> Store:
        return self.folder_of(candidate).store.child(candidate.step.name)

    def listing(self, pauses: Sequence[float] = ()) -> Listing:
        """List the steps. If only the mirror could have any, and it can't be read, raise.

        A mirror that fails is asked again after each of the `pauses`.
        """
        self.folder.wait_for_writes()
        own = self.folder.steps()
        if self.mirror is None:
            return Listing(_in_order(own, {}))
        try:
            return self._without_abandoned(self.mirror, own, self.mirror.steps())
        except OSError as error:
            if pauses and not isinstance(error, (FileNotFoundError, StalledError)):
                time.sleep(pauses[0])
                return self.listing(pauses[1:])
            if not own:
                raise type(error)(
                    f"{self.folder.store} has no step, and the mirror can't be read: {error} "
                    "The run may have steps there, so it does not start from scratch."
                ) from error
            self.warn(f"The mirror can't be read, and may have newer steps: {error}")
            return self._without_abandoned(self.mirror, own, {})._replace(outage=str(error))

    def require_new(self) -> None:
        """Raise if a run with no steps was cut off as its mirror set the old ones aside."""
        if self.mirror and (stale := self.mirror.stale_steps()):
            raise FileNotFoundError(
                f"{self.mirror.store} has only steps that were set aside, such as {stale[-1][1]}. "
                "Rename one to go on from it, or move them away to start afresh."
            )

    def find(self, number: int) -> Candidate:
        """Return a step. The mirror is asked only if the first folder lacks it."""
        self.folder.wait_for_writes()
        step = self.folder.steps().get(number) if self.mirror else None
        if step:
            return Candidate(number, False, step)
        return self.copies_of(number, self.listing())[0]

    def copies_of(self, number: int, listing: Listing) -> list[Candidate]:
        if copies := [each for each in listing.candidates if each.number == number]:
            return copies
        where = f"{self.folder.store} or {self.mirror.store}" if self.mirror else self.folder.store
        outage = listing.outage and f" The mirror can't be read: {listing.outage}"
        raise FileNotFoundError(
            f"{where} has no step {number}; it has {listing.numbers()}.{outage}"
        )

    def describe(self, listing: Listing) -> dict[int, StepMetadata]:
        """Return each step's metadata, with the late metrics from both folders."""
        steps = self.folder.all_metadata(listing.steps(in_mirror=False))
        if self.mirror and not listing.outage:
            mirrored = listing.steps(in_mirror=True)
            steps |= self.mirror.all_metadata({n: mirrored[n] for n in mirrored if n not in steps})
            steps = self.mirror.with_late_metrics(steps)
        return self.folder.with_late_metrics(steps)

    def metrics(self, number: int) -> dict[str, float]:
        candidate = self.find(number)
        try:
            metadata = self.folder_of(candidate).metadata(candidate.step)
        except CorruptCheckpointError:
            candidate = self.copies_of(number, self.listing())[-1]  # The mirror's, if it has one.
            metadata = self.folder_of(candidate).metadata(candidate.step)
        holder = self.folder_of(candidate)
        metrics = dict(metadata.metrics) if metadata else {}
        for folder in filter(None, (self.mirror, self.folder)):
            with contextlib.nullcontext() if folder is holder else contextlib.suppress(OSError):
                metrics |= folder.read_late_metrics().get(number, {})
        return metrics

    def add_metrics(self, number: int, metrics: dict[str, float]) -> None:
        for candidate in self.copies_of(number, self.listing()):
            self.folder_of(candidate).late_metrics.add(number, metrics)

    def _without_abandoned(
        self, mirror: RunFolder, own: dict[int, Step], mirrored: dict[int, Step]
    ) -> Listing:
        """Leave out what the run has set aside in one folder, and not yet in the other."""
        if self.folder.naming.stale_hides_mirror:
            for number, _ in self.folder.stale_steps():
                mirrored.pop(number, None)
        history = max(_history(self.folder, own), _history(mirror, mirrored), key=len)
        if history:
            _drop_abandoned(self.folder, own, history)
            _drop_abandoned(mirror, mirrored, history)
        return Listing(_in_order(own, mirrored), history)


def _history(folder: RunFolder, steps: dict[int, Step]) -> tuple[int, ...]:
    """Return what the folder's newest readable step says about going back."""
    for number in reversed(steps):
        if found := folder.all_metadata({number: steps[number]}):
            return found[number].went_back_to
    return ()


def _drop_abandoned(folder: RunFolder, steps: dict[int, Step], history: tuple[int, ...]) -> None:
    later = {number: step for number, step in steps.items() if number > min(history)}
    for number, metadata in folder.all_metadata(later).items():
        if metadata.is_abandoned(number, history):
            del steps[number]


def _in_order(own: dict[int, Step], mirrored: dict[int, Step]) -> list[Candidate]:
    candidates = [Candidate(number, False, step) for number, step in own.items()]
    candidates += [Candidate(number, True, step) for number, step in mirrored.items()]
    return sorted(candidates, key=lambda each: (-each.number, each.is_mirrored))
