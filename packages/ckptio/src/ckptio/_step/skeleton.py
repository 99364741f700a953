"""What describes a state without its tensors' bytes: its skeleton.

The skeleton is the state with a meta tensor in place of each tensor that is stored elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._base.trees import KeyPath, children, updated
from ckptio._state.tensors import is_sharded
from ckptio._state.values.leaves import ATOMS


def skeleton_of(entries: dict[Any, Any]) -> dict[Any, Any]:
    def to_meta(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
        return meta(tensor.shape, tensor.dtype) if is_taken_out(tensor) else tensor

    return dict(map_tensors(entries, to_meta))


def meta(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def is_taken_out(tensor: torch.Tensor) -> bool:
    """A sparse, nested or quantized tensor, or one that has no values, stays in the skeleton."""
    if is_sharded(tensor):
        return True
    return not torch.nn.parameter.is_lazy(tensor) and torch_compat.has_flat_storage(tensor)


def is_placeholder(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_meta


def tensor_name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def variant_name(name: str, rank: int) -> str:
    """Name one of a tensor's several values, after the first rank that has it."""
    return f"{name}@rank{rank}"


def map_tensors(
    node: Any,
    replace: Callable[[KeyPath, torch.Tensor], Any],
    path: KeyPath = (),
    parents: tuple[int, ...] = (),
) -> Any:
    """Replace the tensors in dicts and lists. torch looks inside no other container."""
    if isinstance(node, torch.Tensor):
        return replace(path, node)
    if not isinstance(node, (dict, list)) or id(node) in parents:
        return node
    if ATOMS.issuperset(map(type, node.values() if isinstance(node, dict) else node)):
        return node
    parents = (*parents, id(node))
    changed = {}
    for key, child in children(node).items():
        new = map_tensors(child, replace, (*path, key), parents)
        if new is not child:
            changed[key] = new
    return updated(node, changed) if changed else node
