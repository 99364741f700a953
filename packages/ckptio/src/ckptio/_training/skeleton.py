"""What describes a sharded state without its tensors' bytes: its skeleton.

The skeleton is the state with a meta tensor in place of each tensor. torch loads shards only into
tensors that already exist. The skeleton lets us allocate those, even for a fresh optimizer.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from ckptio._format.pickles.keys import KeyPath, children


def skeleton_of(entries: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the skeleton of `entries`, and torch's name for each of their tensors."""
    names = []

    def to_meta(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
        names.append(tensor_name(path))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return map_tensors(entries, to_meta), names


def tensor_name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def map_tensors(
    node: Any, replace: Callable[[KeyPath, torch.Tensor], torch.Tensor], path: KeyPath = ()
) -> Any:
    """Copy dicts and lists with their tensors replaced. torch looks inside no other container."""
    if isinstance(node, torch.Tensor):
        return replace(path, node)
    if not isinstance(node, (dict, list)):
        return node
    result = copy.copy(node)
    for key, value in children(node).items():
        result[key] = map_tensors(value, replace, (*path, key))
    return result
