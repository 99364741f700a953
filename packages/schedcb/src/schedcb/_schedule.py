"""`Schedule`: a scheduler declared without its optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, get_args

from torch.optim import Optimizer

from schedcb._engine import Engine, checked, innermost
from schedcb._files import File, read_state, write_state
from schedcb._groups import Param, Slot
from schedcb._lengths import Extent, Interval, Length, Ruler, checked_length, whole_number
from schedcb._poutyne import PoutyneCallback
from schedcb._resume import State
from schedcb._run import OnChange, Recipe, Run

if TYPE_CHECKING:
    from typing_extensions import Self


class Schedule(PoutyneCallback):
    """Builds a scheduler when training starts, steps it, and saves and restores it.

    This class wraps any scheduler; those of torch have classes of their own, with the same options.

    Examples:
        >>> Schedule(lambda optimizer, length: SWALR(optimizer, 0.01, length), interval="epoch")

    Args:
        factory: Makes the scheduler from the optimizer and the run's length in intervals. It is
            called again for each restore.
        interval: Whether the scheduler steps after each optimizer step or after each epoch.
        warmup: The optimizer steps of a linear ramp that multiplies the scheduler's value: a
            count, or such as "3ep" or "10%".
        param: What to schedule: a key of the param groups, or a key and an index.
        monitor: The metric that the scheduler's `step` is given.
        total_steps: The run's optimizer steps, in place of the trainer's estimate.
        on_change: What to do if a state was saved with other arguments. "warn" keeps the saved
            schedule, "error" raises, and "adopt" takes this one at the saved position.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, since an optimizer shifts the other arguments and `__init__` would never be reached.
        if any(isinstance(each, Optimizer) for each in (*args, *kwargs.values())):
            raise ValueError(
                f"{cls.__name__} takes no optimizer: remove it from the arguments. The schedule is "
                "given one by attach(), or by the trainer."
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
        total_steps: int | None = None,
        on_change: OnChange = "warn",
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "Schedule takes a function such as `lambda optimizer, length: scheduler`, not "
                f"{type(factory).__name__}."
            )
        check_choice("interval", interval, get_args(Interval))
        check_choice("on_change", on_change, get_args(OnChange))
        Slot.of(param)
        if monitor is not None and not isinstance(monitor, str):
            raise TypeError(f"monitor must be the name of a metric, not {monitor!r}.")
        if monitor is not None and interval == "step":
            raise ValueError(
                "A schedule with a monitor steps when that is measured. Remove interval='step'."
            )
        if total_steps is not None:
            total_steps = whole_number("total_steps", total_steps, least=1)
        self.interval, self.param, self.monitor = interval, param, monitor
        self.warmup = None if warmup is None else checked_length("warmup", warmup)
        self.total_steps, self.on_change = total_steps, on_change
        self._factory = factory
        self._engine = Engine()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    @property
    def scheduler(self) -> Any:
        """The torch scheduler, or None before training. Each restore builds a new one."""
        return self._engine.run and self._engine.run.scheduler

    def attach(
        self,
        optimizer: Optimizer,
        *,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
    ) -> Self:
        """Build the scheduler, and follow the optimizer's steps from now on.

        It goes on from a state that was loaded, or from where it left this optimizer. The run's
        size is needed only as far as the schedule's lengths depend on it.
        """
        engine, optimizer = self._engine, innermost(optimizer)
        goes_on = engine.loaded is not None or (engine.run and engine.run.optimizer is optimizer)
        extent = Extent.of(total_steps, epochs, steps_per_epoch)
        self._start(optimizer, extent, engine.state() if goes_on else None)
        return self

    def end_epoch(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Tell the schedule that an epoch has ended, and what was measured."""
        run = self._engine.attached
        if not isinstance(metrics, Mapping | None):
            raise TypeError(
                "end_epoch takes metrics by name, such as {'val_loss': 0.3}, "
                f"not {type(metrics).__name__}."
            )
        if run.recipe.monitor is not None:
            run.observe(run.read(metrics or {}))
        run.end_epoch()

    def detach(self) -> None:
        """Stop following the optimizer, and leave its values as they are."""
        self._engine.detach()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which loads with `weights_only=True`."""
        return self._engine.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a schedule's state or a bare torch scheduler's: now, or once attached."""
        state = checked(state_dict)
        self._check_early(state)
        self._engine.load(state)

    def save_state(self, f: File) -> None:
        """Write the state to a binary file or a path."""
        write_state(self.state_dict(), f)

    def load_state(self, f: File) -> None:
        """Read a state from a binary file or a path."""
        self.load_state_dict(read_state(f))

    def _start(self, optimizer: Optimizer, extent: Extent, saved: State | None) -> Run:
        return self._engine.start(self._recipe(extent), optimizer, saved)

    def _recipe(self, extent: Extent) -> Recipe:
        extent = extent.with_total(self.total_steps)
        warmup = Ruler(extent, "step").count("warmup", self.warmup or 0)
        arguments = self._resolve(Ruler(extent, self.interval))
        slot = Slot.of(self.param)
        return Recipe(
            self._build,
            arguments,
            slot,
            self.interval,
            warmup,
            self.monitor,
            self.on_change,
            extent.steps_per_epoch,
        )

    def _check_early(self, state: State) -> None:
        """Refuse another class's state, if that can be told before the scheduler is built."""

    def _resolve(self, ruler: Ruler) -> dict[str, Any]:
        """Return the arguments for `_build`, with each length as a count."""
        return {"length": ruler.span}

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
        """Call a factory that may not need the length, and fail now if it uses or keeps it."""
        error = Ruler(Extent(), self.interval).unknown("The factory")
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
    """What a factory is given for a length that is not known."""


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
