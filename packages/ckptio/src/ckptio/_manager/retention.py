"""The policy for which steps a manager keeps. It sees only their metadata, and does no I/O."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ckptio._manager.metadata import StepMetadata

Steps: TypeAlias = Mapping[int, StepMetadata]


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The last `keep_last` steps, the `keep_best` best, the milestones, and the last good step."""

    keep_last: int | None = 3
    keep_best: int = 0
    monitor: str | None = None
    mode: str = "min"
    milestone_steps: int | None = None

    def __post_init__(self) -> None:
        if self.keep_last is not None:
            require_count("keep_last", self.keep_last, least=1)
        require_count("keep_best", self.keep_best, least=0)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {self.mode!r}.")
        if self.keep_best and self.monitor is None:
            raise ValueError("keep_best needs monitor=, the name of the metric to rank by.")

    def settings(self) -> dict[str, Any]:
        """Return the fields that are not at their default, as JSON can hold them."""
        defaults = vars(Retention())
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        return {k: int(v) if isinstance(v, numbers.Integral) else v for k, v in changed.items()}

    def ranked(self, steps: Steps) -> list[int]:
        """Return the steps that have a score, best first. A tie goes to the earlier step."""
        if self.monitor is None:
            return []
        sign = 1 if self.mode == "min" else -1
        scores = [
            (sign * score, step)
            for step, each in steps.items()
            if not (
                math.isnan(score := each.metrics.get(self.monitor, math.nan)) or each.nan_weights
            )
        ]
        return [step for _, step in sorted(scores)]

    def reasons(self, steps: Steps) -> dict[str, list[int]]:
        """Return the steps that are kept, by the reason for it."""
        in_order, every = sorted(steps), self.milestone_steps
        # A metric may be NaN in a healthy run, so the last step with good weights stays as well.
        good_weights = next((n for n in reversed(in_order) if not steps[n].nan_weights), None)
        good = {last_good(steps), good_weights} - set(in_order[-1:])
        return {
            "last": in_order[-(self.keep_last or 0) :],
            "best": self.ranked(steps)[: self.keep_best] if self.keep_best else [],
            "milestone": [n for n in in_order if steps[n].milestone or (every and n % every == 0)],
            "last good": [step for step in good if step is not None],
        }

    def essential(self, steps: Steps) -> list[int]:
        """Return the steps that a mirror may not skip, in order."""
        reasons = self.reasons(steps)
        return sorted(set().union(reasons.pop("last")[-1:], *reasons.values()))

    def surplus(self, steps: Steps) -> list[int]:
        """Return the steps to delete, in order."""
        return sorted(set(steps).difference(*self.reasons(steps).values()))

    def settled(self, steps: Steps) -> set[int]:
        """Return the milestones that have no other role. Later decisions can leave them out."""
        reasons = self.reasons(steps)
        return set(reasons.pop("milestone")).difference(*reasons.values())


def last_good(steps: Steps) -> int | None:
    """Return the newest step in which nothing is NaN."""
    return next((step for step in sorted(steps, reverse=True) if not steps[step].nan_in), None)


def require_count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)
