"""The policy for which steps a manager keeps. It sees only their metrics, and does no I/O."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

MetricsByStep: TypeAlias = Mapping[int, Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The last `keep_last` steps, and the `keep_best` best by the metric `monitor`."""

    keep_last: int | None
    keep_best: int
    monitor: str | None
    mode: str

    def __post_init__(self) -> None:
        if self.keep_last is not None:
            require_count("keep_last", self.keep_last, least=1)
        require_count("keep_best", self.keep_best, least=0)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {self.mode!r}.")
        if self.keep_best and self.monitor is None:
            raise ValueError("keep_best needs monitor=, the name of the metric to rank by.")

    def ranked(self, steps: MetricsByStep) -> list[int]:
        """Return the steps that have a score, best first. A tie goes to the earlier step."""
        if self.monitor is None:
            return []
        sign = 1 if self.mode == "min" else -1
        scores = ((metrics.get(self.monitor, math.nan), step) for step, metrics in steps.items())
        ranking = sorted((sign * score, step) for score, step in scores if not math.isnan(score))
        return [step for _, step in ranking]

    def surplus(self, steps: MetricsByStep) -> list[int]:
        """Return the steps to delete."""
        if self.keep_last is None:
            return []
        best = set(self.ranked(steps)[: self.keep_best])
        return [step for step in sorted(steps)[: -self.keep_last] if step not in best]


def require_count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)
