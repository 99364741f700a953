"""What differs about timm's schedulers. They are recognized by their methods, with no import."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from schedcb._lengths import Interval


def is_timm(scheduler: object) -> bool:
    return hasattr(scheduler, "step_update")


def stepper(scheduler: Any, interval: Interval, monitor: str | None) -> Callable[..., None]:
    """Return the method that takes the new position, and then any metric."""
    name = type(scheduler).__name__
    # In the other unit, or without its metric, it would ignore every step.
    if getattr(scheduler, "t_in_epochs", interval == "epoch") != (interval == "epoch"):
        raise ValueError(
            f"{name} has t_in_epochs={scheduler.t_in_epochs}, and the schedule has "
            f"interval={interval!r}. Change one of them."
        )
    if monitor is None and any(isinstance(x, ReduceLROnPlateau) for x in vars(scheduler).values()):
        raise ValueError(f"{name} follows a metric. Give the schedule its name as monitor=.")
    step: Callable[..., None] = scheduler.step if interval == "epoch" else scheduler.step_update
    return step


def attributes(scheduler: object) -> dict[str, Any]:
    """Return the whole state. The plateau's own `state_dict` leaves its counters out."""
    return {name: value for name, value in vars(scheduler).items() if name != "optimizer"}
