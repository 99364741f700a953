"""Tell what a class is made of, and find the class or function that a checkpoint names."""

import abc
import contextlib
import functools
import logging
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any, Generic, Protocol

import torch

from ckptio._state.searching import family_of

_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9
_HOLD_NOTHING = object, Generic, Protocol, contextlib.AbstractContextManager, types.SimpleNamespace
_STANDARD_HOLDERS = {"argparse.Namespace", "argparse._AttributeHolder", "types.SimpleNamespace"}
_HARMLESS = Any, bool, dict, float, int, list, set, str, tuple
_CODE = (
    type,
    classmethod,
    property,
    staticmethod,
    functools.partial,
    type(functools.cache(len)),
    type(vars(abc.ABC)["_abc_impl"]),
    types.BuiltinFunctionType,
    types.FunctionType,
    types.GenericAlias,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.MethodType,
    types.MethodWrapperType,
    types.ModuleType,
    types.UnionType,
    types.WrapperDescriptorType,
    # These are no code, but have no state that a run could take along either.
    logging.Logger,
    types.MappingProxyType,
    weakref.ref,
    type(threading.Lock()),
    type(threading.RLock()),
)


class UnknownNameError(Exception):
    """A checkpoint names a class or a function that can't be used."""


def name_of(code: Any) -> str:
    named = code if isinstance(getattr(code, "__qualname__", None), str) else type(code)
    module = getattr(named, "__module__", None)
    return f"{'__main__' if module == '__mp_main__' else module}.{named.__qualname__}"


def is_code(cls: type) -> bool:
    # A manager may be an attribute of a listed object. It has credentials, and no state of the run.
    is_ours = any(str(each.__module__).partition(".")[0] == "ckptio" for each in cls.__mro__)
    if is_ours and not (hasattr(cls, "state_dict") or issubclass(cls, torch.Tensor)):
        return True
    return issubclass(cls, _CODE) or cls is object or cls.__module__ == "typing"


def is_transparent(cls: type, base: type = object) -> bool:
    """Tell whether an instance has no state beyond its attributes and what `base` holds."""
    return all(
        each in _HOLD_NOTHING or _is_python(each) for each in {*cls.__mro__} - {*base.__mro__}
    )


def attributes_of(value: Any) -> dict[str, Any]:
    found = {}
    for name, slot in _slots_of(type(value).__mro__).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    own = dict_of(value)
    return found if own is value else found | own  # Some dicts are their own `__dict__`.


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Set them as they are stored, past any property or `__setattr__`."""
    slots = _slots_of(type(value).__mro__)
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            dict_of(value)[name] = item


class Names:
    """Finds classes and functions among those that the program has already.

    Args:
        in_state: Those that the live state holds or is made of.
        trusts_file: Whether any name may be imported, as with `weights_only=False`.
    """

    def __init__(self, in_state: Iterable[Any], *, trusts_file: bool) -> None:
        self._trusts_file = trusts_file
        self._in_state: dict[str, list[Any]] = {}
        for each in {id(each): each for each in (*in_state, *_HARMLESS)}.values():
            self._in_state.setdefault(name_of(each), []).append(each)
        self._classes: dict[str, type | None] = {}

    def find_class(self, name: str, base: type = object) -> Any:
        """Return a subclass of `base` whose instances are safe to build from stored attributes."""
        cls = self.class_named(name)
        if cls is None:
            raise UnknownNameError(f"its class {name} has to be imported before the restore")
        if not issubclass(cls, base):
            raise UnknownNameError(f"its class {name} is no {base.__name__} any more")
        if hasattr(cls, "__del__") and not self._trusts_file:
            raise UnknownNameError(f"it is a {name}, which has to be built before the restore")
        return cls

    def class_named(self, name: str) -> type | None:
        """The search finds local classes too. One that was defined again comes last."""
        if name not in self._classes:
            existing = (each for each in family_of(object) if name_of(each) == name)
            found = self._in_state.get(name) or self._imported(name) or list(existing)
            self._classes[name] = found[-1] if found and isinstance(found[-1], type) else None
        return self._classes[name]

    def find_code(self, name: str) -> Any:
        """Return a function or class that the state has elsewhere, and that is tied to nothing."""
        found = self._in_state.get(name) or self._imported(name)
        is_free = len(found) == 1 and not getattr(found[0], "__closure__", None)
        if not is_free or isinstance(found[0], (types.MethodType, functools.partial)):
            raise UnknownNameError(
                f"it is {name}, so its holder has to be built before the restore"
            )
        return found[0]

    def _imported(self, name: str) -> list[Any]:
        if self._trusts_file:
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                return [pkgutil.resolve_name(name)]
        return []


def _is_python(cls: type) -> bool:
    """Tell whether a class is written in Python, and is no handle from the standard library."""
    package = str(cls.__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package not in ("abc", "collections")
    if is_standard and name_of(cls) not in _STANDARD_HOLDERS:
        return False
    has_native_new = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not has_native_new


@functools.lru_cache(maxsize=256)
def _slots_of(classes: tuple[type, ...]) -> dict[str, Any]:
    return {
        name: member
        for each in classes
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def dict_of(value: object) -> dict[str, Any]:
    """Return its `__dict__`, past any `__getattr__`, or an empty dict if it has none."""
    if not type(value).__dictoffset__:
        return {}
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found
