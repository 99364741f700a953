"""The base class of the schedules that are named after a scheduler, such as `StepLR`."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypedDict

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from schedcb import _values
from schedcb._binding import dummy_group
from schedcb._groups import DummyOptimizer, Param
from schedcb._lengths import (
    DUMMY_RUN_LENGTH,
    Count,
    Interval,
    Length,
    LengthResolver,
    checked_length,
    tokens_in,
)
from schedcb._plain import State, holds_code, to_plain
from schedcb._resume import wrong_class_error
from schedcb._schedule import Schedule
from schedcb._spec import OnChange

_MAY_BE_NONE = {"T_max", "timescale", "total_iters", "total_steps", "epochs", "steps_per_epoch"}
_MAY_BE_ZERO = {"milestones", "step_size_down", "step_size_up", "total_iters"}
# Words, functions and schedules, which each class checks by itself.
_NO_NUMBERS = {"mode", "threshold_mode", "scale_mode", "anneal_strategy", "shape"}
_NO_NUMBERS |= {"lr_lambda", "scale_fn", "schedulers"}
_CONVERSIONS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["T_mult", "patience", "cooldown", "last_epoch"], _values.count),
    **dict.fromkeys(["epochs", "steps_per_epoch"], _values.count),
    **dict.fromkeys(["cycle_momentum", "three_phase"], _values.flag),
    **dict.fromkeys(["base_lr", "max_lr", "min_lr"], _values.numbers),
    **dict.fromkeys(["base_momentum", "max_momentum"], _values.numbers),
}


class CommonOptions(TypedDict, total=False):
    """The options of `Schedule` whose names clash with no torch scheduler's arguments."""

    interval: Interval
    warmup: Length | None
    param: Param
    tokens_per_step: Count | None
    on_change: OnChange


class Options(CommonOptions, total=False):
    """The options of `Schedule` for a scheduler that monitors no metric."""

    total_steps: Length | None


class NamedSchedule(Schedule):
    """A schedule that builds `_scheduler_class` from named arguments."""

    _scheduler_class: ClassVar[type[LRScheduler]]
    _default_interval: Interval = "epoch"
    # The arguments that are lengths or lists of lengths. A value of None means the whole span.
    _lengths: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, options: Mapping[str, Any], monitor: str | None = None, /, **arguments: Any
    ) -> None:
        self._reject_unknown_options(options)
        self._arguments = {name: self._converted(name, value) for name, value in arguments.items()}
        counts_tokens = self._counts_tokens(options.get("tokens_per_step"))
        interval = "step" if counts_tokens else self._default_interval
        settings: dict[str, Any] = {"interval": interval, **options}
        super().__init__(self._scheduler_class, monitor=monitor, **settings)
        self._options = {name: getattr(self, name) for name in options}
        self._check_by_building()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the factory. It is `_scheduler_class`, which may be a private class."""
        return {name: value for name, value in super().__getstate__().items() if name != "_factory"}

    def __repr__(self) -> str:
        monitor = {"monitor": self.monitor} if self.monitor else {}
        shown = {**self._arguments, **monitor, **self._options}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    def config(self) -> dict[str, Any]:
        if type(self).__module__ != "schedcb":
            return super().config()
        monitor = {"monitor": self.monitor} if self.monitor else {}
        options = {name: getattr(self, name) for name in self._options}
        given = {**self._arguments, **monitor, **options}
        return {"name": type(self).__name__} | {k: _as_data(k, v) for k, v in given.items()}

    def _converted(self, name: str, value: Any) -> Any:
        """Return an argument in the one form that torch takes and a state can hold, or raise."""
        value = _values.built_in(value)
        if name in _NO_NUMBERS or (value is None and name in _MAY_BE_NONE):
            return value
        if name not in self._lengths:
            return _CONVERSIONS.get(name, _values.number)(name, value)
        if name == "milestones":
            return [_length(name, each) for each in value]
        return _length(name, value)

    def _counts_tokens(self, tokens_per_step: object) -> bool:
        """Tell whether its curve has a length in tokens, or spans a run that is planned in them."""
        lengths = [each for name in self._lengths for each in _as_list(self._arguments[name])]
        spans_the_run = tokens_per_step is not None and None in lengths
        return spans_the_run or any(tokens_in(each) is not None for each in lengths)

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        arguments = dict(self._arguments)
        for name in self._lengths:
            counts = [resolver.count(name, length) for length in _as_list(arguments[name])]
            arguments[name] = counts if isinstance(arguments[name], list) else counts[0]
        return arguments

    def _build(self, optimizer: Optimizer, arguments: dict[str, Any]) -> Any:
        return self._scheduler_class(optimizer=optimizer, **arguments)

    def _check_state_class(self, state: State) -> None:
        name = self._scheduler_class.__name__
        if "version" in state and state.get("kind", name).partition("(")[0] != name:
            raise wrong_class_error(state["kind"], name)

    def _reject_unknown_options(self, options: Iterable[str]) -> None:
        for name in options:
            if name not in Options.__optional_keys__:
                own = inspect.signature(type(self).__init__).parameters
                close = difflib.get_close_matches(name, [*own, *Options.__optional_keys__], n=1)
                hint = f" Did you mean {close[0]!r}?" if close and close[0] != name else ""
                raise TypeError(f"{type(self).__name__} has no argument {name!r}.{hint}")

    def _check_by_building(self) -> None:
        """Have torch check the arguments now, and not when training starts."""
        resolver = LengthResolver(DUMMY_RUN_LENGTH, self.interval, self.tokens_per_step or 1)
        arguments = NamedSchedule._resolve(self, resolver)
        # Don't call the user's functions this early. `last_epoch` needs the real optimizer's state.
        if holds_code(to_plain(list(arguments.values()))) or arguments.get("last_epoch", -1) != -1:
            return
        lists = [v for k, v in arguments.items() if isinstance(v, list) and k not in self._lengths]
        groups = [dummy_group(1.0)] * max(map(len, lists), default=1)
        self._build(DummyOptimizer(groups), self._resolve(resolver))


def _length(name: str, value: Any) -> Any:
    if isinstance(value, float) and value >= 1:
        return _values.count(name, value)  # Let torch decide whether it accepts one such as 2.5.
    return checked_length(name, value, least=0 if name in _MAY_BE_ZERO else 1)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_data(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_data(name, each) for each in value]
    if isinstance(value, Schedule):
        return value.config()
    if callable(value):
        raise TypeError(f"{name} is a function, which a config can't hold.")
    return value.tolist() if isinstance(value, Tensor) else value
