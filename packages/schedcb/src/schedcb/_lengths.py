"""Checks lengths such as 100, "3ep" and "10%", and resolves them against the run's length."""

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
    """A length such as "10%" can't be resolved, because the run's length was not given."""

    def __init__(self, subject: str, needed: str) -> None:
        super().__init__(subject, needed)

    def __str__(self) -> str:
        subject, needed = self.args
        return (
            f"{subject} needs the {needed}, which is not known. Give the schedule total_steps=, "
            "give attach() two of total_steps=, epochs= and steps_per_epoch=, or give the trainer "
            "a limit on epochs or steps, and a data loader with a length."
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
        f"{name}={length!r} is not a length. Give a whole number, epochs such as '3ep', or a "
        "percentage of the run such as '10%'."
    )


@dataclass(frozen=True)
class RunLength:
    """How long a training run is. An unknown field is None."""

    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: Fraction | None = None

    @classmethod
    def of(
        cls, total_steps: int | None, epochs: int | None, steps_per_epoch: int | None
    ) -> "RunLength":
        """Check the numbers and derive the missing one. If two limits disagree, use the lower."""
        given = {"total_steps": total_steps, "epochs": epochs, "steps_per_epoch": steps_per_epoch}
        total, epochs, per_epoch = (
            None if value is None else whole_number(name, value, least=1)
            for name, value in given.items()
        )
        if per_epoch is None:
            return cls(total, epochs, Fraction(total, epochs) if total and epochs else None)
        if epochs:
            total = min(total or epochs * per_epoch, epochs * per_epoch)
        return cls(total, total and math.ceil(total / per_epoch), Fraction(per_epoch))

    def with_total(self, total_steps: int | None) -> "RunLength":
        """Override the trainer's estimate with the schedule's own `total_steps`."""
        if total_steps is None:
            return self
        epochs, per_epoch = self.epochs, self.steps_per_epoch
        if epochs and (per_epoch is None or _is_accumulated(per_epoch, total_steps / epochs)):
            return RunLength.of(total_steps, epochs, None)
        epochs = math.ceil(total_steps / per_epoch) if per_epoch else None
        return RunLength(total_steps, epochs, per_epoch)


def _is_accumulated(batches: Fraction, steps: float) -> bool:
    """Tell whether gradient accumulation could turn `batches` batches into `steps` steps."""
    return math.ceil(batches / math.ceil(batches / steps)) == steps


@dataclass(frozen=True)
class LengthResolver:
    """Turns lengths into step or epoch counts, for a schedule that runs from `start` to `end`."""

    run_length: RunLength
    interval: Interval
    start: int = 0
    end: int | None = None

    @property
    def span(self) -> int | None:
        """The schedule's length in intervals: the whole run, or its phase in a `SequentialLR`."""
        end = self._total if self.end is None else self.end
        return None if end is None else max(1, end - self.start)

    def phase(self, start: int, end: int | None) -> "LengthResolver":
        last = self.end if end is None else self.start + end
        return replace(self, start=self.start + start, end=last)

    def count(self, name: str, length: Any) -> Any:
        """Resolve `length` to a count. None means the whole span, and a number is left as it is."""
        if length is None:
            if self.span is None:
                raise self.unknown_length_error(f"The default {name}")
            return self.span
        if not isinstance(length, str) or not (match := _RELATIVE.fullmatch(length)):
            return length
        amount, subject = Fraction(match[1]), f"{name}={length!r}"
        if match[2] == "%":
            if self._total is None:
                raise self.unknown_length_error(subject)
            amount *= Fraction(self._total, 100)
        elif self.interval == "step":
            if self.run_length.steps_per_epoch is None:
                raise UnknownLengthError(subject, "number of steps in an epoch")
            amount *= self.run_length.steps_per_epoch
        return max(1, math.floor(amount + Fraction(1, 2))) if amount else 0

    def unknown_length_error(self, subject: str) -> UnknownLengthError:
        return UnknownLengthError(subject, f"run's total number of {self.interval}s")

    @property
    def _total(self) -> int | None:
        return self.run_length.total_steps if self.interval == "step" else self.run_length.epochs


# For a scheduler that is built only to check its arguments or to see which values it sets.
DUMMY_RUN_LENGTH = RunLength.of(None, 1000, 1000)
