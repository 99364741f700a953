"""A schedule's options, state and plain-loop methods. It knows no training framework."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from torch.optim import Optimizer

from schedcb._base_values import BaseValues
from schedcb._engine import Engine, checked_state, unwrap_optimizer
from schedcb._files import File, read_state, write_state
from schedcb._groups import Param, Slot
from schedcb._lengths import (
    Count,
    Interval,
    Length,
    LengthResolver,
    RunLength,
    checked_length,
    checked_total,
    in_steps,
    tokens_to_steps,
)
from schedcb._plain import State
from schedcb._position import step_offset
from schedcb._run import Run
from schedcb._spec import OnChange, SchedulerSpec
from schedcb._values import built_in, whole_number

if TYPE_CHECKING:
    from typing_extensions import Self


class _MisplacedError(AttributeError, TypeError):
    """A framework has taken a schedule for one of its own callbacks or schedulers."""


class _FrameworksOwn:
    """An attribute that only a framework would ask for. A subclass may still set it."""

    def __get__(self, schedule: object, owner: object = None) -> Any:
        raise _MisplacedError(
            f"A {type(schedule).__name__} from schedcb is neither a Trainer's callback nor a torch "
            "scheduler. Under Lightning, pass callbacks=[schedcb.lightning.ScheduleCallback("
            "schedule)], and return only the optimizer from configure_optimizers. Under "
            "transformers, call schedcb.transformers.prepare_trainer(trainer, schedule)."
        )


class BaseSchedule:
    """What `Schedule` does in a plain loop, and all that a driver may rely on."""

    optimizer = _FrameworksOwn()
    setup = optimizer
    on_exception = optimizer
    state_key = optimizer
    on_init_end = optimizer
    tokens_per_step: int | None = None  # Pickles from 0.2.0 lack it.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Check here, not in `__init__`: an optimizer shifts the other arguments, so Python would
        # raise a confusing TypeError before `__init__` runs.
        if any(isinstance(each, Optimizer) for each in (*args, *kwargs.values())):
            raise ValueError(
                f"{cls.__name__} takes no optimizer: remove it from the arguments. The schedule "
                "gets its optimizer from attach(), or from the trainer."
            )
        return super().__new__(cls)

    def __init__(
        self,
        factory: Callable[[Optimizer, int], Any],
        /,
        *,
        interval: Interval,
        warmup: Length | None = None,
        param: Param = "lr",
        monitor: str | None = None,
        total_steps: Length | None = None,
        tokens_per_step: Count | None = None,
        on_change: OnChange = "adopt",
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "Schedule takes a function such as `lambda optimizer, length: scheduler`, not "
                f"{type(factory).__name__}."
            )
        check_choice("interval", interval, get_args(Interval))
        check_choice("on_change", on_change, get_args(OnChange))
        slot = Slot.of(built_in(param))
        param = slot.key if slot.element is None else (slot.key, slot.element)
        if monitor is not None and not isinstance(monitor, str):
            raise TypeError(f"monitor must be the name of a metric, not {monitor!r}.")
        if monitor is not None and interval == "step":
            raise ValueError(
                "A schedule with a monitor steps each time the metric is measured, not after each "
                "optimizer step. Remove interval='step'."
            )
        if tokens_per_step is not None:
            self.tokens_per_step = whole_number("tokens_per_step", tokens_per_step, least=1)
        self.total_steps = None if total_steps is None else checked_total(total_steps)
        self.interval = interval
        self.param = param
        self.monitor = monitor
        self.warmup = None if warmup is None else in_steps(checked_length("warmup", warmup))
        self.on_change = on_change
        self._factory = factory
        self._engine = Engine()

    def __getstate__(self) -> dict[str, Any]:
        """Replace the engine by its plain state, so that a pickle names no private class."""
        pickled = self._engine.state_for_copy()
        state = vars(self) | {"_pickled_state": pickled}
        del state["_engine"]
        return state

    def __copy__(self) -> Self:
        """Return a shallow copy. It shares the engine, and so stays attached."""
        twin = type(self).__new__(type(self))
        getattr(twin, "__setstate__", vars(twin).update)(self.__getstate__())
        twin._engine = self._engine
        return twin

    @cached_property
    def _engine(self) -> Engine:
        """Rebuild the engine on first use after unpickling. A 0.1.0 pickle brings its own.

        This is not done in `__setstate__`, which a subclass may define without calling `super()`.
        """
        return Engine(vars(self).pop("_pickled_state", None))

    @property
    def scheduler(self) -> Any:
        """The torch scheduler, or None before training. Each restore builds a new one."""
        return self._engine.run and self._engine.run.scheduler

    def attach(
        self,
        optimizer: Optimizer,
        *,
        total_steps: int | str | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
    ) -> Self:
        """Build the scheduler, and follow the optimizer's steps from now on.

        The schedule resumes from a loaded state, or from where it stopped on this optimizer. Pass
        the run's length only if an argument depends on it, as `warmup="10%"` does.
        """
        engine = self._engine
        optimizer = unwrap_optimizer(optimizer)
        resumes = engine.loaded is not None or (engine.run and engine.run.optimizer is optimizer)
        run_length = RunLength.of(self._steps_in(total_steps), epochs, steps_per_epoch)
        self._start(optimizer, run_length, engine.state() if resumes else None)
        attached = _attached_to(optimizer)
        attached[:] = [each for each in attached if each._engine is not engine] + [self]
        return self

    def end_epoch(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Tell the schedule that an epoch has ended. Pass `metrics` if it monitors one."""
        run = self._engine.attached
        if not isinstance(metrics, Mapping | None):
            raise TypeError(
                "end_epoch takes metrics by name, such as {'val_loss': 0.3}, "
                f"not {type(metrics).__name__}."
            )
        if run.spec.monitor is not None:
            run.step_with_metric(run.read_metric(metrics or {}))
        run.end_epoch()

    def detach(self) -> None:
        """Stop following the optimizer, and leave its values as they are."""
        run = self._engine.run
        attached = _attached_to(run.optimizer) if run else []
        attached[:] = [each for each in attached if each._engine is not self._engine]
        self._engine.detach()

    def config(self) -> dict[str, Any]:
        """Return the name and the arguments as plain data, for `from_config`.

        Raises:
            TypeError: The schedule holds a function, or is of a class of your own.
        """
        raise TypeError(f"A {type(self).__name__} is made of code, so it has no config.")

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which loads with `weights_only=True`."""
        return self._engine.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from the state of a schedule or of a bare torch scheduler.

        If the schedule is not attached yet, the state is applied when it is.
        """
        state = checked_state(state_dict)
        self._check_state_class(state)
        self._engine.load(state)

    def save_state(self, f: File) -> None:
        """Write the state to a binary file or a path."""
        write_state(self.state_dict(), f)

    def load_state(self, f: File) -> None:
        """Read a state from a binary file or a path."""
        self.load_state_dict(read_state(f))

    def _start(
        self,
        optimizer: Optimizer,
        run_length: RunLength,
        saved: State | None,
        base: BaseValues | None = None,
    ) -> Run:
        """Start a run. A driver passes `base` if it has seen the optimizer before its load."""
        spec = replace(self._scheduler_spec(run_length), base=base)
        return self._engine.start(spec, optimizer, saved)

    def _steps_in(self, total: Length | None) -> int | None:
        if total is None:
            return None
        return int(tokens_to_steps("total_steps", checked_total(total), self.tokens_per_step))

    def _step_offset(self, saved: State | None) -> int:
        """Return what to add to a trainer's limit on steps, so that both end together."""
        tokens_per_step = self.tokens_per_step if self.on_change == "adopt" else None
        return step_offset(saved or {}, tokens_per_step)

    def _scheduler_spec(self, run_length: RunLength) -> SchedulerSpec:
        run_length = run_length.with_total(self._steps_in(self.total_steps))
        resolver = LengthResolver(run_length, self.interval, self.tokens_per_step)
        warmup = replace(resolver, interval="step").count("warmup", self.warmup or 0)
        arguments = self._resolve(resolver)
        slot = Slot.of(self.param)
        return SchedulerSpec(
            self._build,
            arguments,
            slot,
            self.interval,
            warmup,
            self.monitor,
            self.on_change,
            run_length,
            self.tokens_per_step,
        )

    def _check_state_class(self, state: State) -> None:
        """Reject another class's state early. A factory's class is known only once it is built."""

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        """Return the arguments for `_build`, with each length as a count."""
        return {"length": resolver.span}

    def _build(self, optimizer: Optimizer, arguments: dict[str, Any]) -> Any:
        if arguments["length"] is None:
            scheduler = self._build_without_length(optimizer)
        else:
            scheduler = self._factory(optimizer, arguments["length"])
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise TypeError(
                f"The factory returned {type(scheduler).__name__}. It must return a torch "
                "scheduler, with step, state_dict and load_state_dict."
            )
        return scheduler

    def _build_without_length(self, optimizer: Optimizer) -> Any:
        """Call the factory with a placeholder length, and raise if it uses or stores that."""
        error = LengthResolver(RunLength(), self.interval).unknown_length_error("The factory")
        length: Any = _UnknownLength()
        kept = weakref.ref(length)
        try:
            scheduler = self._factory(optimizer, length)
        except (TypeError, ValueError) as cause:
            if _UnknownLength.__name__ in str(cause):
                raise error from cause
            raise
        del length
        if kept() is not None:
            raise error
        return scheduler


class _UnknownLength:
    """The placeholder that a factory gets when the run's length is not known."""


def _attached_to(optimizer: Optimizer) -> list[BaseSchedule]:
    """Return the optimizer's schedules in a plain loop. ckptio reads this list to save them."""
    schedules: list[BaseSchedule] = vars(optimizer).setdefault("_schedcb_schedules", [])
    return schedules


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
