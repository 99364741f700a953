"""`StepMetadata`: what a manager stores in a step, beside the state."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from ckptio._base.errors import damaged
from ckptio._format.zip.reader import Reader

RECORD = "ckptio/manager.json"
# A reader of format 1 would miss the frozen parameters.
_PLAIN_FORMAT = 1
_FROZEN_FORMAT = 2


@dataclasses.dataclass(frozen=True)
class StepMetadata:
    """The manager deletes only steps that have this. A field at its default is not stored.

    Attributes:
        metrics: As given to `save`.
        nan_weights: Whether the weights have gone NaN.
        milestone: Whether the step is kept for good.
        milestone_clock: With a duration for `keep_every`, the Unix time from which it counts.
        went_back_to: The steps that a run with a mirror has gone back to so far, in turn.
        nan_retry_from: The steps that the run has gone back to because its weights went NaN.
        kept_for_entries: The earlier steps that have an entry which the run has dropped since.
        revision: Tells two saves of one step apart. A manager counts the saves that it replaces.
        witness: The token in the names of its witnesses.
        frozen: The shared file that holds its frozen parameters.
        retention: The settings for which steps to keep, where they are not the defaults.
    """

    metrics: dict[str, float]
    nan_weights: bool = False
    milestone: bool = False
    milestone_clock: float = 0.0
    went_back_to: tuple[int, ...] = ()
    nan_retry_from: tuple[int, ...] = ()
    kept_for_entries: tuple[int, ...] = ()
    revision: int = 0
    witness: str = ""
    frozen: str = ""
    retention: dict[str, Any] = dataclasses.field(default_factory=dict)

    def with_metrics(self, more: Mapping[str, float] | None) -> "StepMetadata":
        return dataclasses.replace(self, metrics={**self.metrics, **more}) if more else self

    def is_same_save(self, other: "StepMetadata | None") -> bool:
        """Tell whether a step of the same number in another folder is a copy of this one."""
        own = self.went_back_to, self.revision
        return other is not None and own == (other.went_back_to, other.revision)

    def is_abandoned(self, step: int, went_back_to: tuple[int, ...]) -> bool:
        """Tell whether a run with that history has gone back past this step since it was saved."""
        return any(step > each for each in went_back_to[len(self.went_back_to) :])

    def encode(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value}
        version = _FROZEN_FORMAT if self.frozen else _PLAIN_FORMAT
        return json.dumps({"format": version, **fields, "metrics": as_json(self.metrics)}).encode()

    @classmethod
    def read(cls, reader: Reader) -> "StepMetadata | None":
        """Return an archive's metadata, or None if something other than a manager wrote it."""
        record = reader.records.get(RECORD)
        if record is None:
            return None
        data = reader.read_alone(record)
        try:
            return cls.decode(data)
        except NewerFormatError as error:
            raise ValueError(f"{reader.name} is in {error}. Upgrade ckptio.") from None
        except ValueError as error:
            raise damaged(reader.name, "is not valid step metadata", RECORD) from error

    @classmethod
    def decode(cls, data: bytes) -> "StepMetadata":
        """Raise `ValueError` if `data` is not valid, and `NewerFormatError` if it is too new."""
        try:
            fields = json.loads(data)
            version = fields["format"]
            if version > _FROZEN_FORMAT:
                raise NewerFormatError(
                    f"manager format {version}, and this ckptio reads up to {_FROZEN_FORMAT}"
                )
            fields["metrics"] = {name: float(value) for name, value in fields["metrics"].items()}
            defaults = vars(cls({}))
            return cls(**{k: type(v)(fields[k]) for k, v in defaults.items() if k in fields})
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError("not a step's metadata") from error


def as_numbers(metrics: Mapping[str, SupportsFloat]) -> dict[str, float]:
    return {name: _as_number(name, value) for name, value in metrics.items()}


def _as_number(name: object, value: Any) -> float:
    if isinstance(name, str) and not isinstance(value, (str, bytes)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    raise TypeError(f"Metrics map names to single numbers, got {name!r}: {value!r:.60}.")


def as_json(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so those become the strings that `float` reads."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


class NewerFormatError(Exception):
    """A later release has written the step."""
