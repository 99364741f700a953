"""Converts arguments as people type them, and as YAML, OmegaConf and NumPy hand them over."""

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from schedcb._plain import is_numpy


def built_in(value: Any) -> Any:
    """Return a NumPy value as Python's own, and any sequence as a list."""
    if is_numpy(value):
        return value.tolist()
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return [built_in(each) for each in value] if is_list else value


def number(name: str, value: Any) -> Any:
    """Accept a number or a tensor, or a string such as "1e-6", which YAML does not convert."""
    value = built_in(value)
    if isinstance(value, Real | Tensor):
        return value
    if isinstance(value, str):
        for kind in int, float:
            with contextlib.suppress(ValueError):
                return kind(value)
    raise TypeError(f"{name} must be a number, not {value!r}.")


def numbers(name: str, value: Any) -> Any:
    """Accept a number, or a list with one for each param group."""
    value = built_in(value)
    if isinstance(value, list):
        return [number(name, each) for each in value]
    return number(name, value)


def count(name: str, value: Any) -> Any:
    """As `number`, but a whole one becomes an int."""
    value = number(name, value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole_number(name: str, value: Any, *, least: int) -> int:
    with contextlib.suppress(TypeError):
        value = count(name, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def flag(name: str, value: Any) -> bool:
    """Accept a bool. The string "false" would otherwise count as true."""
    if isinstance(value, str) and value.lower() not in ("true", "false"):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value.lower() == "true" if isinstance(value, str) else bool(value)


def listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise TypeError(f"{name} must be a list, not {values!r}.")
    return [built_in(each) for each in values]
