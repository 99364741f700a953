"""`RunFolder`: read a run's folder. Each step carries its own metadata, so there is no index."""

from collections.abc import Mapping

from ckptio._base.errors import CorruptCheckpointError
from ckptio._io import jobs
from ckptio._run.journal import Journal
from ckptio._run.late_metrics import LateMetrics
from ckptio._run.naming import Naming, Step
from ckptio._run.retention import LastAndBest, Retention
from ckptio._step.layout import Layout
from ckptio._step.metadata import StepMetadata
from ckptio._storage.store import Store

_KEEP_ALL = LastAndBest(keep_last=None)


class RunFolder:
    """The steps in one directory, local or behind a URL.

    Attributes:
        store: The directory.
        naming: What its steps are called, and their layouts.
        retention: Which steps its writer keeps.
        control: The subfolder for what processes tell each other: leases and late metrics.
        late_metrics: Those metrics.
        journal: The witnesses of its steps, and the verdicts on its resumes.
        damaged: The steps that have failed a check in this process.
    """

    def __init__(self, store: Store, naming: Naming, retention: Retention = _KEEP_ALL) -> None:
        self.store = store
        self.naming = naming
        self.retention = retention
        self.control = store.child(naming.control)
        self.late_metrics = LateMetrics(self.control)
        self.journal = Journal(self.control)
        self.damaged: set[Step] = set()
        self._metadata: dict[str, tuple[str, StepMetadata | None]] = {}  # With the file's version.

    def layout(self, name: str) -> Layout:
        return self.naming.layout(self.store, name)

    def wait_for_writes(self) -> None:
        """Wait for the steps that any queue of this process is writing here."""
        jobs.wait_for(self.store.child(self.naming.prefix), as_prefix=True)

    def steps(self) -> dict[int, Step]:
        """Return the committed steps, in order."""
        return self.naming.steps(self.store)

    def stale_steps(self) -> list[tuple[int, str]]:
        """Return the number and name of each step that was set aside, in order."""
        matches = filter(None, map(self.naming.stale.fullmatch, self.store.list_names()))
        return sorted((int(match[1]), match[0]) for match in matches)

    def require_none_from(self, number: int) -> None:
        """Refuse a new run, whose steps from `number` on would replace another run's."""
        newest = max(self.steps(), default=-1)
        if newest >= number:
            raise FileExistsError(
                f"{self.store} already holds {self.naming.label.format(newest)}. "
                f"{self.naming.how_to_resume} to go on from it, or give a new run a new folder."
            )

    def metadata(self, step: Step) -> StepMetadata | None:
        """Return what was saved with a step, or None if no manager wrote it. It is read once."""
        version, metadata = self._metadata.get(step.name, (None, None))
        if version != step.stat.version:
            metadata = self.layout(step.name).metadata()
            self._metadata[step.name] = step.stat.version, metadata
        return metadata

    def all_metadata(self, steps: Mapping[int, Step]) -> dict[int, StepMetadata]:
        """Return the metadata of those steps that have it, and are neither damaged nor gone."""
        found = {}
        steps = dict(steps)
        for number, step in steps.items():
            try:
                if metadata := self.metadata(step):
                    found[number] = metadata
            except CorruptCheckpointError:
                self.damaged.add(step)
            except FileNotFoundError:
                continue
        return {number: each for number, each in found.items() if steps[number] not in self.damaged}

    def describe(self, steps: Mapping[int, Step]) -> dict[int, StepMetadata]:
        """As `all_metadata`, with the metrics that were added later."""
        return self.with_late_metrics(self.all_metadata(steps))

    def with_late_metrics(self, steps: Mapping[int, StepMetadata]) -> dict[int, StepMetadata]:
        late = self.read_late_metrics()
        return {number: each.with_metrics(late.get(number)) for number, each in steps.items()}

    def read_late_metrics(self) -> dict[int, dict[str, float]]:
        return self.late_metrics.read(self.control.list_names())

    def remember(self, name: str, metadata: StepMetadata) -> Step:
        """Note the metadata of a step that was just committed, so that it need not be read."""
        stat = self.layout(name).commit_file().stat()
        self._metadata[name] = stat.version, metadata
        return Step(name, stat, stat.size)

    def forget(self, step: Step) -> None:
        self._metadata.pop(step.name, None)
        self.damaged.discard(step)
