"""Find the tensors in a nested value, and the memory that they share."""

from collections.abc import Iterator
from typing import Any

import torch

from ckptio._base import dist_compat
from ckptio._base.trees import walk
from ckptio._state.deferred import Deferred


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (item for item in walk(value) if isinstance(item, torch.Tensor))


def has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself, or the first plain one in a wrapper subclass such as DTensor."""
    if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
        return tensor
    if dist_compat.is_sharded_tensor(tensor):
        shards = tensor.local_shards()  # type: ignore[attr-defined]
        tensor = shards[0].tensor if shards else torch.empty(0)
    while hasattr(type(tensor), "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        tensor = getattr(tensor, names[0])
    return tensor


def is_sharded(value: object) -> bool:
    """Tell whether it is a tensor of which each rank may have only a part."""
    if type(value) is torch.Tensor or not isinstance(value, torch.Tensor):
        return False
    return dist_compat.is_sharded_tensor(value) or hasattr(value, "placements")


def storage_of(tensor: torch.Tensor) -> object:
    """Return what a tensor shares with its aliases."""
    if type(tensor) is Deferred:
        return tensor.stored.storage()
    tensor = innermost(tensor)
    has_storage = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage() if has_storage else id(tensor)


def storages_in(value: Any) -> set[object]:
    return set(map(storage_of, tensors_in(value)))
