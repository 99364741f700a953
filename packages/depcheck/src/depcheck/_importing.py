"""Import a module safely among threads, and tell its absence from a failure inside it.

The private names of Python's import system that depcheck needs all stand here.
"""

from __future__ import annotations

import importlib
import sys

from depcheck._locate import locate
from depcheck._names import lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_bootstrap: Any = vars(importlib)["_bootstrap"]


def import_if_present(name: str) -> ModuleType | None:
    """Return the module, or None if it or a parent does not exist."""
    # Parents first. Python locks a child before its parent, so a thread that asks for the child
    # would deadlock with one whose import of the parent leads to the child.
    for each in lineage(name):
        try:
            module = _import_whole(each)
        except ModuleNotFoundError as error:
            if error.name == each and locate(each) is None:
                return None
            raise
    return module


def wait_for_import(name: str) -> None:
    """Return when no other thread is importing this module, without importing it."""
    _bootstrap._lock_unlock_module(name)


def is_importing(module: object) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def _import_whole(name: str) -> ModuleType:
    while True:
        try:
            module = importlib.import_module(name)
        except _bootstrap._DeadlockError:
            if name not in sys.modules:
                raise
            return sys.modules[name]  # A cycle across threads, which `import` ends the same way.
        # A thread that waited for another's failed import is handed the remains.
        if sys.modules.get(name) is module:
            return module
