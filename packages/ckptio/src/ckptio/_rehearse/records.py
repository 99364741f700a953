"""What the command asks of one run of the script, and what that run reports."""

import enum
import pickle
from dataclasses import dataclass, field
from pathlib import Path


class Kind(enum.Enum):
    """What a value is, as far as that decides whether it must be saved; the weightiest first."""

    STATE = enum.auto()  # A part of some object's state_dict.
    WEIGHTS = enum.auto()  # A tensor in the shape of the model's weights.
    GENERATOR = enum.auto()
    LOADER = enum.auto()  # One whose position is not saved.
    INTEGER = enum.auto()
    TENSOR = enum.auto()
    OTHER = enum.auto()
    SAVED = enum.auto()  # Another name for a tensor that the checkpoint holds.


@dataclass(frozen=True)
class Value:
    """A fingerprint. Two are equal if their digests are.

    Attributes:
        digest: A checksum of the value.
        text: The value as a message shows it; empty if it is too large for that.
        kind: What it is.
        owner: The name of what would have to be in the state for this value to be saved.
        is_owner_saved: Whether that is in the state already.
    """

    digest: int
    text: str = field(default="", compare=False)
    kind: Kind = field(default=Kind.OTHER, compare=False)
    owner: str = field(default="", compare=False)
    is_owner_saved: bool = field(default=False, compare=False)


Values = dict[str, Value]


@dataclass(frozen=True)
class Call:
    """A call of `save` or `restore`, and the script's values just after it.

    Attributes:
        folder: The manager's folder, as the script named it.
        step: The step that was saved or restored; None if `restore` found none.
        variables: What is reachable from the script's variables.
        saved: What `save` wrote; empty for `restore`.
        weights: A checksum of the weights among that, if there are any.
    """

    folder: str
    step: int | None
    variables: Values
    saved: Values = field(default_factory=dict)
    weights: int | None = None


@dataclass(frozen=True)
class Plan:
    """The instructions for one run.

    Attributes:
        checkpoints: The folder that holds the stand-ins for the managers' folders.
        report: The file for the run's `Report`.
        steps: Kill the run once it has saved this many different steps.
        saves: Kill the run after this many saves, not counting those of the restored step.
        resumes: Whether the run should find a checkpoint.
    """

    checkpoints: Path
    report: Path
    steps: int | None = None
    saves: int | None = None
    resumes: bool = False


@dataclass
class Report:
    """What a run has done so far.

    Attributes:
        restores: The calls of `restore` before the first save.
        saves: The calls of `save`, apart from `repeats`.
        repeats: The saves of the very step that was restored.
        ranks: The size of the script's process group.
    """

    restores: list[Call] = field(default_factory=list)
    saves: list[Call] = field(default_factory=list)
    repeats: list[Call] = field(default_factory=list)
    ranks: int = 1

    @property
    def restored(self) -> Call | None:
        """The last `restore` that found a checkpoint."""
        return next((call for call in reversed(self.restores) if call.step is not None), None)

    @staticmethod
    def read(path: Path) -> "Report":
        return pickle.loads(path.read_bytes()) if path.exists() else Report()


def kill_marker(plan: Plan) -> Path:
    """Return the file by which a run says that it ends on purpose."""
    return plan.report.with_suffix(".killed")


def differing(expected: Values, found: Values) -> list[str]:
    """Return the names in `expected` that have another value in `found`, or none."""
    return [name for name, value in expected.items() if found.get(name) != value]
