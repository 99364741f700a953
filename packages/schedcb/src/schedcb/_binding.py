"""The link between the value that a scheduler sets and the value that the optimizer uses."""

from typing import Any

import torch
from torch.optim import Optimizer

from schedcb._groups import RATE, Group, Slot, StandIn, slots
from schedcb._plain import plain


class Binding:
    """Shows a scheduler's "lr" in one slot of an optimizer's groups, times a factor.

    The scheduler is built on `view`. For the rate that is the optimizer itself, so that it acts
    just as in bare torch. For any other slot it is a stand-in, whose "lr" holds that value.
    """

    def __init__(self, optimizer: Optimizer, slot: Slot) -> None:
        self.optimizer, self.slot = optimizer, slot
        self.view = optimizer if slot == RATE else StandIn([])
        # For each group, the scheduler's value and what the optimizer was given for it. It is
        # empty while those are one and the same entry.
        self._pairs: list[tuple[Any, Any]] = []
        self.add_new_groups(0)

    def add_new_groups(self, known: int) -> None:
        for number, group in enumerate(self.optimizer.param_groups[known:], known):
            if self.slot not in (choices := list(slots(group))):
                params = [slot.key if slot.element is None else tuple(slot) for slot in choices]
                raise ValueError(
                    f"Param group {number} of {type(self.optimizer).__name__} has no number at "
                    f"{self.slot}. Choose param= from {params}."
                )
            if self.view is not self.optimizer:
                self.view.param_groups.append(as_rate(plain(self.slot.get(group))))

    def shown(self) -> list[Any]:
        """Return the values that the optimizer's next step will use."""
        return [plain(self.slot.get(group)) for group in self.optimizer.param_groups]

    def unscaled(self) -> list[Any]:
        """Return the scheduler's values. One that someone else has set since takes its place."""
        values = [self.slot.get(group) for group in self.optimizer.param_groups]
        for number, (own, shown) in enumerate(self._pairs):
            if isinstance(value := values[number], torch.Tensor):  # Without waiting for its device.
                values[number] = torch.where(value == shown, own, value)
            elif value == shown:
                values[number] = own
        return values

    def withdraw(self) -> None:
        """Give the scheduler its own values back, before it steps."""
        if self._pairs:
            for group, value in zip(self.view.param_groups, self.unscaled(), strict=True):
                RATE.put(group, value)
            self._pairs = []

    def publish(self, factor: float) -> None:
        """Give the optimizer the scheduler's values, after `withdraw`."""
        groups = self.view.param_groups
        if factor != 1:
            self.show([group["lr"] * factor for group in groups])
        elif self.view is not self.optimizer:
            self.show([group["lr"] for group in groups])

    def show(self, values: list[Any]) -> None:
        self._pairs = []
        for group, own_group, value in zip(
            self.optimizer.param_groups, self.view.param_groups, values, strict=True
        ):
            own = _copy(own_group["lr"])
            self.slot.put(group, value)
            self._pairs.append((own, _copy(self.slot.get(group))))


def as_rate(value: Any) -> Group:
    """Make a stand-in's group. Its momentum is there for the schedulers that cycle one."""
    return {"params": [], "lr": value, "momentum": 0.0}


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
