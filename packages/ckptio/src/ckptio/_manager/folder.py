"""Read a manager's folder. Each step carries its own metadata, so there is no index."""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._format.formats import Format, identify
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io import jobs
from ckptio._manager.late_metrics import LateMetrics
from ckptio._manager.metadata import RECORD, NewerFormatError, StepMetadata
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.store import Stat, Store
from ckptio._training import shard_index
from ckptio._training.layout import Layout
from ckptio._training.sharded_layout import layout_named

STEP = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})(\.pt|)")
STALE_STEP = re.compile(rf"{STEP.pattern}\.stale(-[0-9]+)?")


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


class Folder:
    """The steps in one directory, local or behind a URL.

    Attributes:
        store: The directory.
        control: The subfolder for what processes tell each other: leases and late metrics.
        late_metrics: Those metrics.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.control = store, store.child(".ckptio")
        self.late_metrics = LateMetrics(self.control)
        self._metadata: dict[str, tuple[str, StepMetadata | None]] = {}  # With the file's version.

    def layout(self, name: str) -> Layout:
        return layout_named(self.store, name)

    def wait_for_writes(self) -> None:
        """Wait for the steps that any queue of this process is writing here."""
        jobs.wait_for(self.store.child("step-"), as_prefix=True)

    def steps(self) -> dict[int, Step]:
        """Return the committed steps, in order."""
        before = None
        # A listing is not atomic. It can miss both a new step and the one which that has replaced.
        while not (steps := _steps_among(files := self.store.list_files("step-"))):
            names = sorted(filter(STEP.fullmatch, self.store.list_names()))
            if not names or before == (before := (names, list(files))):
                break
        return steps

    def metadata(self, step: Step) -> StepMetadata | None:
        """Return what was saved with a step, or None if no manager wrote it. It is read once."""
        version, metadata = self._metadata.get(step.name, (None, None))
        if version != step.stat.version:
            metadata = read_metadata(self.layout(step.name))
            self._metadata[step.name] = step.stat.version, metadata
        return metadata

    def all_metadata(self, steps: Mapping[int, Step]) -> dict[int, StepMetadata]:
        """Return the metadata of those steps that have it, and are neither damaged nor gone."""
        found = {}
        for number, step in list(steps.items()):
            with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
                if metadata := self.metadata(step):
                    found[number] = metadata
        return found

    def describe(self, steps: Mapping[int, Step]) -> dict[int, StepMetadata]:
        """As `all_metadata`, with the metrics that were added later."""
        late = self.read_late_metrics()
        return {n: each.with_metrics(late.get(n)) for n, each in self.all_metadata(steps).items()}

    def read_late_metrics(self) -> dict[int, dict[str, float]]:
        return self.late_metrics.read(self.control.list_names())

    def remember(self, name: str, metadata: StepMetadata) -> Step:
        """Note the metadata of a step that was just committed, so that it need not be read."""
        stat = self.layout(name).commit_file().stat()
        self._metadata[name] = stat.version, metadata
        return Step(name, stat, stat.size)

    def forget(self, step: Step) -> None:
        self._metadata.pop(step.name, None)


def step_name(number: int, suffix: str) -> str:
    return f"step-{number:06d}{suffix}"


def committed_among(files: Mapping[str, Stat]) -> dict[str, Step]:
    """Return the files and the committed sharded folders in a listing, by name."""
    sizes, commits = dict[str, int](), {}
    for path, stat in files.items():
        name, _, inner = path.partition("/")
        sizes[name] = sizes.get(name, 0) + stat.size
        if inner == ("" if ".pt" in name else shard_index.NAME):
            commits[name] = stat
    return {name: Step(name, stat, sizes[name]) for name, stat in commits.items()}


def read_metadata(step: Layout) -> StepMetadata | None:
    """Return a step's metadata, or None if something other than a manager wrote the step."""

    def read() -> StepMetadata | None:
        with step.peek() as source:
            if identify(source) is not Format.ZIP:
                return None
            with open_archive(source) as reader:
                return metadata_in(reader)

    return retrying(read, on=ReplacedError)


def metadata_in(reader: Reader) -> StepMetadata | None:
    if (record := reader.records.get(RECORD)) is None:
        return None
    data = reader.read_alone(record)
    try:
        return StepMetadata.decode(data)
    except NewerFormatError as error:
        raise ValueError(f"{reader.name} is in {error}. Upgrade ckptio.") from None
    except ValueError as error:
        raise damaged(reader.name, "is not valid step metadata", RECORD) from error


def _steps_among(files: Mapping[str, Stat]) -> dict[int, Step]:
    committed = committed_among(files)
    matches = filter(None, map(STEP.fullmatch, committed))
    # If a step exists in both layouts, the folder comes last and is the one that counts.
    in_order = sorted(matches, key=lambda match: (int(match[1]), not match[2]))
    return {int(match[1]): committed[match[0]] for match in in_order}
