"""The link between the value that a scheduler sets and the value that the optimizer uses."""

from typing import Any

import torch
from torch.optim import Optimizer

from schedcb._groups import RATE, Group, Slot, StandIn, is_tensor, slots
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
        self.is_indirect = False  # Whether a step needs `withdraw` and `publish`.
        self.add_new_groups(0)

    def add_new_groups(self, known: int) -> None:
        known = known if self.view is self.optimizer else len(self.view.param_groups)
        for number, group in enumerate(self.optimizer.param_groups[known:], known):
            if self.slot not in (choices := list(slots(group))):
                params = [slot.key if slot.element is None else tuple(slot) for slot in choices]
                raise ValueError(
                    f"Param group {number} of {type(self.optimizer).__name__} has no number at "
                    f"{self.slot}. Choose param= from {params}."
                )
            if self.view is not self.optimizer:
                self.view.param_groups.append(own := as_rate(plain(self.slot.get(group))))
                if self.slot.initial in group:
                    own["initial_lr"] = plain(group[self.slot.initial])

    def publish_initial_values(self) -> None:
        """Keep a stand-in's "initial_lr" in the real groups, where a later schedule finds it."""
        for group, own in zip(self.optimizer.param_groups, self.view.param_groups, strict=True):
            if own is not group and "initial_lr" in own:
                group[self.slot.initial] = plain(own["initial_lr"])

    def shown(self) -> list[Any]:
        """Return the values that the optimizer's next step will use."""
        return [plain(self.slot.get(group)) for group in self.optimizer.param_groups]

    def unscaled(self) -> list[Any]:
        """Return the scheduler's values. One that someone else has set since takes its place."""
        values = [self.slot.get(group) for group in self.optimizer.param_groups]
        for number, (own, shown) in enumerate(self._pairs):
            values[number] = _unscaled(values[number], own, shown)
        return values

    # The next two run at each step, so they go the short way for a float under a key of its own.

    def withdraw(self) -> None:
        """Give the scheduler its own values back, before it steps."""
        if not self._pairs:
            return
        groups, own_groups, key = self.optimizer.param_groups, self.view.param_groups, self.slot.key
        for number, (own, shown) in enumerate(self._pairs):
            if type(value := groups[number][key]) is float:
                own_groups[number]["lr"] = own if value == shown else value
            else:
                RATE.put(own_groups[number], _unscaled(self.slot.get(groups[number]), own, shown))
        self._pairs.clear()

    def publish(self, factor: float) -> None:
        """Give the optimizer the scheduler's values, after `withdraw`."""
        self.is_indirect = factor != 1 or self.view is not self.optimizer
        if not self.is_indirect:
            return
        own_groups, key = self.view.param_groups, self.slot.key
        for number, group in enumerate(self.optimizer.param_groups):
            if type(own := own_groups[number]["lr"]) is float and type(group[key]) is float:
                group[key] = shown = own * factor
                self._pairs.append((own, shown))
            else:
                self._show(group, own, own * factor)

    def show(self, values: list[Any]) -> None:
        """Give the optimizer `values` for the scheduler's, as they were when a state was saved."""
        self._pairs, self.is_indirect = [], True
        groups = zip(self.optimizer.param_groups, self.view.param_groups, values, strict=True)
        for group, own_group, value in groups:
            self._show(group, own_group["lr"], value)

    def _show(self, group: Group, own: Any, value: Any) -> None:
        own = _copy(own)
        self.slot.put(group, value)
        self._pairs.append((own, _copy(self.slot.get(group))))


def _unscaled(value: Any, own: Any, shown: Any) -> Any:
    if is_tensor(value):  # Without waiting for its device.
        return torch.where(value == shown, own, value)
    return own if value == shown else value


def as_rate(value: Any) -> Group:
    """Make a stand-in's group. Its momentum is there for the schedulers that cycle one."""
    return {"params": [], "lr": value, "momentum": 0.0}


def _copy(value: Any) -> Any:
    return value.clone() if is_tensor(value) else value
