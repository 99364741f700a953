"""Take apart and put together the objects whose keys are divided among the ranks.

A module's piece is one item of its state dict. An optimizer's is one parameter: the number of its
group, and its state if this rank has any.
"""

from collections.abc import Mapping
from typing import Any

from ckptio._base.trees import MISSING, KeyPath, updated
from ckptio._state import optimizer_keys


def pieces_of(node: Any) -> dict[Any, Any]:
    if not optimizer_keys.is_standard(node):
        return dict(node) if isinstance(node, dict) else {}
    return {
        key: (number, node["state"].get(key, MISSING))
        for number, group in enumerate(node["param_groups"])
        for key in group["params"]
    }


def with_pieces(node: Any, other: Any, pieces: Mapping[Any, Any]) -> Any:
    """Return `node` with these pieces. They come from it, and from the `other` node."""
    if list(pieces) == list(pieces_of(node)):
        return node
    if not optimizer_keys.is_standard(node):
        result = updated(node, {})
        result.clear()
        result.update(pieces)
        if hasattr(node, "_metadata"):  # Each module's version.
            result._metadata = getattr(other, "_metadata", {}) | node._metadata
        return result
    groups = node["param_groups"]
    if optimizer_keys.is_standard(other):
        wanted = max((number + 1 for number, _ in pieces.values()), default=0)
        groups = groups + other["param_groups"][len(groups) : wanted]
    return {
        "state": {key: state for key, (_, state) in pieces.items() if state is not MISSING},
        "param_groups": [
            optimizer_keys.with_parameters(
                group, [k for k, (n, _) in pieces.items() if n == number]
            )
            for number, group in enumerate(groups)
        ],
    }


def are_alike(node: Any, other: Any) -> bool:
    are_dicts = isinstance(node, dict) and isinstance(other, dict)
    return are_dicts and optimizer_keys.is_standard(node) == optimizer_keys.is_standard(other)


def path_of(node: Any, key: Any) -> KeyPath:
    """Return where a piece's tensors lie in `node`."""
    return ("state", key) if optimizer_keys.is_standard(node) else (key,)


def notes_below(notes: Mapping[KeyPath, Any], roots: set[KeyPath]) -> dict[KeyPath, Any]:
    return {
        path: note
        for path, note in notes.items()
        if any(path[:end] in roots for end in range(1, len(path) + 1))
    }
