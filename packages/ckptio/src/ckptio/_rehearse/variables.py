"""Name and fingerprint what is reachable from the script's variables, in bounded time."""

import argparse
import contextlib
import functools
import inspect
import itertools
import os
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ckptio._rehearse import fingerprints
from ckptio._rehearse.libraries import is_library
from ckptio._rehearse.records import Kind, Value, Values
from ckptio._state.rng import RNGState
from ckptio._state.searching import closure_of
from ckptio._state.values.classes import attributes_of

_MOST_VALUES = 200_000
_MOST_PER_VARIABLE = 20_000
_MOST_ITEMS = 1000
_MOST_LEVELS = 16
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DEFAULTS = (int, float, str, type(None))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_OPAQUE = {*sys.stdlib_module_names, "ckptio"}  # Their frames and objects hold no training state.
_MODULE_PARTS = set(vars(torch.nn.Module()))


def observe(*, entries: list[Any], open_loaders: Collection[int]) -> Values:
    """Fingerprint the global generators and the variables of the script that is calling.

    Args:
        entries: The values of the managers' states.
        open_loaders: The ids of the DataLoaders that have an iterator.
    """
    walk = _Walk(entries, open_loaders)
    return fingerprints.of_global_generators() | walk.run(_roots())


class _Place(NamedTuple):
    """Where a value was found. `owner` and `is_owner_saved` are as in `Value`."""

    name: str
    owner: str
    is_owner_saved: bool = False
    in_state_dict: bool = False
    in_library: bool = False  # Inside an object such as a progress bar, whose numbers don't count.
    in_module: bool = False  # Directly inside an nn.Module, whose state_dict covers its children.
    level: int = 0

    def below(self, suffix: str, **changes: Any) -> "_Place":
        return self._replace(name=self.name + suffix, level=self.level + 1, **changes)


class _Walk:
    def __init__(self, entries: list[Any], open_loaders: Collection[int]) -> None:
        self._entries = {id(entry) for entry in entries}
        self._open_loaders = open_loaders
        self._values: Values = {}
        # Each object's one name, which also ends cycles. Holding the object keeps its id unique.
        self._claimed: dict[int, tuple[str, object]] = {}
        self._tensors: dict[str, tuple[torch.Size, int]] = {}  # The shape and address, by name.
        self._saved_addresses: set[int] = set()
        self._parameter_shapes: dict[int, torch.Size] = {}
        self._budget = 0

    def run(self, roots: dict[str, Any]) -> Values:
        for name, value in roots.items():  # So that `model` is not called `ema.model`.
            if not issubclass(type(value), _CONTAINERS):
                self._claimed.setdefault(id(value), (name, value))
        left = _MOST_VALUES
        for name, value in roots.items():
            allowed = min(left, _MOST_PER_VARIABLE)
            self._budget = allowed
            self._visit(value, _Place(name, owner=name))
            left -= allowed - self._budget
        self._classify_tensors()
        return self._values

    def _visit(self, value: Any, place: _Place) -> None:
        if self._budget <= 0 or place.level > _MOST_LEVELS:
            return
        self._budget -= 1
        with contextlib.suppress(Exception):  # An object that resists must not crash the script.
            leaf = fingerprints.of_leaf(value, sampled=True)
            if leaf is None or leaf.kind is Kind.GENERATOR:
                first_name, _ = self._claimed.setdefault(id(value), (place.name, value))
                if first_name != place.name:
                    return
            if leaf:
                self._record(leaf, place)
                if isinstance(value, torch.Tensor):
                    self._visit_tensor(value, place)
            elif isinstance(value, _CONTAINERS):
                self._visit_container(value, place)
            elif not isinstance(value, RNGState):
                self._visit_object(value, place)

    def _record(self, value: Value, place: _Place) -> None:
        if place.in_library and value.kind in (Kind.INTEGER, Kind.OTHER):
            return
        kind = Kind.STATE if place.in_state_dict else value.kind
        found = Value(value.digest, value.text, kind, place.owner, place.is_owner_saved)
        self._values.setdefault(place.name, found)

    def _visit_tensor(self, tensor: torch.Tensor, place: _Place) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            self._parameter_shapes[id(tensor)] = tensor.shape
        self._tensors.setdefault(place.name, (tensor.shape, tensor.data_ptr()))
        if id(tensor) in self._entries or (place.is_owner_saved and place.in_state_dict):
            self._saved_addresses.add(tensor.data_ptr())

    def _visit_container(self, container: Any, place: _Place) -> None:
        self._record(fingerprints.of_length(container), place)
        if isinstance(container, (set, frozenset)):
            return
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for position, (key, item) in enumerate(list(itertools.islice(items, _MOST_ITEMS))):
            self._visit(item, place.below(fingerprints.subscript(key, position)))

    def _visit_object(self, value: Any, place: _Place) -> None:
        is_module = isinstance(value, torch.nn.Module)
        is_saved = id(value) in self._entries
        is_stateful = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
        own = place._replace(owner=place.name, is_owner_saved=is_saved, in_library=False)
        if isinstance(value, Iterable) and not is_module:
            # Its state_dict is not called: that would start a StatefulDataLoader's epoch.
            is_open = isinstance(value, DataLoader) and id(value) in self._open_loaders
            if (is_open or is_stateful) and not (is_saved or place.is_owner_saved):
                self._record(Value(0, "" if is_stateful else "open", Kind.LOADER), own)
            place = own if is_saved else place
        elif is_stateful and not (is_module and place.in_module):
            place = own
            self._visit_state_dict(value, place._replace(in_state_dict=True))
        is_own = _is_own(value)
        for name, part in list(itertools.islice(_attributes(value, is_own), _MOST_ITEMS)):
            below = place.below(f".{name}", in_library=not (is_own or is_module))
            owner = place.owner if place.is_owner_saved else below.name
            self._visit(part, below._replace(owner=owner, in_module=is_module))

    def _visit_state_dict(self, value: Any, place: _Place) -> None:
        self._record(Value(0), place._replace(in_state_dict=False))  # Shows that it exists.
        # A scheduler that is rebuilt with last_epoch= is right, yet its private counters differ.
        is_scheduler = isinstance(value, torch.optim.lr_scheduler.LRScheduler)
        for key, part in value.state_dict().items():
            if not (is_scheduler and key.startswith("_")):
                self._visit(part, place.below(f".{key}"))

    def _classify_tensors(self) -> None:
        shapes = self._parameter_shapes.values()
        flattened = torch.Size([sum(shape.numel() for shape in shapes)])
        weight_shapes = {flattened, *(shape for shape in shapes if len(shape) > 1)}
        for name, (shape, address) in self._tensors.items():
            value = self._values[name]
            is_entry = value.kind is Kind.STATE and value.is_owner_saved
            if address and address in self._saved_addresses and not is_entry:
                self._values[name] = replace(value, kind=Kind.SAVED)
            elif value.kind is Kind.TENSOR and shape in weight_shapes:
                self._values[name] = replace(value, kind=Kind.WEIGHTS)


