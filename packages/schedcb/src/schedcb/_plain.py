"""Converts state to plain data that loads with `weights_only=True`, and back."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

State = dict[str, Any]

# Stored in place of a function or an optimizer. The resumed program supplies its own.
CODE = "<code>"


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic | numpy.ndarray)


def to_plain(value: Any) -> Any:
    """Return a copy of `value` that shares nothing with it, and has no NumPy value and no code."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if is_numpy(value):
        return value.tolist()
    if isinstance(value, LRScheduler):
        return to_plain(value.state_dict())
    if isinstance(value, dict):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    return CODE if callable(value) or isinstance(value, Optimizer) else copy.deepcopy(value)


def from_plain(saved: Any, live: Any) -> Any:
    """Return `saved` with the types, devices and functions of `live`, a new scheduler's value."""
    if isinstance(live, LRScheduler):
        live.load_state_dict(from_plain(saved, live.state_dict()))
        return live
    if isinstance(saved, dict) and isinstance(live, dict):
        # The copy keeps the type, such as Counter, and the keys that only a newer torch has.
        restored = copy.copy(live)
        if not all(isinstance(key, str) for key in live):
            restored.clear()  # These keys are data, as are the milestones of MultiStepLR.
        for key, item in saved.items():
            restored[key] = from_plain(item, live.get(key))
        return restored
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(from_plain, saved, live))
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        return saved.to(live.device, copy=True)
    if is_numpy(live) and isinstance(saved, int | float | list):
        return sys.modules["numpy"].asarray(saved, dtype=live.dtype)[()]
    return live if holds_code(saved) else to_plain(saved)


def holds_code(value: Any) -> bool:
    """Tell whether a plain value is the `CODE` placeholder, or a list that contains it."""
    if isinstance(value, list | tuple):
        return any(map(holds_code, value))
    return isinstance(value, str) and value == CODE


def equal(first: Any, second: Any) -> bool:
    """Compare two plain values. Objects that have no `==` of their own count as equal."""
    if type(first) is type(second) is float and first == second:
        return True
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return equal(*(_readable(each) for each in (first, second)))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if type(first) is type(second) and first.__eq__(second) is NotImplemented:
        return True
    return bool(first == second or (first != first and second != second))


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values wherever two plain values differ. Skip unshared dict keys."""
    if _has_str_keys(old) and _has_str_keys(new):
        for name in (name for name in old if name in new):
            yield from differences(old[name], new[name], f"{path}.{name}" if path else name)
    elif _is_list_of_dicts(old) and _is_list_of_dicts(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(pair[0], pair[1], f"{path}[{index}]")
    elif not equal(old, new):
        yield path, _readable(old), _readable(new)


def _has_str_keys(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_has_str_keys, value))


def _readable(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value
