"""What describes a sharded state without its tensors' bytes: its skeleton.

The skeleton is the state with a meta tensor in place of each tensor. torch loads shards only into
tensors that already exist. The skeleton lets us allocate those, even for a fresh optimizer.
"""

from collections.abc import Callable
from typing import Any

import torch

from ckptio._base.trees import KeyPath, rebuild


def skeleton_of(entries: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the skeleton of `entries`, and torch's name for each of their tensors."""
    names = []

    def to_meta(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
        names.append(tensor_name(path))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return map_tensors(entries, to_meta), names


def tensor_name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def map_tensors(tree: Any, replace: Callable[[KeyPath, torch.Tensor], torch.Tensor]) -> Any:
    """Replace the tensors in dicts and lists. torch looks inside no other container."""

    def replace_tensor(path: KeyPath, node: Any, _: Any) -> Any:
        return replace(path, node) if isinstance(node, torch.Tensor) else node

    return rebuild(tree, tree, replace_tensor, into=(dict, list))
