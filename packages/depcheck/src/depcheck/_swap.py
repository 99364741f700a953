"""Temporarily replace a module's attributes with other attributes of the same module."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any, TypeVar

from depcheck._importing import is_importing, wait_for_import
from depcheck._lazy import LazyModule
from depcheck._names import is_import_name, public
from depcheck._wrapping import wrap

Function = TypeVar("Function")
_ABSENT = object()


@public
def swap_attributes(module_name: str | ModuleType, alternatives: Mapping[str, str]) -> Swap:
    """Replace a module's attributes with alternatives, for a block or a decorated function.

    With `{"op": "fast_op"}`, `module.op` is `module.fast_op` until the end of the block. The module
    may be imported before the block or inside it. All threads see the swap. Blocks may nest and
    overlap: the newest open block wins, and the last one to end restores the originals.

    Raises:
        AttributeError: The module has no such alternative. This is raised as the block starts, or
            as it ends if the module was imported inside it.
    """
    return Swap(module_name, alternatives)


class Swap:
    """A context manager and decorator. It can be reused, and by many threads at once."""

    def __init__(
        self, module: str | ModuleType, alternatives: Mapping[str, str], *, strict: bool = True
    ) -> None:
        self._name = module.__name__ if isinstance(module, ModuleType) else module
        # Keep the object, since a module that is not in `sys.modules` can't be found by its name.
        self._given = None if isinstance(module, str | LazyModule) else module
        self._alternatives = dict(alternatives)
        self._strict = strict
        if not isinstance(self._name, str) or not is_import_name(self._name):
            raise ValueError(f"{module!r} is neither a module nor an absolute import name.")
        if not all(isinstance(name, str) for pair in self._alternatives.items() for name in pair):
            raise TypeError("The alternatives map names to names, as in {'op': 'fast_op'}.")

    def __call__(self, function: Function) -> Function:
        if isinstance(function, type):
            raise TypeError(f"Decorate the methods of {function.__name__}, and not the class.")
        wrapped: Function = wrap(function, lambda: self, lambda: self)
        return wrapped

    def __enter__(self) -> None:
        with _state.lock:
            _state.open.append(self)
        try:
            module = self._module()
            if module is None or is_importing(module):
                _install_finder()
                wait_for_import(self._name)  # Another thread may have begun before the finder.
            self._verify()
            _apply(self._name, self._module())
        except BaseException:
            self._close()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close()
        if kind is None:
            self._verify()

    def __reduce__(self) -> tuple[Any, ...]:
        return swap_attributes, (self._given or self._name, self._alternatives)

    def _module(self) -> Any:
        return self._given or sys.modules.get(self._name)

    def _verify(self) -> None:
        module = self._module()
        if self._strict and module is not None and not is_importing(module):
            for name, alternative in self._alternatives.items():
                if not hasattr(module, alternative):
                    raise AttributeError(f"{self._name} has no {alternative!r} to use as {name!r}.")

    def _close(self) -> None:
        with _state.lock:
            del _state.open[max(at for at, each in enumerate(_state.open) if each is self)]
            for patch in list(_state.patches):
                if patch.name == self._name:
                    patch.update()
            if not _state.open and _SwappingFinder in sys.meta_path:
                sys.meta_path = [each for each in sys.meta_path if each is not _SwappingFinder]


class _Patch:
    """The changes that the open swaps have made to one module. Use it under `_state.lock`."""

    def __init__(self, name: str, module: object) -> None:
        self.name = name
        self.module = module
        self.computed: dict[str, object] = {}  # Alternatives from the module's `__getattr__`.
        self._originals: dict[str, object] = {}

    def update(self) -> None:
        """Assign each name its final value in one step, so that no thread sees an interim value."""
        namespace = vars(self.module)
        swaps = _open_swaps(self.name, self.module)
        values = {}
        for swap in swaps:
            for name, alternative in swap._alternatives.items():
                value = self._originals.get(alternative, namespace.get(alternative, _ABSENT))
                value = self.computed.get(alternative, _ABSENT) if value is _ABSENT else value
                if value is not _ABSENT:
                    values[name] = value
        for name in values:
            self._originals.setdefault(name, namespace.get(name, _ABSENT))
        for name in self._originals.keys() - values.keys():
            values[name] = self._originals.pop(name)
        for name, value in values.items():
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value
        if not swaps:
            _state.patches.remove(self)


class _State:
    def __init__(self) -> None:
        self.open: list[Swap] = []
        self.patches: list[_Patch] = []
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_state.renew_lock)


def _open_swaps(name: str, module: object) -> list[Swap]:
    return [each for each in _state.open if each._name == name and each._given in (None, module)]


def _apply(name: str, module: object) -> None:
    if module is None:
        return
    with _state.lock:
        wanted = {
            each for swap in _open_swaps(name, module) for each in swap._alternatives.values()
        }
    # Outside the lock, since a module's `__getattr__` may import, and wait for another thread.
    computed = {each: getattr(module, each, _ABSENT) for each in wanted - vars(module).keys()}
    with _state.lock:
        patch = next((p for p in _state.patches if p.module is module and p.name == name), None)
        if patch is None:
            patch = _Patch(name, module)
            _state.patches.append(patch)
        patch.computed |= computed
        patch.update()


def _install_finder() -> None:
    with _state.lock:
        if _SwappingFinder not in sys.meta_path:
            # Assign a new list. Another thread may be iterating over the old one in an import, and
            # changing that list could make it skip a finder.
            sys.meta_path = [_SwappingFinder, *sys.meta_path]


class _SwappingFinder:
    """An import hook that applies the open swaps to a module right after its code has run."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if all(swap._name != name for swap in list(_state.open)):
            return None
        for finder in sys.meta_path:
            is_other = finder is not _SwappingFinder and hasattr(finder, "find_spec")
            if is_other and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _SwappingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _SwappingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader  # Put the real loader back.
        self._loader.exec_module(module)
        _apply(self._spec.name, sys.modules.get(self._spec.name, module))
