"""`Naming`: what a run's steps are called, and which layout each name stands for."""

import contextlib
import itertools
import re
from collections.abc import Container, Mapping
from typing import NamedTuple, Protocol

from ckptio._step import manifest, shard_index
from ckptio._step.frozen_index import FROZEN_FILE
from ckptio._step.layout import Layout
from ckptio._step.sharded_layout import layout_named
from ckptio._step.trainer_layout import STALE, TrainerLayout
from ckptio._storage.store import Stat, Store


class Step(NamedTuple):
    """A committed step.

    Attributes:
        name: The name of its file or folder.
        stat: That of the file which commits it.
        size: The bytes of all its files.
    """

    name: str
    stat: Stat
    size: int


class Naming(Protocol):
    """The names in one kind of run folder.

    Attributes:
        prefix: How the name of every step starts.
        control: The subfolder for leases and late metrics.
        step: Matches the name of a step. Its first group is the number.
        stale: The same for a step that was set aside, since the run has gone back from it.
        stale_hides_mirror: Whether such a step means that the mirror's copy no longer counts.
        label: What a message calls a step, with `{}` for its number.
        how_to_resume: What a message tells the user to do.
        how_to_choose: The same for one step, with `{}` for its number.
    """

    prefix: str
    control: str
    step: re.Pattern[str]
    stale: re.Pattern[str]
    stale_hides_mirror: bool
    label: str
    how_to_resume: str
    how_to_choose: str

    def layout(self, folder: Store, name: str) -> Layout:
        """Return the step, or the shared file, of this name."""

    def steps(self, folder: Store) -> dict[int, Step]:
        """Return the committed steps, in order."""

    def shared_files(self, folder: Store) -> dict[str, Step]:
        """Return the committed files of frozen parameters."""

    def is_own(self, name: str) -> bool:
        """Tell whether a save may have made an entry of this name."""

    def stale_name(self, name: str, taken: Container[str]) -> str:
        """Return the name under which to set a step aside. If it is taken, that entry goes."""

    def lasting_name(self, name: str, taken: Container[str]) -> str:
        """Return a free name under which a step does not count, and is never deleted."""


class ManagerNaming(Naming):
    """`step-000100.pt`, or a folder of shards without the suffix."""

    prefix = "step-"
    control = ".ckptio"
    step = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})(\.pt|)")
    stale = re.compile(rf"{step.pattern}\.stale(-[0-9]+)?")
    stale_hides_mirror = False  # The steps record where the run has gone back to.
    label = "step {}"
    how_to_resume = "Call restore"
    how_to_choose = "call restore(state, step={})"

    def name(self, number: int, suffix: str) -> str:
        return f"step-{number:06d}{suffix}"

    def layout(self, folder: Store, name: str) -> Layout:
        return layout_named(folder, name)

    def steps(self, folder: Store) -> dict[int, Step]:
        previous = None
        # A listing is not atomic. It can miss both a new step and the one which that has replaced.
        while True:
            files = folder.list_files(self.prefix)
            if steps := _by_number(_committed(files, shard_index.NAME), self.step):
                return steps
            names = sorted(filter(self.step.fullmatch, folder.list_names()))
            listing = names, list(files)
            if not names or listing == previous:
                return {}
            previous = listing

    def shared_files(self, folder: Store) -> dict[str, Step]:
        found = _committed(folder.list_files("frozen-"), shard_index.NAME)
        return {name: each for name, each in found.items() if FROZEN_FILE.fullmatch(name)}

    def is_own(self, name: str) -> bool:
        return bool(self.step.fullmatch(name) or FROZEN_FILE.fullmatch(name))

    def stale_name(self, name: str, taken: Container[str]) -> str:
        numbered = (f"{name}.stale-{count}" for count in itertools.count(2))
        names = itertools.chain([f"{name}.stale"], numbered)
        return next(each for each in names if each not in taken)

    def lasting_name(self, name: str, taken: Container[str]) -> str:
        return self.stale_name(name, taken)


class TrainerNaming(Naming):
    """`checkpoint-100`, as transformers' Trainer has it."""

    prefix = "checkpoint-"
    control = "_ckptio"  # A push to the Hub skips it by the underscore. A lease names its host.
    step = re.compile(r"checkpoint-([0-9]+)")
    stale = re.compile(STALE + step.pattern)
    stale_hides_mirror = True
    label = "checkpoint-{}"
    how_to_resume = "Pass resume_from_checkpoint=True"
    how_to_choose = "pass the path of checkpoint-{} as resume_from_checkpoint"

    def name(self, number: int) -> str:
        return self.label.format(number)

    def layout(self, folder: Store, name: str) -> Layout:
        return TrainerLayout(folder.child(name))

    def steps(self, folder: Store) -> dict[int, Step]:
        files = folder.list_files(self.prefix)
        found = _committed(files, manifest.NAME)
        if folder.can_rename():  # The stock Trainer's folders count too, and have no manifest.
            sizes = _sizes(files)
            for name in set(filter(self.step.fullmatch, folder.list_names())) - found.keys():
                with contextlib.suppress(FileNotFoundError):
                    found[name] = Step(name, folder.child(name).stat(), sizes.get(name, 0))
        return _by_number(found, self.step)

    def shared_files(self, folder: Store) -> dict[str, Step]:
        return {}

    def is_own(self, name: str) -> bool:
        return bool(self.step.fullmatch(name))

    def stale_name(self, name: str, taken: Container[str]) -> str:
        return STALE + name

    def lasting_name(self, name: str, taken: Container[str]) -> str:
        names = (f"_kept-{count}-{name}" for count in itertools.count(1))
        return next(each for each in names if each not in taken)


MANAGER = ManagerNaming()
TRAINER = TrainerNaming()


def _committed(files: Mapping[str, Stat], commit_file: str) -> dict[str, Step]:
    """Return the torch files in a listing, and the folders that have a `commit_file`."""
    sizes = _sizes(files)
    found = {}
    for path, stat in files.items():
        name, _, inner = path.partition("/")
        if inner == ("" if ".pt" in name else commit_file):
            found[name] = Step(name, stat, sizes[name])
    return found


def _sizes(files: Mapping[str, Stat]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for path, stat in files.items():
        name = path.partition("/")[0]
        sizes[name] = sizes.get(name, 0) + stat.size
    return sizes


def _by_number(steps: Mapping[str, Step], pattern: re.Pattern[str]) -> dict[int, Step]:
    matches = filter(None, map(pattern.fullmatch, steps))
    # If a step is there as a file and as a folder, the folder comes last and so counts.
    in_order = sorted(matches, key=lambda match: (int(match[1]), -len(match[0])))
    return {int(match[1]): steps[match[0]] for match in in_order}
