"""Walk the objects that a dataset, a sampler or a collate function can use."""

import collections
import contextlib
import functools
import gc
import itertools
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

_SHORT = 100  # A longer container probably holds samples, so it is first scanned in bulk.
_PLAIN = list, tuple, dict, collections.OrderedDict
_CONTAINERS = list, tuple, dict, collections.deque
LEAVES = str, bytes, int, float, type(None), types.ModuleType, torch.Tensor
_CODE = types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial
_LIBRARIES = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()

Parts = Iterable[tuple[object, object]]


class Samples:
    """Remembers which long containers hold only samples, so that each is scanned once."""

    def __init__(self, is_sought: Callable[[type], bool]) -> None:
        self._is_sought = is_sought
        self._known: dict[int, tuple[Any, int, list[type]]] = {}

    def keep_only(self, objects: Iterable[object]) -> None:
        """Let go of the other containers, which the dataset has replaced."""
        self._known = {key: self._known[key] for key in self._known.keys() & map(id, objects)}

    def classes_in(self, container: Any) -> list[type] | None:
        """Return the samples' classes, or None if there is more than samples in the container."""
        _, length, classes = self._known.get(id(container), (None, None, []))
        if length == len(container):
            return classes
        kinds = self._scan(container)
        if kinds is None:
            return None
        classes = sorted(kinds, key=repr)
        self._known[id(container)] = container, len(container), classes
        return classes

    def _scan(self, container: Any) -> set[type] | None:
        """Go down one level at a time, with no step in Python for a single object."""
        level = [container]
        seen = {id(container)}
        met = set()
        while level:
            parts = gc.get_referents(*level)
            kinds = {k for k in set(map(type, parts)) if not issubclass(k, (*LEAVES, type))}
            if any(self._is_more_than_a_sample(kind) for kind in kinds):
                return None
            met |= kinds
            level = list(itertools.compress(parts, map(kinds.__contains__, map(type, parts))))
            if kinds != {tuple}:  # Tuples alone can't form a cycle.
                new = dict(zip(map(id, level), level, strict=True))
                level = list(map(new.__getitem__, new.keys() - seen))
                seen.update(new)
        return met

    def _is_more_than_a_sample(self, kind: type) -> bool:
        return self._is_sought(kind) or issubclass(kind, (*_CODE, torch.utils.data.Dataset))


def reachable(
    root: object, *, skip: Collection[object], samples: Samples
) -> Iterator[tuple[str, Any]]:
    """Yield each object once, with a path that is the same in every process.

    The walk follows attributes, items and closures. In the user's own code it also follows the
    global variables that a function or a method names. Seeds derive from the paths, so the order
    must never change: the nearest object comes first, and `_further_parts` come after all others.
    """
    seen = {id(each): each for each in (root, *skip)}
    queue = collections.deque([("", root)])
    postponed: collections.deque[tuple[str, Any]] = collections.deque()
    while queue or postponed:
        if queue:
            path, value = queue.popleft()
            yield path, value
            kind: type = type(value)
            parts = _parts(value)
            if _has_further_parts(kind):
                postponed.append((path, value))
        else:
            path, value = postponed.popleft()
            parts = _further_parts(value, samples)
        for name, part in parts:
            if id(part) not in seen and not issubclass(type(part), LEAVES):
                seen[id(part)] = part
                queue.append((f"{path}.{name}", part))


def attributes(value: object) -> dict[str, Any]:
    """Return `vars(value)` or nothing, without running any `__getattr__`."""
    try:
        found = type(value).__dictoffset__ and object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


@functools.lru_cache(maxsize=4096)
def _has_further_parts(kind: type) -> bool:
    return issubclass(kind, _CONTAINERS) or any(vars(k).get("__slots__") for k in kind.__mro__)


def _parts(value: Any) -> Parts:
    kind = type(value)
    if kind in _PLAIN:
        return _items(value) if len(value) <= _SHORT else []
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
    if str(kind.__module__).startswith("ckptio"):  # A dataset may know its loader or the manager.
        return []
    return [*attributes(value).copy().items(), ("class", kind)]


def _further_parts(value: Any, samples: Samples) -> Parts:
    """Return what `_parts` leaves out: slots, and the items of long or unusual containers."""
    if not issubclass(type(value), _CONTAINERS):
        return _slots(value)
    if len(value) <= _SHORT:
        return [] if type(value) in _PLAIN else _items(value)
    classes = samples.classes_in(value)
    return _items(value) if classes is None else [(each.__name__, each) for each in classes]


def _items(container: Any) -> Parts:
    # Copy it in one step, in which no other thread can change it. Building pairs takes many.
    return enumerate(list(dict.values(container) if isinstance(container, dict) else container))


def _slots(value: object) -> Parts:
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if vars(kind).get("__slots__") else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # The slot has no value yet.
                    yield name, slot.__get__(value)


def _variables(function: types.FunctionType) -> Parts:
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
