"""State as plain data that loads with `weights_only=True`, and the way back."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# Stored in place of a function or an optimizer, which the resumed program brings itself.
CODE = "<code>"


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic | numpy.ndarray)


def plain(value: Any) -> Any:
    """Return a copy of `value` that shares nothing with it, and has no NumPy value and no code."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if is_numpy(value):
        return value.tolist()
    if isinstance(value, LRScheduler):
        return plain(value.state_dict())
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return CODE if callable(value) or isinstance(value, Optimizer) else copy.deepcopy(value)


def revive(saved: Any, live: Any) -> Any:
    """Return `saved` with the types, devices and code of `live`, which a new scheduler holds."""
    if isinstance(live, LRScheduler):
        live.load_state_dict(revive(saved, live.state_dict()))
        return live
    if isinstance(saved, dict) and isinstance(live, dict):
        revived = copy.copy(live)  # Keeps a Counter one, and what only a newer torch has.
        if not all(isinstance(key, str) for key in live):
            revived.clear()  # These keys are data, as are the milestones of MultiStepLR.
        for key, item in saved.items():
            revived[key] = revive(item, live.get(key))
        return revived
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(revive, saved, live))
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        return saved.to(live.device, copy=True)
    if is_numpy(live) and isinstance(saved, int | float | list):
        return sys.modules["numpy"].asarray(saved, dtype=live.dtype)[()]
    return live if holds_code(saved) else plain(saved)


def holds_code(value: Any) -> bool:
    """Tell whether a plain value is, or lists, the mark of a function."""
    if isinstance(value, list | tuple):
        return any(map(holds_code, value))
    return isinstance(value, str) and value == CODE


def same(first: Any, second: Any) -> bool:
    """Compare two plain values. Objects that have no `==` of their own count as equal."""
    if type(first) is type(second) is float and first == second:
        return True
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return same(*(_readable(each) for each in (first, second)))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if type(first) is type(second) and first.__eq__(second) is NotImplemented:
        return True
    return bool(first == second or (first != first and second != second))


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values wherever two plain values differ under a common name."""
    if _has_names(old) and _has_names(new):
        for name in (name for name in old if name in new):
            yield from differences(old[name], new[name], f"{path}.{name}" if path else name)
    elif _lists_records(old) and _lists_records(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(pair[0], pair[1], f"{path}[{index}]")
    elif not same(old, new):
        yield path, _readable(old), _readable(new)


def _has_names(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _lists_records(value: Any) -> bool:
    return isinstance(value, list) and all(map(_has_names, value))


def _readable(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value
