"""`Plan`: how one entry will be restored, and what does not fit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

_SHOWN = 3

# Takes pairs of a live and a saved tensor, and returns the tensor to copy into each live one. That
# is the live one itself if it could be filled straight from the file.
Redirect: TypeAlias = Callable[[Sequence[tuple[torch.Tensor, torch.Tensor]]], list[torch.Tensor]]


class Plan(NamedTuple):
    """The result of comparing one live entry with the saved one.

    Attributes:
        apply: Loads the parts that fit.
        mismatches: Describes each part that does not fit.
        casts: Names each tensor that fits, but was saved in another dtype.
        kept: The saved tensors that the entry will keep in host memory, and has none in place of.
        later: Those that it will take through `Redirect`, or keep in place of its own.
    """

    apply: Callable[[], object]
    mismatches: Sequence[str] = ()
    casts: Sequence[str] = ()
    kept: Sequence[torch.Tensor] = ()
    later: Sequence[torch.Tensor] = ()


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
