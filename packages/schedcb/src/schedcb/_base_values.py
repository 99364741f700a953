"""The values that the user has built an optimizer with, so that a resume can follow a new one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer

from schedcb._groups import Group, Slot, is_tensor, slots
from schedcb._plain import equal, to_plain


class BaseValues(NamedTuple):
    """One slot of an optimizer, before any schedule has set it.

    Attributes:
        values: Each group's value, or None if a load or an earlier scheduler has overwritten it.
        follow_default: Whether each group took the value from the optimizer's own argument.
        default: That argument, which no load overwrites. It is None if it is not known.
    """

    values: list[Any]
    follow_default: list[bool]
    default: Any = None

    @classmethod
    def of(cls, optimizer: Optimizer, slot: Slot) -> "BaseValues":
        groups = optimizer.param_groups
        default = _value(getattr(optimizer, "defaults", {}), slot)
        current = [_value(group, slot) for group in groups]
        values = []
        follow_default = []
        for group, value in zip(groups, current, strict=True):
            values.append(None if slot.initial in group else to_plain(value))
            follow_default.append(equal(group.get(slot.initial, value), default))
        if is_tensor(default) and any(value is default for value in current):
            default = None  # It changes with the group's value.
        return cls(values, follow_default, to_plain(default))

    def record(self) -> dict[str, Any]:
        """Return what a state keeps of them. These keys are stored in users' files."""
        pairs = zip(self.values, self.follow_default, strict=True)
        values = [self.default if value is None and follows else value for value, follows in pairs]
        return {"values": values, "follow_default": self.follow_default}

    def merged_into(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record of a saved state, with the values that the user has changed since."""
        record: dict[str, Any] = to_plain(saved["base"])
        if self._are_overwritten(saved):
            return record | {"values": self._from_default(saved)}
        groups = zip(record["values"], self.values, saved["fresh"], strict=False)
        for number, (old, new, fresh) in enumerate(groups):
            if old is not None and not equal(new, fresh["lr"]):
                record["values"][number] = new
                record["follow_default"][number] = self.follow_default[number]
        return record

    def _are_overwritten(self, saved: Mapping[str, Any]) -> bool:
        if any(value is None for value in self.values):
            return True
        # A plateau leaves no "initial_lr" in the groups, by which to tell that they were loaded.
        count = len(saved["base"]["values"])
        are_saved = equal(self.values[:count], saved["shown"][:count])
        return are_saved and "initial_lr" not in saved["groups"][0]

    def _from_default(self, saved: Mapping[str, Any]) -> list[Any]:
        values: list[Any] = saved["base"]["values"]
        follow_default = saved["base"]["follow_default"]
        if self.default is None or not any(follow_default):
            return values
        old = values[follow_default.index(True)]
        if old is None or equal(old, self.default):
            return values
        if not all(follow_default):
            raise ValueError(
                f"The optimizer's {saved['param']} was {old}, now {self.default}. Param group "
                f"{follow_default.index(False)} has its own, which loading the optimizer has "
                "overwritten. Attach the schedule before that load, or resume with the old value."
            )
        return [self.default] * len(values)


def record_from(values: list[Any]) -> dict[str, Any]:
    """Make the record for a state of version 1, which has none."""
    return BaseValues(values, [False] * len(values)).record()


def move_base(group: Group, old: Any, new: Any) -> None:
    """Change a schedule's initial group, as if the optimizer had been built with `new`."""
    if "initial_lr" not in group:
        group["lr"] = to_plain(new)
        return
    # Another schedule came first, and may have scaled the value.
    group["lr"] = new * (group["lr"] / old) if old else to_plain(new)
    group["initial_lr"] = to_plain(new)


def _value(group: Group, slot: Slot) -> Any:
    return slot.get(group) if slot in slots(group) else None
