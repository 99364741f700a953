"""The plain data in a scheduler's state or a param group, without the objects beside it."""

from typing import Any

import torch

from ckptio._base.trees import MISSING, children, updated
from ckptio._state.optimizer_keys import options_in
from ckptio._state.values import arrays, leaves
from ckptio._state.values.holders import LOADABLE


def data_in(value: Any) -> Any:
    """Return a copy of the containers without what is no data, or `MISSING` if none is left."""
    cls = type(value)
    if cls in leaves.ATOMS or cls is torch.Tensor or leaves.is_leaf(cls) or arrays.is_array(cls):
        return value
    if cls not in LOADABLE or cls is set:
        return MISSING
    items = {key: data_in(item) for key, item in children(value).items()}
    kept = {key: item for key, item in items.items() if item is not MISSING}
    if isinstance(value, dict):
        return cls(kept)
    return cls(kept.values()) if len(kept) == len(items) else MISSING


def as_numbers(data: Any) -> Any:
    """Return a copy with Python's numbers and lists in place of tensors and NumPy's values."""
    if hasattr(data, "tolist"):
        return data.tolist()
    items = children(data)
    return updated(data, {key: as_numbers(item) for key, item in items.items()}) if items else data


def overlaid(live: Any, data: Any) -> Any:
    """Return `data`, with the objects that `data_in` has left out taken from `live`."""
    if isinstance(live, torch.Tensor) and isinstance(data, (torch.Tensor, float)):
        return torch.as_tensor(data, dtype=live.dtype, device=live.device).clone()
    own = children(live)
    items = {key: overlaid(own.get(key), item) for key, item in children(data).items()}
    if isinstance(data, dict):
        items |= {key: item for key, item in own.items() if data_in(item) is MISSING}
    return updated(data, items) if items else data


def options_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Return the data in each param group, without its parameters."""
    return [data_in(options_in(group)) for group in optimizer.param_groups]


def set_options(group: dict[str, Any], values: dict[str, Any]) -> None:
    """A tensor is filled, since a compiled step or a CUDA graph may be using it."""
    for key, value in values.items():
        old = group.get(key)
        if isinstance(old, torch.Tensor):
            old.copy_(torch.as_tensor(value, dtype=old.dtype, device=old.device))
        else:
            group[key] = value
