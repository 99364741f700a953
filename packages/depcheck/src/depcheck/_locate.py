"""Find what `import name` would load, without running it or its parents."""

from __future__ import annotations

import os
import sys
from importlib import machinery

from depcheck._files import absolute, list_names, read_text, real
from depcheck._names import with_parents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_SUFFIXES = tuple(machinery.all_suffixes())
_FILE_LOADERS = (
    machinery.SourceFileLoader,
    machinery.SourcelessFileLoader,
    machinery.ExtensionFileLoader,
)


class Module:
    """A module that can be imported.

    Attributes:
        file: The file with its code. None for a built-in module, a namespace package, or a module
            that was created at run time.
        folders: Where its submodules are; empty unless it is a package.
    """

    def __init__(self, name: str, file: str | None, folders: Iterable[str] | None) -> None:
        self.name = name
        self.file = file and absolute(file)
        self.folders = [absolute(folder) for folder in folders or ()]

    @property
    def is_namespace(self) -> bool:
        return self.file is None and bool(self.folders)

    @property
    def is_standard(self) -> bool:
        top = self.name.partition(".")[0]
        return top in sys.stdlib_module_names and all(map(is_standard_folder, self.roots))

    @property
    def roots(self) -> list[str]:
        """The folders that contain its top-level package, such as site-packages."""
        paths = [self.file] if self.file else self.folders
        is_init = os.path.basename(self.file or "").startswith("__init__.")
        for _ in range(self.name.count(".") + 1 + is_init):
            paths = [os.path.dirname(path) for path in paths]
        return paths


def locate(name: str) -> Module | None:
    if blocked_name(name):
        return None
    found = _imported(name)
    parent_name = name.rpartition(".")[0]
    if found or not parent_name:
        return found or _search(name, None)
    parent = locate(parent_name)
    if parent is None or not parent.folders:
        return None
    return _search(name, parent.folders) or _search(name, _other_portions(parent))


def blocked_name(name: str) -> str | None:
    """Return `name` or a parent of it, if `sys.modules[...] = None` blocks that import."""
    return next((each for each in with_parents(name) if sys.modules.get(each, ...) is None), None)


def shadowed_by(module: Module) -> Module | None:
    """Return the module of the same name, later on `sys.path`, that this top-level one shadows."""
    taken = set(map(real, module.roots))
    others = [entry for entry in search_path() if real(entry) not in taken]
    spec = machinery.PathFinder.find_spec(module.name, others)
    return _from_spec(module.name, spec) if spec and spec.has_location else None


def search_path() -> list[str]:
    return list(dict.fromkeys(absolute(each) for each in sys.path if isinstance(each, str)))


def is_standard_folder(folder: str) -> bool:
    library = os.path.dirname(getattr(os, "__file__", ""))
    archive = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    is_library = folder in (library, os.path.join(sys.base_exec_prefix, "DLLs"))
    return is_library or os.path.basename(folder) in ("lib-dynload", archive)


def is_program_folder(folder: str) -> bool:
    """Say whether this is the script's folder or the working folder, where the user's code is."""
    main = attributes("__main__")
    script = main.get("__file__") if main.get("__spec__") is None else None
    return real(folder) in (real(os.curdir), script and os.path.dirname(real(script)))


def contains_code(folder: str, depth: int = 5) -> bool:
    names = [name for name in list_names(folder) if name != "__pycache__"]
    if any(name.endswith(_SUFFIXES) for name in names):
        return True
    below = (os.path.join(folder, name) for name in names if name.isidentifier())
    return depth > 0 and any(contains_code(each, depth - 1) for each in below)


def attributes(name: str) -> dict[str, Any]:
    """Return an imported module's `__dict__`, without making a lazy module load."""
    try:
        found: dict[str, Any] = object.__getattribute__(sys.modules[name], "__dict__")
    except (KeyError, AttributeError):
        return {}
    return found


def _imported(name: str) -> Module | None:
    if name not in sys.modules:
        return None
    known = attributes(name)
    spec = known.get("__spec__")
    if isinstance(spec, machinery.ModuleSpec) and spec.has_location:
        file = spec.origin
        if isinstance(spec.loader, _FILE_LOADERS) and not os.path.exists(file or ""):
            return None  # Removed since it was imported.
    else:
        file = known.get("__file__")
    try:
        folders = [each for each in known.get("__path__") or () if isinstance(each, str)]
    except (KeyError, TypeError):
        # A namespace package whose parent has left `sys.modules`, or a mock with an odd `__path__`.
        folders = []
    return Module(name, file if isinstance(file, str) else None, folders)


def _search(name: str, folders: list[str] | None) -> Module | None:
    if folders == []:
        return None
    _forget_stale_listings(name, sys.path if folders is None else folders)
    for finder in list(sys.meta_path):
        try:
            spec = finder.find_spec(name, folders) if hasattr(finder, "find_spec") else None
        except ImportError:  # A hook that forbids this import.
            return None
        except KeyError:
            if finder is not machinery.PathFinder:
                raise
            # PathFinder found a namespace package, but can't build its spec until the parent is
            # imported. Collect the package's folders here instead.
            portions = (os.path.join(each, name.rpartition(".")[2]) for each in folders or ())
            return Module(name, None, filter(list_names, portions))
        if spec is not None:
            return _from_spec(name, spec)
    return None


def _from_spec(name: str, spec: machinery.ModuleSpec) -> Module:
    return Module(name, spec.origin if spec.has_location else None, spec.submodule_search_locations)


def _forget_stale_listings(name: str, folders: list[str]) -> None:
    """Make Python see a module that appeared since it last listed these folders.

    `importlib.invalidate_caches` would slow every later import, and imports `importlib.metadata`.
    """
    for folder in folders:
        if not isinstance(folder, str):
            continue
        path = os.path.join(folder, name.rpartition(".")[2])
        if os.path.exists(path) or os.path.exists(f"{path}.py"):
            finder = sys.path_importer_cache.get(folder or os.getcwd())
            if isinstance(finder, machinery.FileFinder):
                finder.invalidate_caches()
            elif finder is None:
                sys.path_importer_cache.pop(folder, None)


def _other_portions(package: Module) -> list[str]:
    """Return the folders that a pkgutil or pkg_resources namespace would add to its `__path__`."""
    source = read_text(package.file) if package.file else ""
    if "extend_path" not in source and "declare_namespace" not in source:
        return []
    portions = (os.path.join(entry, *package.name.split(".")) for entry in search_path())
    return [portion for portion in portions if os.path.isdir(portion)]
