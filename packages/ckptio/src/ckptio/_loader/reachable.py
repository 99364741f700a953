"""Walk the objects that a dataset, a sampler or a collate function can use."""

import collections
import contextlib
import functools
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 100  # A longer list holds samples, not transforms.
_LEAVES = (str, bytes, int, float, type(None), types.ModuleType, torch.Tensor)
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def reachable(root: object, *, skip: object = None) -> Iterator[tuple[str, Any]]:
    """Yield each object once, nearest first, with a path that is the same in every process.

    The walk follows attributes, items and closures. In the user's own code it also follows the
    global variables that a function or a method names.
    """
    queue, seen = collections.deque([("", root)]), {id(root): root, id(skip): skip}
    while queue:
        path, value = queue.popleft()
        yield path, value
        for name, part in _parts(value) if len(seen) < _MOST_OBJECTS else ():
            if id(part) not in seen and not issubclass(type(part), _LEAVES):
                seen[id(part)] = part
                queue.append((f"{path}.{name}", part))


def attributes(value: object) -> dict[str, Any]:
    """Return `vars(value)` or nothing, without running any `__getattr__`."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _parts(value: Any) -> Iterable[tuple[object, object]]:
    kind = type(value)
    if kind in (list, tuple, dict, collections.OrderedDict):
        items = value.values() if isinstance(value, dict) else value
        return list(enumerate(items)) if len(value) <= _MOST_ITEMS else []
    if kind is types.FunctionType:
        return _variables(value)
    if kind is types.MethodType:
        return enumerate((value.__self__, value.__func__))
    if kind is types.BuiltinMethodType:
        return [("self", value.__self__)]
    if kind is functools.partial:
        return enumerate((value.func, value.args, value.keywords))
    if issubclass(kind, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        is_users = _is_users(file) if file else value.__module__ == "__main__"
        members = [item for item in vars(value).items() if is_users or not callable(item[1])]
        return [*members, *enumerate(value.__bases__)]
    return [*attributes(value).items(), ("class", kind)]


def _variables(function: types.FunctionType) -> Iterator[tuple[object, object]]:
    yield from enumerate(function.__defaults__ or ())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    if _is_users(function.__code__.co_filename):
        yield from ((name, function.__globals__.get(name)) for name in _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # A comprehension or an inner function.
            yield from _names(constant)


def _is_users(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, "<frozen"))
