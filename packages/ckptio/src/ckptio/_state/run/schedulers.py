"""What can be told of a scheduler from outside: its position, and how it was built."""

import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptio._base.torch_compat import SCHEDULER_BOOKKEEPING, SCHEDULER_MEMBERS
from ckptio._state.run.data import as_numbers, data_in
from ckptio._state.searching import closure_of

# What changes in torch's own schedulers as they step.
_PROGRESS = {
    "T_cur",
    "T_i",
    "best",
    "cooldown_counter",
    "last_epoch",
    "lr_lambdas",
    "num_bad_epochs",
}
FUNCTION = "function "  # How the name of a setting starts if a `LambdaLR`'s function holds it.


class Known(NamedTuple):
    """One of torch's schedulers, or a schedule of schedcb, as it was first seen.

    Attributes:
        get: Returns it, or None once the program has dropped it.
        kind: The name of its class.
        settings: What it was built with. A schedule compares its own.
        start: Its state before its first step, if it was seen then.
        is_late: Whether the program has built it after its call of `restore`.
    """

    get: weakref.ref[Any]
    kind: str
    settings: dict[str, Any]
    start: dict[str, Any] | None
    is_late: bool

    @classmethod
    def of(cls, scheduler: Any, *, is_fresh: bool, is_late: bool) -> "Known":
        is_torchs = isinstance(scheduler, LRScheduler)
        settings = settings_of(scheduler, is_fresh=is_fresh) if is_torchs else {}
        start = as_numbers(data_in(scheduler.state_dict())) if is_torchs and is_fresh else None
        return cls(weakref.ref(scheduler), type(scheduler).__name__, settings, start, is_late)


def schedules_of(optimizer: Optimizer) -> list[Any]:
    """Return the schedules that schedcb has attached to it."""
    return list(vars(optimizer).get("_schedcb_schedules", ()))


def members_of(scheduler: object) -> list[LRScheduler]:
    return list(vars(scheduler).get(SCHEDULER_MEMBERS, ()))


def position_of(scheduler: object) -> int:
    """Count the steps of one of torch's schedulers. A `ChainedScheduler` leaves that to members."""
    position = vars(scheduler).get("last_epoch")
    if position is None:
        return max(map(position_of, members_of(scheduler)), default=0)
    return max(int(position), 0)


def settings_of(scheduler: LRScheduler, *, is_fresh: bool) -> dict[str, Any]:
    """Return them by name. Once it has stepped, only those that are known to stay as they are."""
    state = as_numbers(data_in(scheduler.state_dict()))
    names = state.keys() - SCHEDULER_BOOKKEEPING - {SCHEDULER_MEMBERS}
    if not is_fresh:
        names -= _PROGRESS
    if not (is_fresh or type(scheduler).__module__.startswith("torch.")):
        names &= {"base_lrs", *inspect.signature(type(scheduler)).parameters}
    settings = {name: state[name] for name in sorted(names)}
    for function in vars(scheduler).get("lr_lambdas", ()):
        for name, value in _held_by(function, is_fresh=is_fresh):
            if isinstance(value, (int, float)):
                settings[f"{FUNCTION}{name}"] = as_numbers(value)
    for number, member in enumerate(members_of(scheduler)):
        inner = {"class": type(member).__name__, **settings_of(member, is_fresh=is_fresh)}
        settings |= {f"{name} of member {number}": value for name, value in inner.items()}
    return settings


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """Describe each setting that both have, with other values."""
    shared = (name for name in new if name in old)
    return {
        name: f"{name} from {old[name]!r:.60} to {new[name]!r:.60}"
        for name in shared
        if old[name] != new[name] and repr(old[name]) != repr(new[name])  # NaN equals itself.
    }


def _held_by(function: Any, *, is_fresh: bool) -> Iterator[tuple[str, Any]]:
    """Yield what a function is bound to, without calling it. A closure's values may change."""
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        yield from ((f"argument {number}", each) for number, each in enumerate(function.args))
    elif is_fresh and inspect.isfunction(function):
        yield from closure_of(function)
