"""Inspects and modifies a built scheduler of any class."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from schedcb import _timm
from schedcb._groups import LR, Group, Slot, changed_slots
from schedcb._plain import from_plain, holds_code, to_plain
from schedcb._torch_compat import BOOKKEEPING, MEMBERS, members, walk


def class_name_of(scheduler: object) -> str:
    """Name the class, as in "SequentialLR(LinearLR, StepLR)"."""
    inner = ", ".join(map(class_name_of, members(scheduler)))
    return type(scheduler).__name__ + (f"({inner})" if inner else "")


def slots_set_by(scheduler: object, before: list[Group], after: list[Group]) -> list[Slot]:
    """List the slots that a new scheduler sets, given the groups before and after it was built."""
    found = [LR]
    for old, new in zip(before, after, strict=True):
        found += changed_slots(old, new)
    # The comparison misses these if they already held the value that the scheduler wrote.
    if any(hasattr(each, "base_lrs") for each in walk(scheduler)):
        found.append(Slot("initial_lr"))
    if any(getattr(each, "cycle_momentum", False) for each in walk(scheduler)):
        found.append(Slot("betas", 0) if "betas" in after[0] else Slot("momentum"))
    return list(dict.fromkeys(found))


def describe(scheduler: Any, groups: list[Group], scheduled_slots: list[Slot]) -> dict[str, Any]:
    """Describe a newly built scheduler, so that a resumed run can detect a changed schedule."""
    return {
        "scheduler": without_bookkeeping(to_plain(state_dict_of(scheduler))),
        "lr_lambdas": [
            to_plain(functions[index].keywords) for functions, index in _partials(scheduler)
        ],
        "param_groups": [
            {str(slot): to_plain(slot.get(group)) for slot in scheduled_slots if slot.key in group}
            for group in groups
        ],
    }


def without_bookkeeping(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: list(map(without_bookkeeping, value)) if key == MEMBERS else value
        for key, value in state.items()
        if key not in BOOKKEEPING
    }


def state_dict_of(scheduler: Any) -> Any:
    return _timm.attributes(scheduler) if _timm.is_timm(scheduler) else scheduler.state_dict()


def load(scheduler: Any, state: Mapping[str, Any]) -> None:
    """Load a plain state. The scheduler gets a copy, since `CyclicLR` changes its argument."""
    update = vars(scheduler).update if _timm.is_timm(scheduler) else scheduler.load_state_dict
    update(from_plain(dict(state), state_dict_of(scheduler)))


def load_keywords(scheduler: object, description: Mapping[str, Any]) -> None:
    """Restore the arguments that transformers keeps in partials, and torch does not save."""
    slots_to_set = zip(_partials(scheduler), description["lr_lambdas"], strict=False)
    for (functions, index), saved in slots_to_set:
        live = functions[index].keywords
        if saved.keys() == live.keys():
            functions[index] = partial(functions[index], **from_plain(saved, live))


def calls_functions(scheduler: object) -> bool:
    """Tell whether a scheduler holds functions. Its state omits the values that they capture."""
    return any(
        holds_code(to_plain(value))
        for each in walk(scheduler)
        for name, value in vars(each).items()
        if name != "optimizer"
    )


def extend_lists(scheduler: object, rebuilt: object, old_length: int, new_length: int) -> None:
    """Extend the scheduler's per-group lists from `rebuilt`, which was built on more groups."""
    for old, new in zip(walk(scheduler), walk(rebuilt), strict=True):
        for name, values in vars(old).items():
            more = getattr(new, name, None)
            are_lists = isinstance(values, list) and isinstance(more, list)
            if are_lists and (len(values), len(more or ())) == (old_length, new_length):
                setattr(old, name, values + list(more or ())[old_length:])


def _partials(scheduler: object) -> list[tuple[list[Any], int]]:
    return [
        (each.lr_lambdas, index)
        for each in walk(scheduler)
        for index, function in enumerate(getattr(each, "lr_lambdas", ()))
        if isinstance(function, partial)
    ]
