"""Checks lengths such as 100, "3ep", "10%" and "2B tokens", and resolves them to counts."""

import contextlib
import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

from schedcb._values import count, number, whole_number

Interval = Literal["step", "epoch"]
# Floats are in these types because a config file's 1e4 is one, and LightningCLI checks types.
Count = int | float
Length = int | float | str

_AMOUNT = r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d\d?)?)\s*"
_RELATIVE = re.compile(rf"{_AMOUNT}(ep|epochs?|steps?|%)\s*", re.IGNORECASE)
_TOKENS = re.compile(rf"{_AMOUNT}([KMBT]?)\s*tokens?\s*", re.IGNORECASE)
_SCALES = {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3, "": 1}
_STEPS = " steps"
_UNITS = {"e": "ep", "s": _STEPS, "%": "%"}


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


def checked_length(name: str, length: Any, *, least: int = 0) -> Length:
    """Return `length` as an int, or as a string in one spelling, such as "3ep" or "2B tokens"."""
    if (amount := tokens_in(length)) is not None:
        tokens = whole_number(name, float(amount), least=least)
        suffix = next(each for each, scale in _SCALES.items() if tokens % scale == 0)
        return f"{tokens // _SCALES[suffix]}{suffix} tokens" if tokens else 0
    if isinstance(length, str) and (match := _RELATIVE.fullmatch(length)):
        amount = Fraction(match[1])
        unit = _UNITS[match[2][0].lower()]
        is_whole = amount.denominator == 1
        whole_number(name, float(amount) if unit == _STEPS else math.ceil(amount), least=least)
        return f"{amount if is_whole else float(amount)}{unit}"
    with contextlib.suppress(TypeError):
        length = number(name, length)
    if isinstance(length, float) and length.is_integer() and length != 1:  # 1.0 may mean "100%".
        length = int(length)
    if not isinstance(length, str | float):
        return whole_number(name, length, least=least)
    raise ValueError(
        f"{name}={length!r} is not a length. Give a whole number, epochs such as '3ep', steps such "
        "as '500 steps', tokens such as '2B tokens', or a percentage of the run such as '10%'."
    )


def checked_total(length: Any) -> Length:
    """Return a run's total length, which is a number of steps or of tokens."""
    if tokens_in(length) is not None:
        return checked_length("total_steps", length, least=1)
    return whole_number("total_steps", in_steps(length), least=1)


def tokens_in(length: Any) -> Fraction | None:
    """Return the number in a length such as "2B tokens", or None for any other length."""
    match = _TOKENS.fullmatch(length) if isinstance(length, str) else None
    return Fraction(match[1]) * _SCALES[match[2].upper()] if match else None


def tokens_to_steps(name: str, length: Any, tokens_per_step: int | None) -> Any:
    """Return the optimizer steps in a length of tokens. Any other length is left as it is."""
    tokens = tokens_in(length)
    if tokens is None:
        return length
    if tokens_per_step is None:
        raise ValueError(
            f"{name}={length!r} needs the number of tokens in an optimizer step, over all ranks "
            "and accumulated batches. Give the schedule tokens_per_step=."
        )
    return max(1, nearest(tokens / tokens_per_step))


def nearest(amount: Fraction) -> int:
    return math.floor(amount + Fraction(1, 2))


def in_steps(length: Any) -> Any:
    """Drop the unit of "500 steps", for an argument whose plain number counts steps."""
    match = _RELATIVE.fullmatch(length) if isinstance(length, str) else None
    return count("steps", match[1]) if match and match[2][0].lower() == "s" else length


