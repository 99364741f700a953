"""Find the part of a checkpoint that is a model's state dict."""

from collections.abc import Iterable
from typing import Any

from ckptio._base.errors import printable
from ckptio._base.trees import KeyPath
from ckptio._format.pickles.inert import Call
from ckptio._format.pickles.keys import children, prune
from ckptio._step.contents.files import Contents
from ckptio._step.contents.leaves import as_dense


def part_of(contents: Contents, path: KeyPath) -> Any:
    """Return the node at `path`, or raise a `KeyError` that lists the keys."""
    node = prune(contents.tree, [path], contents.name)
    for key in path:
        node = node[key]
    return node


def weights_in(contents: Contents, how_to_choose: str) -> KeyPath:
    """Return the path of the only state dict: the whole checkpoint, or one of its entries."""
    top = children(contents.tree)
    found: list[KeyPath] = [()] if _has_weights(top.values()) else []
    for key, entry in top.items():
        values = children(entry).values() if isinstance(entry, dict) else ()
        tensors = [each for each in values if as_dense(each)]
        if (
            _has_weights(tensors)
            and 2 * len(tensors) > len(values)
            and not _is_flat_optimizer(entry)
        ):
            found.append((key,))
    if len(found) == 1:
        return found[0]
    if not top and isinstance(contents.tree, Call):
        kind = repr(contents.tree.function)
        raise ValueError(printable(f"{contents.name} holds a pickled {kind}, and no state dict."))
    if not found and top and all(map(as_dense, top.values())):
        return ()
    keys = [path[0] if path else "" for path in found] or list(top)[:20]
    fact = "has several state dicts," if found else "has no state dict at its top, where it has"
    raise ValueError(printable(f"{contents.name} {fact} {keys}. {how_to_choose}"))


def _has_weights(values: Iterable[Any]) -> bool:
    tensors = filter(None, map(as_dense, values))
    return any(each.shape and each.dtype.is_floating_point for each in tensors)


def _is_flat_optimizer(entry: Any) -> bool:
    return any(str(key).startswith("param_groups.") for key in entry)
