"""`Plan`: how one entry will be restored, and what does not fit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

_SHOWN = 3


class Plan(NamedTuple):
    """The result of comparing one live entry with the saved one.

    Attributes:
        apply: Loads the parts that fit.
        mismatches: Describes each part that does not fit.
        casts: Names each tensor that fits, but was saved in another dtype.
    """

    apply: Callable[[], object]
    mismatches: Sequence[str] = ()
    casts: Sequence[str] = ()


def refused(reason: str) -> Plan:
    """Return the plan for an entry of which nothing fits."""
    return Plan(lambda: None, [reason])


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def first_few(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + more
