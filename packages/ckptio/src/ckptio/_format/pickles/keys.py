"""Choose parts of a checkpoint by their keys."""

import difflib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ckptio._base import trees
from ckptio._base.errors import printable
from ckptio._base.trees import KeyPath
from ckptio._format.pickles.inert import Call

_KEYS_SHOWN = 20


class UnknownKeyError(KeyError):
    """A `KeyError` whose message is shown as a sentence, not as a key."""

    def __str__(self) -> str:
        return str(self.args[0])


def key_paths(keys: Iterable[Hashable]) -> list[KeyPath]:
    if isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list, such as keys=[{keys!r}].")
    paths = [key if isinstance(key, tuple) else (key,) for key in keys]
    for path in paths:
        if not all(isinstance(step, Hashable) for step in path):
            raise TypeError(f"A nested path in keys must be a tuple, got {path[0]!r}.")
    return paths


def children(node: Any) -> Mapping[Any, Any]:
    """Return what keys can choose inside `node`."""
    if isinstance(node, Call):  # A stand-in for a subclass of dict or list.
        return node.entries or dict(enumerate(node.elements))
    return trees.children(node)


def prune(node: Any, paths: list[KeyPath], name: str, place: str = "checkpoint") -> Any:
    """Return `node` with only the given paths, in the file's order.

    A list that is cut into becomes a dict by index, so that the same subscripts still work.
    """
    if () in paths:
        return node
    available = children(node)
    below: dict[Hashable, list[KeyPath]] = {}
    for key, *rest in paths:
        if key not in available:
            raise UnknownKeyError(printable(f"{name}: {_explain(place, key, list(available))}"))
        below.setdefault(key, []).append(tuple(rest))
    kept = {
        key: prune(value, below[key], name, f"{place}[{key!r}]")
        for key, value in available.items()
        if key in below
    }
    if type(node) is not OrderedDict:
        return kept
    ordered = OrderedDict(kept)
    vars(ordered).update(vars(node))  # A state dict's `_metadata`.
    return ordered


def _explain(place: str, key: Hashable, available: list[Any]) -> str:
    if not available:
        return f"{place} has no keys, so no {key!r}."
    more = f" and {len(available) - _KEYS_SHOWN} more" if len(available) > _KEYS_SHOWN else ""
    close = difflib.get_close_matches(repr(key), [repr(each) for each in available], n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"{place} has no key {key!r}. It has {available[:_KEYS_SHOWN]}{more}.{hint}"
