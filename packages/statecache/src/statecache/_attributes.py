"""Walk what a module's plain attributes hold, and record it so that it can go back in place."""

import collections
import contextlib
import functools
import inspect
import io
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from statecache import _rng, _torch_compat
from statecache._cacher import StateCacher

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = (dict, list, set, collections.deque, tuple, frozenset)
_CODE = (type, types.ModuleType, weakref.ref, property)
# Training does not change these, or they have their own way to go back.
_LEFT_ALONE = (nn.Module, Dataset, DataLoader, StateCacher)


def values_in(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """Yield each container, object, tensor, array and generator that their attributes hold."""
    pending = [value for module in modules for value in own_attributes(module).values()]
    seen: dict[int, object] = {}
    known_data: set[int] = set()
    while pending:
        value = pending.pop()
        if id(value) in seen or type(value) in _SCALARS or isinstance(value, _LEFT_ALONE):
            continue
        seen[id(value)] = value
        if _is_plain_object(value) and not _holds_only_data(value, known_data):
            continue
        yield value
        pending += _children(value)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that go back. A wrapper's mirror the state of its process group."""
    attributes = vars(module)
    if _is_parallel_wrapper(module):
        return {name: attributes[name] for name in _torch_compat.STRUCTURE if name in attributes}
    return dict(attributes)


def record_module(module: nn.Module) -> Callable[[], None]:
    """Record a module's class, which `weight_norm` changes, and what each attribute refers to."""
    cls = type(module)
    attributes = own_attributes(module)
    is_whole = not _is_parallel_wrapper(module)

    def undo() -> None:
        module.__class__ = cls
        current = vars(module)
        current.update(attributes)
        for name in current.keys() - attributes.keys() if is_whole else ():
            del current[name]

    return undo


def record(value: Any) -> Iterator[Callable[[], object]]:
    """Yield the functions that put a container, a plain object or a generator back."""
    if _rng.is_generator(value):
        yield from _rng.capture([value], with_globals=False)
    elif isinstance(value, dict | list | set | collections.deque):
        yield functools.partial(_refill, value, _entries(value))
    elif _is_plain_object(value):
        yield functools.partial(_set_fields, value, _fields(value))


def has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_writable_array(value: Any) -> bool:
    """Tell whether it is a NumPy array of numbers. A memmap, which is a file, does not count."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray) and (
        value.flags.writeable and not value.dtype.hasobject
    )


def _is_parallel_wrapper(module: nn.Module) -> bool:
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return isinstance(module, (nn.parallel.DistributedDataParallel, fsdp))


def _is_plain_object(value: Any) -> bool:
    """Tell whether its fields are all its state, so that pickle copies it without its help."""
    cls = type(value)
    if cls is types.SimpleNamespace:
        return True
    if issubclass(cls, (*_CONTAINERS, *_CODE)) or has_state(value) or _has_own_pickling(cls):
        return False
    try:
        value.__reduce_ex__(2)
    except TypeError:
        return False
    return True


def _has_own_pickling(cls: type) -> bool:
    names = "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__"
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in names)


def _holds_only_data(root: object, known_data: set[int]) -> bool:
    """A trainer, a logger or a queue holds a module, a file or a lock. Those must not go back."""
    pending = [root]
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        if id(value) in seen or id(value) in known_data or type(value) in _SCALARS:
            continue
        if _is_resource(value):
            return False
        seen.add(id(value))
        pending += _children(value)
    known_data |= seen
    return True


def _is_resource(value: Any) -> bool:
    if isinstance(value, nn.Module | io.IOBase):
        return True
    if isinstance(value, (*_CONTAINERS, *_CODE)) or inspect.isroutine(value) or has_state(value):
        return False
    return not (_has_own_pickling(type(value)) or _is_plain_object(value))


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, _CONTAINERS):
        return value
    return _fields(value).values() if _is_plain_object(value) else ()


def _entries(container: Any) -> list[Any]:
    """Return the items, or a dict's keys followed by its values."""
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def _refill(container: Any, entries: list[Any]) -> None:
    current = _entries(container)
    if len(current) == len(entries) and all(map(operator.is_, current, entries)):
        return  # It may be of a class that forbids changes.
    container.clear()
    if isinstance(container, dict):
        count = len(entries) // 2
        for key, value in zip(entries[:count], entries[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(entries)
    else:
        container.extend(entries)


def _fields(value: object) -> dict[str, Any]:
    fields = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # It is not set.
            fields[name] = slot.__get__(value)
    return fields


def _set_fields(value: object, fields: dict[str, Any]) -> None:
    slots = _slots_of(type(value))
    for name in _fields(value).keys() - fields.keys():
        object.__delattr__(value, name)
    for name, each in fields.items():
        if name in slots:
            slots[name].__set__(value, each)
        else:
            vars(value)[name] = each


def _slots_of(cls: type) -> dict[str, Any]:
    own = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {k: v for each in own for k, v in each.items() if inspect.ismemberdescriptor(v)}