def _roots() -> dict[str, Any]:
    """Return the variables of the calling frames, outermost first, and of the script's modules."""
    frames = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _OPAQUE:
            frames.append(frame)
    roots: dict[str, Any] = {}
    scopes = [("", vars(sys.modules["__main__"]))]
    scopes += [(f"{each.f_code.co_name}().", each.f_locals) for each in reversed(frames)]
    for prefix, scope in scopes:
        for name, value in _without_dunders(scope):
            if roots.setdefault(name, value) is not value:
                roots[prefix + name] = value
    for module_name, module in list(sys.modules.items()):
        if _is_own_module(module) and module is not sys.modules["__main__"]:
            roots |= {f"{module_name}.{name}": v for name, v in _without_dunders(vars(module))}
    return roots


def _attributes(value: Any, is_own: bool) -> Iterator[tuple[str, Any]]:
    """Yield an object's parts, without running its properties. A library's must be public."""
    if isinstance(value, types.MethodType):
        yield "__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, itertools.count):
        yield "count", repr(value)
    elif isinstance(value, types.GeneratorType) and is_own:
        yield from inspect.getgeneratorlocals(value).items()
    elif isinstance(value, types.FunctionType) and is_own:
        yield from closure_of(value)
        yield from _without_dunders(vars(value))
    elif is_own or type(value).__module__.partition(".")[0] not in _OPAQUE:
        is_module = isinstance(value, torch.nn.Module)
        if is_module:
            yield from value.named_children()
            yield from value.named_parameters(recurse=False)
            yield from value.named_buffers(recurse=False)
        for name, part in _without_dunders(_defaults_of(value) | attributes_of(value)):
            if not name.startswith("_") or (is_own and not (is_module and name in _MODULE_PARTS)):
                yield name, part


def _defaults_of(value: Any) -> dict[str, Any]:
    """Return the class attributes that an instance of the script's classes starts with."""
    classes = (each for each in reversed(type(value).__mro__) if _is_own(each))
    items = (item for each in classes for item in vars(each).items())
    return {name: each for name, each in items if isinstance(each, _DEFAULTS)}


def _without_dunders(scope: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in list(scope.items()) if not name.startswith("__")]


def _is_own(value: Any) -> bool:
    """Tell whether the script's code defines a function, a class, or an object's class."""
    if isinstance(value, (*_NAMESPACES, itertools.count)):
        return True
    if isinstance(value, types.GeneratorType):
        return not is_library(value.gi_code.co_filename)
    definition = value if isinstance(value, (type, types.FunctionType)) else type(value)
    return _is_own_module(sys.modules.get(definition.__module__))


def _is_own_module(module: object) -> bool:
    # The test of type leaves out lazy modules, which import on any access.
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return module is sys.modules["__main__"] or (
        isinstance(file, str) and os.path.isabs(file) and not is_library(file)
    )