@dataclass(frozen=True)
class RunLength:
    """How long a training run is. An unknown field is None.

    Attributes:
        total_steps: Its optimizer steps.
        epochs: Its epochs.
        steps_per_epoch: The steps in each epoch after the `first_epochs`.
        first_epochs: The steps in each of the first epochs, if gradient accumulation varies.
        ends_by_steps: Whether a limit on steps ends it, whatever the batch size.
    """

    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: Fraction | None = None
    first_epochs: tuple[int, ...] = ()
    ends_by_steps: bool = False

    @classmethod
    def of(
        cls,
        total_steps: int | None,
        epochs: int | None,
        steps_per_epoch: int | None,
        first_epochs: tuple[int, ...] = (),
    ) -> "RunLength":
        """Check the numbers and derive the missing one. If two limits disagree, use the lower."""
        given = {"total_steps": total_steps, "epochs": epochs, "steps_per_epoch": steps_per_epoch}
        total, epochs, per_epoch = (
            None if value is None else whole_number(name, value, least=1)
            for name, value in given.items()
        )
        if per_epoch is None:
            return cls(total, epochs, Fraction(total, epochs) if total and epochs else None)
        run = cls(None, None, Fraction(per_epoch), first_epochs)
        if epochs and (total is None or run.steps_in(epochs) <= total):
            return replace(run, total_steps=int(run.steps_in(epochs)), epochs=epochs)
        return replace(run._limited_to(total), ends_by_steps=True) if total else run

    def steps_in(self, epochs: int | Fraction) -> Fraction:
        """Return the steps that the first `epochs` take."""
        assert self.steps_per_epoch is not None
        whole = min(int(epochs), len(self.first_epochs))
        next_length = (*map(Fraction, self.first_epochs), self.steps_per_epoch)[whole]
        return sum(self.first_epochs[:whole]) + Fraction(epochs - whole) * next_length

    def locate(self, steps: int) -> tuple[int, Fraction]:
        """Return the whole epochs in `steps`, and the steps that are left over."""
        assert self.steps_per_epoch is not None
        for epoch, length in enumerate(self.first_epochs):
            if steps < length:
                return epoch, Fraction(steps)
            steps -= length
        later, rest = divmod(steps, self.steps_per_epoch)
        return len(self.first_epochs) + later, rest

    def same_place(self, steps: int, other: "RunLength") -> int:
        """Return this run's step for a step of `other`: the same epoch, and as far into it."""
        epochs, rest = other.locate(steps)
        return max(0, round(min(self.steps_in(epochs) + rest, self.steps_in(epochs + 1) - 1)))

    def with_total(self, total_steps: int | None) -> "RunLength":
        """Override the trainer's estimate with the schedule's own `total_steps`."""
        if total_steps is None:
            return self
        epochs = self.epochs
        per_epoch = self.steps_per_epoch
        if total_steps == self.total_steps and self.first_epochs:
            return self
        if epochs and (per_epoch is None or _is_accumulated(per_epoch, total_steps / epochs)):
            return RunLength(
                total_steps, epochs, Fraction(total_steps, epochs), (), self.ends_by_steps
            )
        return self._limited_to(total_steps) if per_epoch else RunLength(total_steps)

    def _limited_to(self, total_steps: int) -> "RunLength":
        epochs, rest = self.locate(total_steps)
        return replace(self, total_steps=total_steps, epochs=epochs + bool(rest))


def _is_accumulated(batches: Fraction, steps: float) -> bool:
    """Tell whether gradient accumulation could turn `batches` batches into `steps` steps."""
    return math.ceil(batches / math.ceil(batches / steps)) == steps


@dataclass(frozen=True)
class LengthResolver:
    """Turns lengths into step or epoch counts, for a schedule that runs from `start` to `end`."""

    run_length: RunLength
    interval: Interval
    tokens_per_step: int | None = None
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
        subject = f"{name}={length!r}"
        if tokens_in(length) is not None:
            length = f"{tokens_to_steps(name, length, self.tokens_per_step)}{_STEPS}"
        match = _RELATIVE.fullmatch(length) if isinstance(length, str) else None
        if match is None:
            return length
        amount = Fraction(match[1])
        if match[2] == "%":
            if self._total is None:
                raise self.unknown_length_error(subject)
            amount *= Fraction(self._total, 100)
        elif (match[2] == "ep") != (self.interval == "epoch"):
            amount = self._in_other_unit(subject, amount)
        return max(1, nearest(amount)) if amount else 0

    def unknown_length_error(self, subject: str) -> UnknownLengthError:
        return UnknownLengthError(subject, f"run's total number of {self.interval}s")

    def _in_other_unit(self, subject: str, amount: Fraction) -> Fraction:
        if self.run_length.steps_per_epoch is None:
            raise UnknownLengthError(subject, "number of steps in an epoch")
        if self.interval == "step":
            return self.run_length.steps_in(amount)
        epochs, rest = self.run_length.locate(int(amount))
        if rest:
            raise ValueError(
                f"{subject} ends inside an epoch, and the schedule steps once per epoch. Give it "
                "interval='step', or a length in epochs."
            )
        return Fraction(epochs)

    @property
    def _total(self) -> int | None:
        return self.run_length.total_steps if self.interval == "step" else self.run_length.epochs


# For a scheduler that is built only to check its arguments or to see which values it sets.
DUMMY_RUN_LENGTH = RunLength.of(None, 1_000_000, 1)
