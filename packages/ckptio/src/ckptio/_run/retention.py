"""The policies for which steps a run keeps. They see only the steps' metadata, and do no I/O."""

import abc
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ckptio._step.metadata import StepMetadata

Steps: TypeAlias = Mapping[int, StepMetadata]


class Retention(abc.ABC):
    """A subclass gives the reasons for which steps stay, and the rest follows from those."""

    @property
    @abc.abstractmethod
    def keeps_all(self) -> bool:
        """Whether it never deletes a step."""

    @abc.abstractmethod
    def reasons(self, steps: Steps) -> dict[str, list[int]]:
        """Return the steps that are kept, by the reason for it. "last" ends with the newest."""

    def room_for_stale(self, steps: Collection[int]) -> int | None:
        """Return how many steps that were set aside may stay, or None for all."""
        return None

    def essential(self, steps: Steps) -> list[int]:
        """Return the steps that a mirror may not skip, in order."""
        reasons = self.reasons(steps)
        newest = reasons.pop("last")[-1:]
        return sorted(set(newest).union(*reasons.values()))

    def surplus(self, steps: Steps) -> list[int]:
        """Return the steps to delete, in order."""
        return sorted(set(steps).difference(*self.reasons(steps).values()))

    def relied_on(self, steps: Steps) -> set[int]:
        """Return the earlier steps that must be sound for the surplus to go, as the best is."""
        reasons = self.reasons(steps)
        chosen = {*reasons["best"], *reasons["last good"]} & steps.keys() - {max(steps)}
        others = {number: each for number, each in steps.items() if number not in chosen}
        return chosen if set(self.surplus(steps)) - set(self.surplus(others)) else set()

    def settled(self, steps: Steps) -> set[int]:
        """Return the steps that stay for good and have no other role. Later decisions skip them."""
        reasons = self.reasons(steps)
        for_good = reasons.pop("milestone", [])
        if self.keeps_all:
            for_good = reasons["last"]
            reasons["last"] = for_good[-1:]
        return set(for_good).difference(*reasons.values())


@dataclass(frozen=True, kw_only=True)
class LastAndBest(Retention):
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

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None

    def settings(self) -> dict[str, Any]:
        """Return the fields that are not at their default, as JSON can hold them."""
        defaults = vars(LastAndBest())
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        return {k: int(v) if isinstance(v, numbers.Integral) else v for k, v in changed.items()}

    def ranked(self, steps: Steps) -> list[int]:
        """Return the steps that have a score, best first. A tie goes to the earlier step."""
        if self.monitor is None:
            return []
        sign = 1 if self.mode == "min" else -1
        scores = []
        for step, each in steps.items():
            score = each.metrics.get(self.monitor, math.nan)
            if math.isfinite(score) and not each.nan_weights:
                scores.append((sign * score, step))
        return [step for _, step in sorted(scores)]

    def reasons(self, steps: Steps) -> dict[str, list[int]]:
        in_order = sorted(steps)
        every = self.milestone_steps
        return {
            "last": in_order[-(self.keep_last or 0) :],
            "best": self.ranked(steps)[: self.keep_best] if self.keep_best else [],
            "milestone": [n for n in in_order if steps[n].milestone or (every and n % every == 0)],
            "last good": _kept_for_nan(steps),
            "dropped entry": [
                n for each in steps.values() for n in each.kept_for_entries if n in steps
            ],
        }


@dataclass(frozen=True)
class TotalLimit(Retention):
    """The Trainer's `save_total_limit`, in which the newest and the best step count.

    The last good step stays beside those. A folder that still lacks the newest step keeps all.
    """

    limit: int | None
    newest: int
    best: int | None

    @property
    def keeps_all(self) -> bool:
        return not self.limit or self.limit < 0

    def reasons(self, steps: Steps) -> dict[str, list[int]]:
        protected = {self.newest, self.best} & steps.keys()
        others = sorted(steps.keys() - protected)
        if self._is_limited(steps):
            excess = len(steps) - (self.limit or 0)
            others = others[max(excess, 0) :]
        return {
            "last": [*others, self.newest],
            "best": [] if self.best is None else [self.best],
            "last good": _kept_for_nan({n: each for n, each in steps.items() if n <= self.newest}),
        }

    def room_for_stale(self, steps: Collection[int]) -> int | None:
        return max((self.limit or 0) - len(steps), 0) if self._is_limited(steps) else None

    def essential(self, steps: Steps) -> list[int]:
        # A folder of the stock Trainer has no revision, as it has no manifest to check a copy by.
        return [n for n in super().essential(steps) if n in steps and steps[n].revision]

    def _is_limited(self, steps: Collection[int]) -> bool:
        return self.newest in steps and not self.keeps_all


def last_good(steps: Steps) -> int | None:
    """Return the newest step whose weights have not gone NaN."""
    return next((step for step in sorted(steps, reverse=True) if not steps[step].nan_weights), None)


def _kept_for_nan(steps: Steps) -> list[int]:
    """Return the step to go back to, if the newest has gone NaN."""
    good = last_good(steps)
    return [] if good is None or good == max(steps) else [good]


def require_count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)
