"""Import a module at its first use, or an object by its dotted name."""

from __future__ import annotations

import sys
from types import ModuleType

from depcheck._check import check, check_module
from depcheck._importing import import_if_present, is_importing
from depcheck._locate import contains_code, locate
from depcheck._names import is_import_name, public
from depcheck._require import require
from depcheck._requirement import Requirement
from depcheck._status import error_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ABSENT = object()
# isinstance, pickle, doctest, abc and pytest look these up on any global. The proxy answers them
# itself, so that they don't trigger the import.
_PROXY_ATTRIBUTES = frozenset(
    {
        "__bases__",
        "__class__",
        "__deepcopy__",
        "__isabstractmethod__",
        "__name__",
        "__reduce_ex__",
        "__setstate__",
        "__test__",
        "__wrapped__",
        "_pytestfixturefunction",
    }
)


@public
def lazy_import(
    name: str, *, requirement: str | None = None, install_hint: str | None = None
) -> ModuleType:
    """Return a proxy that imports the module when one of its attributes is first used.

    If the module is missing, or `requirement` is not satisfied, that use raises
    `MissingDependencyError`. The proxy is not put into `sys.modules`.

    Args:
        name: The module's absolute import name.
        requirement: What the module's distribution must satisfy, such as `"wandb>=0.19"`.
        install_hint: What to tell the user to install instead, such as `"mylib[log]"`.

    Examples:
        >>> decimal = lazy_import("decimal")
        >>> decimal.Decimal("0.1") * 3
        Decimal('0.3')
    """
    _validate(name)
    if requirement is not None:
        Requirement(requirement)
    caller = sys._getframe(1)
    origin = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    return LazyModule(_Loader(name, requirement, origin, install_hint))


@public
def import_object(name: str, *, default: Any = ...) -> Any:
    """Return the module, or the attribute of one, that `"package.module.attribute"` names.

    If that module or attribute does not exist, return `default`, or raise `ImportError` if no
    default is given. An error inside a module that does exist is always raised.
    """
    _validate(name)
    path, *rest = name.split(".")
    found = _import(path)
    if found is _ABSENT and default is ...:
        raise _missing(name, None, None)
    while rest and found is not _ABSENT:
        part = rest.pop(0)
        found = _member(found, path, part, is_last=not rest)
        path = f"{path}.{part}"
    if found is not _ABSENT:
        return found
    if default is not ...:
        return default
    parent, _, part = path.rpartition(".")
    holder = locate(parent) if parent in sys.modules else None
    if holder and (rest or holder.is_namespace):  # The missing part must be a module.
        raise _missing(path, None, name if rest else None)
    raise ImportError(f"Can't import {name}: {parent} has no {part!r}.", name=parent)


class _Loader:
    """Imports the module behind a `LazyModule`.

    It relies on Python's per-module import lock. A second lock here could deadlock with that one.
    """

    def __init__(
        self, name: str, requirement: str | None, origin: str, install_hint: str | None = None
    ) -> None:
        self.name = name
        self.requirement = requirement
        self.origin = origin
        self.install_hint = install_hint
        self._module: Any = _ABSENT

    def load(self) -> Any:
        if sys.modules.get(self.name) is self._module:
            return self._module
        feature = f"The lazy import at {self.origin}"
        if self.requirement:
            # A submodule such as `six.moves` exists only once its parent has run. In that case,
            # check the top-level package.
            top = self.name.partition(".")[0]
            is_dynamic = locate(self.name) is None and getattr(locate(top), "file", None)
            name = top if is_dynamic else self.name
            require(self.requirement, module=name, feature=feature, install_hint=self.install_hint)
        module = _import(self.name)
        if module is _ABSENT:
            raise _missing(self.name, self.requirement, feature, self.install_hint)
        # Don't cache a half-built module from a circular import: other threads must wait for it.
        if not is_importing(module):
            self._module = module
        return module


class LazyModule(ModuleType):
    """A proxy that forwards attribute access to the real module."""

    def __init__(self, loader: _Loader) -> None:
        super().__init__(loader.name)
        object.__setattr__(self, "_loader", loader)

    def __getattribute__(self, name: str) -> Any:
        if name in _PROXY_ATTRIBUTES:
            return object.__getattribute__(self, name)
        return getattr(_loader_of(self).load(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_loader_of(self).load(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_loader_of(self).load(), name)

    def __dir__(self) -> list[str]:
        return dir(_loader_of(self).load())

    def __repr__(self) -> str:
        return f"<lazy module {self.__name__!r}>"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        loader = _loader_of(self)
        return lazy_import, (loader.name,), (loader.requirement, loader.origin, loader.install_hint)

    def __setstate__(self, state: tuple[str | None, str, str | None]) -> None:
        loader = _loader_of(self)
        loader.requirement, loader.origin, loader.install_hint = state


def _loader_of(module: LazyModule) -> _Loader:
    loader: _Loader = object.__getattribute__(module, "_loader")
    return loader


def _validate(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An import name is a string such as 'os.path', not {type(name)}.")
    if not is_import_name(name):
        raise ValueError(f"{name!r} is not an absolute import name, such as 'os.path'.")


def _import(name: str) -> Any:
    found = locate(name)
    # Python would import a folder of logs or data as an empty package.
    has_no_code = found and found.is_namespace and not any(map(contains_code, found.folders))
    if has_no_code and not check(name):
        return _ABSENT
    module = import_if_present(name)
    return _ABSENT if module is None else module


def _member(parent: Any, path: str, name: str, *, is_last: bool) -> Any:
    """Look a name up as `from a.b import c` does: b as a module first, and c as an attribute."""
    is_module = sys.modules.get(path) is parent
    if is_module and not is_last and (found := _import(f"{path}.{name}")) is not _ABSENT:
        return found
    try:
        return getattr(parent, name)
    except AttributeError as error:
        if error.name not in (None, name):  # A bug inside the module's own `__getattr__`.
            raise
    except ModuleNotFoundError as error:
        if error.name != f"{path}.{name}":
            raise
    return _import(f"{path}.{name}") if is_module and is_last else _ABSENT


def _missing(
    name: str, requirement: str | None, feature: str | None, install_hint: str | None = None
) -> ImportError:
    status = check(requirement, module=name) if requirement else None
    if status is None or status:
        status = check_module(name)
    if status:
        return ModuleNotFoundError(f"{name} was found, but can't be imported.", name=name)
    error = error_for(status, feature, install_hint)
    error.name = name
    return error
