"""`Run`: a reader's view of a run's steps, in its folder and in its mirror."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ckptio._manager.folder import STALE_STEP, Folder, Step
from ckptio._manager.metadata import StepMetadata
from ckptio._training.layout import Layout


class Copy(NamedTuple):
    """A step in one of the run's folders. It is plain data, so ranks can send it."""

    number: int
    place: int  # 0 for the first folder, and 1 for the mirror.
    step: Step


class Listing(NamedTuple):
    """What a run's folders hold.

    Attributes:
        copies: The steps that count, in the order in which `restore` tries them.
        went_back_to: The run's history, as in `StepMetadata`.
        outage: Why the mirror could not be read, if it could not.
    """

    copies: list[Copy]
    went_back_to: tuple[int, ...] = ()
    outage: str = ""

    def numbers(self) -> list[int]:
        return sorted({each.number for each in self.copies})

    def steps_in(self, place: int) -> dict[int, Step]:
        return {each.number: each.step for each in self.copies[::-1] if each.place == place}


class Run:
    """The first folder, and perhaps a mirror. `warn` is told when only the first can be read."""

    def __init__(self, folders: list[Folder], warn: Callable[[str], None]) -> None:
        self.folders, self._warn = folders, warn

    def layout(self, copy: Copy) -> Layout:
        return self.folders[copy.place].layout(copy.step.name)

    def listing(self) -> Listing:
        """List the steps. If only the mirror could have any, and it can't be read, raise."""
        self.folders[0].wait_for_writes()
        found = [self.folders[0].steps()]
        if len(self.folders) == 1:
            return Listing(_in_order(found))
        try:
            return self._without_abandoned([*found, self.folders[1].steps()])
        except OSError as error:
            if not found[0]:
                raise type(error)(
                    f"{self.folders[0].store} has no step, and the mirror can't be read: {error} "
                    "The run may have steps there, so it does not start from scratch."
                ) from error
            self._warn(f"The mirror can't be read, and may have newer steps: {error}")
            return self._without_abandoned(found)._replace(outage=str(error))

    def require_new(self) -> None:
        """Raise if a run with no steps was cut off as its mirror set the old ones aside."""
        for mirror in self.folders[1:]:
            if stale := sorted(filter(STALE_STEP.fullmatch, mirror.store.list_names())):
                raise FileNotFoundError(
                    f"{mirror.store} has only steps that were set aside, such as {stale[-1]}. "
                    "Rename one to go on from it, or move them away to start afresh."
                )

    def find(self, number: int) -> Copy:
        """Return a step. The mirror is asked only if the first folder lacks it."""
        self.folders[0].wait_for_writes()
        if len(self.folders) > 1 and (step := self.folders[0].steps().get(number)):
            return Copy(number, 0, step)
        return self.copies_of(number, self.listing())[0]

    def copies_of(self, number: int, listing: Listing) -> list[Copy]:
        if copies := [each for each in listing.copies if each.number == number]:
            return copies
        where = " or ".join(str(folder.store) for folder in self.folders)
        outage = listing.outage and f" The mirror can't be read: {listing.outage}"
        raise FileNotFoundError(
            f"{where} has no step {number}; it has {listing.numbers()}.{outage}"
        )

    def describe(self, listing: Listing) -> dict[int, StepMetadata]:
        """Return each step's metadata, with the late metrics from both folders."""
        steps, late = dict[int, StepMetadata](), list[dict[int, dict[str, float]]]()
        for place, folder in enumerate(self.folders[: 1 if listing.outage else None]):
            rest = {n: step for n, step in listing.steps_in(place).items() if n not in steps}
            steps |= folder.all_metadata(rest)
            late.append(folder.read_late_metrics())
        for metrics in reversed(late):
            steps = {n: each.with_metrics(metrics.get(n)) for n, each in steps.items()}
        return steps

    def metrics(self, number: int) -> dict[str, float]:
        copy = self.find(number)
        metadata = self.folders[copy.place].metadata(copy.step)
        metrics = dict(metadata.metrics) if metadata else {}
        for folder in self.folders[::-1]:
            with contextlib.suppress(*([] if folder is self.folders[copy.place] else [OSError])):
                metrics |= folder.read_late_metrics().get(number, {})
        return metrics

    def add_metrics(self, number: int, metrics: dict[str, float]) -> None:
        for copy in self.copies_of(number, self.listing()):
            self.folders[copy.place].late_metrics.add(number, metrics)

    def _without_abandoned(self, found: list[dict[int, Step]]) -> Listing:
        """Leave out what the run has set aside in one folder, and not yet in the other."""
        places = list(zip(self.folders, found, strict=False))
        history = max((_history(folder, steps) for folder, steps in places), key=len)
        for folder, steps in places if history else ():
            later = {number: step for number, step in steps.items() if number > min(history)}
            for number, metadata in folder.all_metadata(later).items():
                if metadata.is_abandoned(number, history):
                    del steps[number]
        return Listing(_in_order(found), history)


def _history(folder: Folder, steps: dict[int, Step]) -> tuple[int, ...]:
    """Return what the folder's newest readable step says about going back."""
    readable = (folder.all_metadata({number: steps[number]}) for number in reversed(steps))
    return next((each.went_back_to for found in readable for each in found.values()), ())


def _in_order(found: list[dict[int, Step]]) -> list[Copy]:
    copies = [
        Copy(n, place, step) for place, steps in enumerate(found) for n, step in steps.items()
    ]
    return sorted(copies, key=lambda each: (-each.number, each.place))
