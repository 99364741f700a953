"""The link between the value that a scheduler sets and the value that the optimizer uses."""

from typing import Any

import torch
from torch.optim import Optimizer

from schedcb._groups import LR, DummyOptimizer, Group, Slot, is_tensor, slots
from schedcb._plain import to_plain


class Binding:
    """Writes a scheduler's "lr", times a warm-up factor, into one slot of an optimizer's groups.

    The scheduler is built on `view`. For the learning rate, `view` is the optimizer itself, so the
    scheduler behaves as in bare torch. For another slot, such as "weight_decay", `view` is a dummy
    optimizer whose "lr" holds that value. The "effective" value is the one that the optimizer uses.
    """

    def __init__(self, optimizer: Optimizer, slot: Slot) -> None:
        self.optimizer = optimizer
        self.slot = slot
        self.view = optimizer if slot == LR else DummyOptimizer([])
        # The scheduler's value and the effective value of each group. The list is empty while the
        # scheduler writes directly to the optimizer.
        self._pairs: list[tuple[Any, Any]] = []
        self.is_indirect = False  # Whether a step needs `unapply` and `apply`.
        self.add_new_groups(0)

    def add_new_groups(self, known: int) -> None:
        known = known if self.view is self.optimizer else len(self.view.param_groups)
        for number, group in enumerate(self.optimizer.param_groups[known:], known):
            choices = list(slots(group))
            if self.slot not in choices:
                params = [slot.key if slot.element is None else tuple(slot) for slot in choices]
                raise ValueError(
                    f"Param group {number} of {type(self.optimizer).__name__} has no number at "
                    f"{self.slot}. Choose param= from {params}."
                )
            if self.view is not self.optimizer:
                own = dummy_group(to_plain(self.slot.get(group)))
                self.view.param_groups.append(own)
                if self.slot.initial in group:
                    own["initial_lr"] = to_plain(group[self.slot.initial])

    def store_initial_values(self) -> None:
        """Copy the dummy's "initial_lr" to the real groups, where a later schedule finds it."""
        for group, own in zip(self.optimizer.param_groups, self.view.param_groups, strict=True):
            if own is not group and "initial_lr" in own:
                group[self.slot.initial] = to_plain(own["initial_lr"])

    def effective_values(self) -> list[Any]:
        """Return the values that the optimizer's next step will use."""
        return [to_plain(self.slot.get(group)) for group in self.optimizer.param_groups]

    def unscaled(self) -> list[Any]:
        """Return the scheduler's values, or a group's current value if other code has set it."""
        values = [self.slot.get(group) for group in self.optimizer.param_groups]
        for number, (own, effective) in enumerate(self._pairs):
            values[number] = _unscaled(values[number], own, effective)
        return values

    # The next three methods run at each step, so they have a fast path for a float outside a tuple.

    def is_warmup_overwritten(self) -> bool:
        """Tell whether other code has set a rate that is warming up. Reading a GPU's would sync."""
        if self.view is not self.optimizer:
            return False
        for group, (_, effective) in zip(self.optimizer.param_groups, self._pairs, strict=False):
            rate = group["lr"]
            if (not is_tensor(rate) or rate.is_cpu) and rate != effective:
                return True
        return False

    def unapply(self) -> None:
        """Give the scheduler its own values back, before it steps."""
        if not self._pairs:
            return
        groups = self.optimizer.param_groups
        own_groups = self.view.param_groups
        key = self.slot.key
        for number, (own, effective) in enumerate(self._pairs):
            value = groups[number][key]
            if type(value) is float:
                own_groups[number]["lr"] = own if value == effective else value
            else:
                LR.put(own_groups[number], _unscaled(self.slot.get(groups[number]), own, effective))
        self._pairs.clear()

    def apply(self, factor: float) -> None:
        """Give the optimizer the scheduler's values times `factor`. Call `unapply` first."""
        self.is_indirect = factor != 1 or self.view is not self.optimizer
        if not self.is_indirect:
            return
        own_groups = self.view.param_groups
        key = self.slot.key
        for number, group in enumerate(self.optimizer.param_groups):
            own = own_groups[number]["lr"]
            if type(own) is float and type(group[key]) is float:
                effective = own * factor
                group[key] = effective
                self._pairs.append((own, effective))
            else:
                self._set_effective(group, own, own * factor)

    def restore_effective_values(self, values: list[Any]) -> None:
        """Give the optimizer the effective values that a saved state holds."""
        self._pairs = []
        self.is_indirect = True
        groups = zip(self.optimizer.param_groups, self.view.param_groups, values, strict=True)
        for group, own_group, value in groups:
            self._set_effective(group, own_group["lr"], value)

    def _set_effective(self, group: Group, own: Any, value: Any) -> None:
        own = _copy(own)
        self.slot.put(group, value)
        self._pairs.append((own, _copy(self.slot.get(group))))


def _unscaled(value: Any, own: Any, effective: Any) -> Any:
    if is_tensor(value):  # `torch.where` avoids a device sync.
        return torch.where(value == effective, own, value)
    return own if value == effective else value


def dummy_group(value: Any) -> Group:
    """Make a group for a dummy optimizer. It has a momentum, which cyclic schedulers require."""
    return {"params": [], "lr": value, "momentum": 0.0}


def _copy(value: Any) -> Any:
    return value.clone() if is_tensor(value) else value
