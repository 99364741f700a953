"""The policy for when a save or a milestone is due. It is told the time, and does no I/O."""

import dataclasses
import datetime
import numbers
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ckptio._run.retention import require_count
from ckptio._step.metadata import StepMetadata

Every: TypeAlias = int | str | datetime.timedelta | None

_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
_TERM = re.compile(rf"{_NUMBER}\s*([A-Za-z]+)\s*")
_SHARE = re.compile(rf"{_NUMBER}\s*%")
_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}


class Interval(NamedTuple):
    """A number of steps, a duration, or a share of the run's time. At most one is not 0."""

    steps: int = 0
    seconds: float = 0
    share: float = 0


class Cadence:
    """When to save, by `save_every`, and which saves are milestones, by `keep_every`.

    A number of steps is reached at each of its multiples, or at the first step past one.
    """

    def __init__(self, save_every: Every, keep_every: Every, now: float) -> None:
        self.saves = _parse("save_every", save_every, "'10min' or '2%'")
        self.milestones = _parse("keep_every", keep_every, "'2h'")
        if self.milestones.share:
            raise ValueError(f"keep_every takes steps or a duration, got {keep_every!r}.")
        self.uses_clock = bool(self.saves.seconds or self.saves.share or self.milestones.seconds)
        self._periods = [each.steps for each in (self.saves, self.milestones) if each.steps]
        self.restart(None, now)

    def restart(self, step: int | None, now: float, cost: float = 0) -> None:
        """Count from a step that was just restored, or that has taken `cost` seconds to save."""
        self._before = self._asked = step
        rest = cost / self.saves.share - cost if self.saves.share else self.saves.seconds
        self._next_save = now + rest

    def is_due_at(self, step: int) -> bool:
        """Tell whether a number of steps has been reached since the last other step."""
        if step != self._asked:
            self._before = self._asked
            self._asked = step
        before = step - 1 if self._before is None else self._before
        return any(step // period > before // period for period in self._periods)

    def is_time_to_save(self, now: float, is_writing: Callable[[], bool]) -> bool:
        if self.saves.share:  # During a write, the next save would cost the wait for it as well.
            return now >= self._next_save and not is_writing()
        return bool(self.saves.seconds) and now >= self._next_save

    def is_time_for_milestone(self, latest: StepMetadata, wall_time: float) -> bool:
        seconds = self.milestones.seconds
        clock = latest.milestone_clock
        return bool(seconds and clock) and wall_time - clock >= seconds

    def marked(self, new: StepMetadata, step: int, previous: int, wall_time: float) -> StepMetadata:
        """Make `step` a milestone if one is due. `new` has the clock of the `previous` step."""
        period = self.milestones.steps
        is_due = self.is_time_for_milestone(new, wall_time) or bool(
            period and (step % period == 0 or step // period > previous // period)
        )
        # An earlier save's clock may have been ahead.
        clock = wall_time if is_due else min(new.milestone_clock or wall_time, wall_time)
        return dataclasses.replace(
            new,
            milestone=new.milestone or is_due,
            milestone_clock=clock if self.milestones.seconds else 0,
        )


def _parse(name: str, value: Every, examples: str) -> Interval:
    interval = None
    if value is None:
        return Interval()
    if isinstance(value, numbers.Integral):
        return Interval(steps=require_count(name, value, least=1))
    if isinstance(value, datetime.timedelta):
        interval = Interval(seconds=max(value.total_seconds(), 0))
    elif isinstance(value, str):
        interval = _parse_text(value.strip())
    if interval is None or not any(interval) or interval.share >= 1:
        kind = ValueError if isinstance(value, str | datetime.timedelta) else TypeError
        raise kind(
            f"{name} must be a positive number of steps, a timedelta, or text such as {examples}; "
            f"got {value!r:.60}."
        )
    return interval


def _parse_text(text: str) -> Interval | None:
    if len(text) > 100:
        return None
    if text.isdecimal():  # As a command line gives it.
        return Interval(steps=int(text))
    if share := _SHARE.fullmatch(text):
        return Interval(share=float(share[1]) / 100)
    # "10M" may mean ten million steps, so it is no duration.
    terms = [(n, unit if unit == "M" else unit.lower()) for n, unit in _TERM.findall(text)]
    if _TERM.sub("", text) or any(unit not in _SECONDS_IN for _, unit in terms):
        return None
    return Interval(seconds=sum(float(number) * _SECONDS_IN[unit] for number, unit in terms))
