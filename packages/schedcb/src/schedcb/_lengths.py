"""Lengths as a count, "3ep" or "10%", and the extent of the run that gives them a meaning."""

import math
import operator
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

Interval = Literal["step", "epoch"]
Length = int | str

_RELATIVE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ep|%)\s*")


class UnknownLengthError(ValueError):
    """A length depends on something that nobody has told about the run."""

    def __init__(self, subject: str, needed: str) -> None:
        super().__init__(subject, needed)

    def __str__(self) -> str:
        subject, needed = self.args
        return (
            f"{subject} needs the {needed}, which is not known. Give the schedule total_steps=, "
            "give attach() two of total_steps=, epochs= and steps_per_epoch=, or give the trainer "
            "a limit and data with a length."
        )


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def checked_length(name: str, length: Any, *, least: int = 0) -> Length:
    """Return `length` as an int or a well-formed string."""
    if isinstance(length, float) and length.is_integer() and length != 1:  # 1.0 may mean "100%".
        length = int(length)
    if not isinstance(length, str | float):
        return whole_number(name, length, least=least)
    if isinstance(length, str) and (match := _RELATIVE.fullmatch(length)):
        whole_number(name, math.ceil(Fraction(match[1])), least=least)
        return length
    raise ValueError(
        f"{name}={length!r} is not a length. Give a whole number, epochs such as '3ep', or a share "
        "of the run such as '10%'."
    )


@dataclass(frozen=True)
class Extent:
    """How long a run is. What is not known is None."""

    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: Fraction | None = None

    @classmethod
    def of(
        cls, total_steps: int | None, epochs: int | None, steps_per_epoch: int | None
    ) -> "Extent":
        """Check the figures and work out the missing one. Of two limits, the first met counts."""
        given = {"total_steps": total_steps, "epochs": epochs, "steps_per_epoch": steps_per_epoch}
        total, epochs, each = (
            None if value is None else whole_number(name, value, least=1)
            for name, value in given.items()
        )
        if each is None:
            return cls(total, epochs, Fraction(total, epochs) if total and epochs else None)
        if epochs:
            total = min(total or epochs * each, epochs * each)
        return cls(total, total and math.ceil(total / each), Fraction(each))

    def with_total(self, total_steps: int | None) -> "Extent":
        """Put the schedule's own `total_steps` in place of the trainer's estimate."""
        if total_steps is None:
            return self
        each = self.steps_per_epoch
        if self.epochs and (each is None or _is_accumulated(each, total_steps / self.epochs)):
            return Extent.of(total_steps, self.epochs, None)
        return Extent(total_steps, (each and math.ceil(total_steps / each)) or None, each)


def _is_accumulated(batches: Fraction, steps: float) -> bool:
    """Tell whether some number of batches to a step gives an epoch just so many steps."""
    return math.ceil(batches / math.ceil(batches / steps)) == steps


@dataclass(frozen=True)
class Ruler:
    """Turns lengths into counts of `interval`, for a schedule that runs from `start` to `end`."""

    extent: Extent
    interval: Interval
    start: int = 0
    end: int | None = None

    @property
    def span(self) -> int | None:
        """The intervals that the schedule has: the whole run, or its phase in a `SequentialLR`."""
        end = self._total if self.end is None else self.end
        return None if end is None else max(1, end - self.start)

    def phase(self, start: int, end: int | None) -> "Ruler":
        last = self.end if end is None else self.start + end
        return replace(self, start=self.start + start, end=last)

    def count(self, name: str, length: Any) -> Any:
        """Resolve a string, or None for the whole span. A number is left as it is."""
        if length is None:
            if self.span is None:
                raise self.unknown(f"The default {name}")
            return self.span
        if not isinstance(length, str) or not (match := _RELATIVE.fullmatch(length)):
            return length
        amount, subject = Fraction(match[1]), f"{name}={length!r}"
        if match[2] == "%":
            if self._total is None:
                raise self.unknown(subject)
            amount *= Fraction(self._total, 100)
        elif self.interval == "step":
            if self.extent.steps_per_epoch is None:
                raise UnknownLengthError(subject, "number of steps in an epoch")
            amount *= self.extent.steps_per_epoch
        return max(1, math.floor(amount + Fraction(1, 2))) if amount else 0

    def unknown(self, subject: str) -> UnknownLengthError:
        return UnknownLengthError(subject, f"run's total number of {self.interval}s")

    @property
    def _total(self) -> int | None:
        return self.extent.total_steps if self.interval == "step" else self.extent.epochs


# Stands in for the real extent where a scheduler is built only to be looked at.
TRIAL_EXTENT = Extent.of(None, 1000, 1000)
