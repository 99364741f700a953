"""Keep a program that moves its scheduler by hand after a restore from moving it twice."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ckptio._state import searching
from ckptio._state.run.data import options_of, overlaid, set_options
from ckptio._state.run.schedulers import differences, position_of, settings_of
from ckptio._state.run.tracking import schedulers_among


def skip_replay(scheduler: LRScheduler, has_begun: Callable[[], bool]) -> None:
    """Pass over as many calls of `step` as it has had, while the loop has not begun.

    The scheduler has a subclass until then, because an attribute would land in its state dict.
    Its `end_replay` is for the optimizer's next step to call.
    """
    cls = type(scheduler)
    position = position_of(scheduler)
    calls: list[tuple[Any, Any]] = []

    def end(self: Any) -> None:
        self.__class__ = cls
        if len(calls) == 1 < position:  # No replay, but a loop that steps its scheduler first.
            self.step(*calls[0][0], **calls[0][1])

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        names_an_epoch = (args or kwargs) and not isinstance(self, ReduceLROnPlateau)
        if names_an_epoch or len(calls) == position or has_begun():
            end(self)
            self.step(*args, **kwargs)
        else:
            calls.append((args, kwargs))

    def reduce(self: Any, protocol: int) -> Any:
        end(self)
        return self.__reduce_ex__(protocol)

    members = {"step": step, "end_replay": end, "__reduce_ex__": reduce, "__slots__": ()}
    scheduler.__class__ = type(cls)(cls.__name__, (cls,), members)  # type: ignore[misc]


def move_late_scheduler(
    saved: dict[str, Any], groups: list[dict[str, Any]], optimizer: Optimizer
) -> None:
    """Restore a scheduler that the program has built after the restore, if it is the saved one."""
    for scheduler in schedulers_among(searching.instances_of(LRScheduler), optimizer):
        settings = settings_of(scheduler, is_fresh=False)
        is_same = type(scheduler).__name__ == saved["class"]
        if not is_same or differences(saved["settings"], settings):
            continue
        rates = [float(each["lr"]) for each in options_of(optimizer)]
        has_saved_rates = rates == [float(each["lr"]) for each in groups]
        # Its function may count on from the restored step, as `lambda n: rate(n + done)` does.
        is_in_place = has_saved_rates and hasattr(scheduler, "lr_lambdas")
        if position_of(scheduler) in (0, saved["position"]) and not is_in_place:
            scheduler.load_state_dict(overlaid(scheduler.state_dict(), saved["state"]))
            for group, values in zip(optimizer.param_groups, groups, strict=False):
                set_options(group, values)
