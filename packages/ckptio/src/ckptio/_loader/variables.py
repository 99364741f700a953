"""The attributes that a pass over a stream or a sampler changes, other than generators."""

import collections
import copy
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ckptio._loader.reachable import attributes

_MOST_ELEMENTS = 10_000_000  # A larger array is the data, and not an order.


class Attributes:
    """A shallow copy of some objects' attributes, which can be put back in this process."""

    def __init__(self, objects: Iterable[object], *, skip: object = None) -> None:
        self._skip = skip
        self._saved = [(each, self._copied(attributes(each))) for each in objects]

    def put_back(self, *, keeps_new: bool = False) -> None:
        """With `keeps_new`, an attribute that was missing or None keeps what it has got."""
        for each, values in self._saved:
            now = attributes(each)
            new = {name: now[name] for name in now if keeps_new and values.get(name) is None}
            now.clear()
            now.update(self._copied(values) | new)

    def _copied(self, values: Mapping[str, Any]) -> dict[str, Any]:
        items = dict(values).items()  # Another thread may add an attribute.
        return {name: each if each is self._skip else _copy(each) for name, each in items}


class Variables:
    """What streams carry from one pass to the next: counters, and lists that they shuffle.

    It follows the integers and lists of the root and of iterable datasets. Of a sampler or a stage
    in a list, such as WebDataset's `detshuffle`, it follows `epoch`. Other objects that a dataset
    can reach may be the training loop's.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._first: dict[str, tuple[object, str, Any]] = {}
        for path, owner in objects.items():
            is_followed = not path or _is_stream(owner)
            is_listed = type(objects.get(path.rpartition(".")[0])) in (list, tuple)
            if not (is_followed or is_listed or hasattr(type(owner), "__iter__")):
                continue
            for name, value in (dict(vars(type(owner))) | attributes(owner)).items():
                if type(value) is int and (is_followed or name in ("epoch", "_epoch")):
                    self._first[f"{path}.{name}"] = owner, name, value
                elif is_followed and _is_sequence(value):
                    self._first[f"{path}.{name}"] = owner, name, _items(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variables, ({},)  # A worker follows those of its own copy.

    def changes(self) -> dict[str, Any]:
        """Return each changed integer, and each shuffled list's order as indices into the first."""
        changes: dict[str, Any] = {}
        for key, (owner, name, first) in self._first.items():
            value = getattr(owner, name, None)
            if type(first) is int:
                if type(value) is int and value != first:
                    changes[key] = value
            elif order := _order(value, first):
                changes[key] = order
        return changes

    def set(self, changes: Mapping[str, Any]) -> None:
        """Apply these changes, and undo all others."""
        for key in (changes.keys() | self.changes().keys()) & self._first.keys():
            owner, name, first = self._first[key]
            if type(first) is int:
                attributes(owner)[name] = changes.get(key, first)
                continue
            order = changes.get(key, range(len(first)))
            if len(order) == len(first):
                getattr(owner, name)[:] = [first[index] for index in order]


def _copy(value: Any) -> Any:
    if type(value) is torch.Tensor and value.numel() <= _MOST_ELEMENTS:
        return value.clone()
    is_buffer = type(value) in (dict, set, collections.deque) or _is_sequence(value)
    return copy.copy(value) if is_buffer else value


def _is_stream(value: object) -> bool:
    return IterableDataset in type(value).__mro__


def _is_sequence(value: Any) -> bool:
    if type(value).__name__ == "ndarray":
        return bool(value.ndim == 1 and len(value) <= _MOST_ELEMENTS)
    return type(value) is list


def _items(sequence: Any) -> list[Any]:
    return list(sequence) if isinstance(sequence, list) else sequence.tolist()


def _order(value: Any, first: list[Any]) -> list[int] | None:
    """Return where each item was at first, if they are the same items in another order."""
    if not _is_sequence(value) or len(value) != len(first):
        return None
    items = _items(value)
    if all(map(operator.is_, items, first)):
        return None
    first_keys = list(map(_key, first))
    keys = list(map(_key, items))
    if keys == first_keys or collections.Counter(keys) != collections.Counter(first_keys):
        return None
    places = {key: index for index, key in enumerate(first_keys)}
    return [places[key] for key in keys]


def _key(item: object) -> object:
    return item if isinstance(item, str | int | float) else ("object", id(item))
