"""`OwnedFolder`: every change to a run's folder, made by the one writer that owns it."""

import contextlib
import logging
from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from ckptio._base.errors import CorruptCheckpointError
from ckptio._run.folder import RunFolder
from ckptio._run.naming import Step
from ckptio._run.ownership import Ownership
from ckptio._run.soundness import Soundness
from ckptio._step.metadata import StepMetadata
from ckptio._storage import leases

# Is given the steps and the metadata of those that stay. It returns any others that it is reading.
_Reader: TypeAlias = Callable[[dict[int, Step], dict[int, StepMetadata]], Container[int]]

HOLD = "hold"  # The kind of lease with which a follower keeps a step.

_logger = logging.getLogger("ckptio")


class OwnedFolder:
    """Nobody else changes the folder, so it is listed once, and a save's cost stays flat.

    Args:
        spare: The folder from which a damaged step is repaired.

    Attributes:
        folder: The folder as any reader sees it.
        soundness: Checks its files.
        ownership: The claim on it.
        steps: Its committed steps.
        frozen_files: The names of its committed shared files.
    """

    def __init__(
        self, folder: RunFolder, warn: Callable[[str], None], spare: RunFolder | None = None
    ) -> None:
        self.folder = folder
        self.soundness = Soundness(folder)
        self._warn = warn
        self._spare = spare
        self._beyond_repair: set[Step] = set()
        self.ownership = Ownership(folder)
        self.steps: dict[int, Step] = {}
        self.frozen_files: set[str] = set()
        self._metadata: dict[int, StepMetadata] | None = None
        self._late: dict[int, dict[str, float]] = {}  # What is already merged into `_metadata`.
        self._unsettled: set[int] = set()  # The steps that retention still has to look at.
        self._needed_by_stale: set[str] | None = None

    def open(self, step: int, position: int | None, *, was_seen: bool = True) -> None:
        """Claim the folder to save `step`, and set aside the steps after the restored `position`.

        Without a restore, raise if the folder holds `step` or a later one. Unless the folder
        `was_seen` by the restore, the run has not chosen to leave those steps, and they stay.
        """
        if position is None:
            self.folder.require_none_from(step)
            self.claim(is_contested=False)
            self.folder.require_none_from(step)  # The previous owner may have just saved one.
            return
        first_replaced = min(step, position + 1)
        self.claim(is_contested=max(self.folder.steps(), default=-1) >= first_replaced)
        # Do this before the write, so that a kill can't leave steps of two runs mixed.
        self.set_aside((n for n in self.steps if n > position), for_good=not was_seen)

    def claim(self, *, is_contested: bool) -> None:
        self.ownership.claim(is_contested=is_contested)
        self.scan()

    def scan(self) -> None:
        """List the folder, and clear what killed or failed saves have left."""
        folder = self.folder
        self.steps = folder.steps()
        self.frozen_files = set(folder.naming.shared_files(folder.store))
        self._metadata = None
        self._needed_by_stale = None
        committed = self.frozen_files | {step.name for step in self.steps.values()}
        for name in set(folder.store.list_names()) - committed:
            if folder.naming.is_own(name) and not folder.layout(name).is_committed():
                self.ownership.require()
                folder.layout(name).remove()

    def confirm(self, step: int) -> None:
        """Check the claim before `step` is written. If it has lapsed, claim the folder again."""
        if self.ownership.is_held():
            return
        if later := [n for n in self.folder.steps() if n >= step and n not in self.steps]:
            raise FileExistsError(
                f"Another writer has saved step {later[-1]} in {self.folder.store}. "
                f"{self.folder.naming.how_to_resume} to go on from it, or give this run another "
                "folder."
            )
        self.claim(is_contested=True)

    def describe(self) -> dict[int, StepMetadata]:
        """Return the metadata of the run's own intact steps, as of the last `prune`."""
        if self._metadata is None:
            self._metadata = self.folder.all_metadata(self.steps)
            self._late = {}
            self._unsettled = set(self._metadata)
        return dict(self._metadata)

    def add(self, number: int, name: str, metadata: StepMetadata) -> None:
        """Note a step that was just committed."""
        old = self.steps.get(number)
        self.steps[number] = self.folder.remember(name, metadata)
        self.soundness.note(name, self.steps[number].stat.version)
        if self._metadata is not None:
            self._metadata[number] = metadata.with_metrics(self._late.get(number))
            self._unsettled.add(number)
        if old and old.name != name:  # It was saved in the other layout before.
            self.ownership.require()
            self.folder.layout(old.name).remove()

    def set_aside(self, numbers: Iterable[int], *, for_good: bool = False) -> None:
        """Rename steps so that they no longer count. The newest goes first."""
        numbers = sorted(numbers, reverse=True)
        if not numbers:
            return
        store = self.folder.store
        naming = self.folder.naming
        self._needed_by_stale = None
        taken = set(store.list_names())
        for number in numbers:
            self.ownership.require()
            name = self.steps[number].name
            new = (naming.lasting_name if for_good else naming.stale_name)(name, taken)
            if new in taken:
                self.folder.layout(new).remove()
            store.child(name).rename(store.child(new))
            self._drop(number)
            _logger.warning("Step %d no longer counts; it is now %s.", number, store.child(new))
        self._metadata = None  # A settled step may now be among the last.
        self.folder.read_late_metrics()
        self.folder.late_metrics.remove_all_but(self.steps)

    def copy_aside(self, number: int) -> None:
        """Keep a copy of a step that is about to be replaced, under a name that does not count."""
        if step := self.steps.get(number):
            store = self.folder.store
            new = self.folder.naming.stale_name(step.name, set(store.list_names()))
            self._needed_by_stale = None
            self.folder.layout(step.name).copy(store.child(new))
            _logger.warning("Step %d as it was restored is now %s.", number, store.child(new))

    def set_aside_abandoned(self, went_back_to: tuple[int, ...]) -> None:
        if went_back_to:
            steps = self.describe().items()
            self.set_aside(n for n, each in steps if each.is_abandoned(n, went_back_to))

    def prune(self, reader: _Reader | None = None) -> None:
        """Delete the steps that nothing keeps, and the shared files that no step needs."""
        retention = self.folder.retention
        if retention.keeps_all and not (reader or self.frozen_files):
            if self._metadata:
                self._unsettled -= retention.settled(self.unsettled())
            if self.folder.journal.is_in_use:
                self.folder.journal.prune(self.steps, self.folder.control.list_names())
            return
        names = self.folder.control.list_names()
        self.ownership.require(names)
        late = self.folder.late_metrics.read(names)
        while True:
            self._repair()
            steps = self._describe_with(late)
            unsettled = self.unsettled()
            surplus = retention.surplus(unsettled)
            if not (surplus and self._finds_damage(retention.relied_on(unsettled))):
                break
        self._unsettled = set(unsettled) - retention.settled(unsettled)
        for number in surplus:
            del steps[number]
        in_use = reader(self.steps, steps) if reader else ()
        held = self._held(names)
        for number in surplus:
            if number in self.steps and number not in held and number not in in_use:
                self.folder.layout(self.steps[number].name).remove()
                self._drop(number)
        self.folder.late_metrics.remove_all_but(self.steps)
        self.folder.journal.prune(self.steps, names)
        if self.frozen_files:
            needed = {each.frozen for each in self.describe().values()}
            self._remove_frozen(self.frozen_files - needed)

    def prune_stale(self) -> None:
        """Delete the oldest steps that were set aside, if retention has no room for them."""
        room = self.folder.retention.room_for_stale(self.steps.keys())
        if room is not None:
            newest_first = self.folder.stale_steps()[::-1]
            for _, name in newest_first[room:]:
                self.folder.layout(name).remove()

    def unsettled(self) -> dict[int, StepMetadata]:
        """Return the part of `describe` that retention has yet to decide about."""
        steps = self._metadata if self._metadata is not None else self.describe()
        return {number: steps[number] for number in list(self._unsettled) if number in steps}

    def _finds_damage(self, numbers: Iterable[int]) -> bool:
        """Check these steps. One that is damaged no longer counts, unless it can be repaired."""
        for number in numbers:
            step = self.steps[number]
            if error := self.soundness.damage_in(step.name):
                self.folder.damaged.add(step)
                self._metadata = None
                self._repair()
                if step in self.folder.damaged:
                    self._warn(f"No step is deleted in favour of step {number}: {error}")
                return True
        return False

    def _repair(self) -> None:
        """Replace the steps that are known to be damaged by the spare folder's copies."""
        if self._metadata is None:
            self.describe()  # That finds those whose metadata can't be read.
        broken = self.folder.damaged - self._beyond_repair
        if not (broken and self._spare):
            return
        newest = self.describe().get(max(self.steps))
        history = newest.went_back_to if newest else ()
        with contextlib.suppress(OSError):  # After an outage, the next save tries again.
            copies = self._spare.steps()
            for number, step in list(self.steps.items()):
                if step in broken and not self._take(number, copies.get(number), history):
                    self._beyond_repair.add(step)
            self._beyond_repair |= broken - set(self.steps.values())

    def _take(self, number: int, copy: Step | None, history: tuple[int, ...]) -> bool:
        assert self._spare is not None
        metadata = self._spare.all_metadata({number: copy}).get(number) if copy else None
        if copy is None or metadata is None or metadata.is_abandoned(number, history):
            return False
        self.ownership.require()
        try:
            self._spare.layout(copy.name).copy(self.folder.store.child(copy.name))
        except CorruptCheckpointError:
            return False
        self.folder.forget(self.steps[number])
        self.add(number, copy.name, metadata)
        _logger.info("Step %d was damaged, and has been repaired from the mirror.", number)
        return True

    def _describe_with(self, late: dict[int, dict[str, float]]) -> dict[int, StepMetadata]:
        """Merge in the late metrics that are new. They may make any step the best."""
        steps = self.describe()
        for number, metrics in late.items():
            if number in steps and metrics != self._late.get(number):
                steps[number] = steps[number].with_metrics(metrics)
                self._unsettled.add(number)
        self._metadata = dict(steps)
        self._late = late
        return steps

    def _held(self, control_names: list[str]) -> set[int]:
        """Return the steps that a live follower holds, and clear the dead ones' leases."""
        held = set()
        for lease in leases.listed(self.folder.control, control_names, HOLD):
            if lease.renewed_at():
                held.add(lease.number)
            else:
                lease.clear()
        return held

    def _remove_frozen(self, unused: set[str]) -> None:
        if unused and self._needed_by_stale is None:
            stale = self.folder.stale_steps()
            self._needed_by_stale = {self._frozen_file_of(name) for _, name in stale}
        for name in unused - (self._needed_by_stale or set()):
            self.folder.layout(name).remove()
            self.frozen_files.discard(name)

    def _frozen_file_of(self, name: str) -> str:
        try:
            metadata = self.folder.layout(name).metadata()
        except (CorruptCheckpointError, FileNotFoundError):
            return ""
        return metadata.frozen if metadata else ""

    def _drop(self, number: int) -> None:
        if step := self.steps.pop(number, None):
            self.folder.forget(step)
            self.soundness.forget(step.name)
        if self._metadata is not None:
            self._metadata.pop(number, None)
