"""Convert the values of YAML files and of NumPy to Python's own."""

import contextlib
import copy
import sys
from typing import Any


def whole_number(name: str, value: Any) -> int:
    """Accept an integer, or a float or a string that is one, such as "1e2"."""
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError):
            number = float(value)
            if number.is_integer():
                return int(number)
    raise TypeError(f"{name} must be an integer, not {value!r}.")


def flag(name: str, value: Any) -> bool:
    """Accept a bool. The string "false" would otherwise count as true."""
    if isinstance(value, str) and value.lower() not in ("true", "false"):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value.lower() == "true" if isinstance(value, str) else bool(value)


def without_numpy(value: Any) -> Any:
    """Replace the NumPy scalars, which `weights_only=True` refuses. Copy only what has one."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        return value.item()
    if type(value) in (list, tuple):
        items = [without_numpy(each) for each in value]
        return (
            value if all(a is b for a, b in zip(items, value, strict=True)) else type(value)(items)
        )
    if not isinstance(value, dict):
        return value
    pairs = [(without_numpy(key), without_numpy(item)) for key, item in value.items()]
    if all(a is c and b is d for (a, b), (c, d) in zip(pairs, value.items(), strict=True)):
        return value
    result = copy.copy(value)
    result.clear()  # The copy keeps its class and attributes.
    for key, item in pairs:
        result[key] = item
    return result
