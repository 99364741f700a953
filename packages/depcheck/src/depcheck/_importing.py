"""Import a module, and tell its absence from a failure inside it."""

from __future__ import annotations

import importlib
import sys

from depcheck._locate import locate
from depcheck._names import lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def import_if_present(name: str) -> ModuleType | None:
    """Return the module, or None if it or a parent does not exist."""
    # Parents first. Python locks a child before its parent, so a thread that asks for the child
    # would deadlock with one whose import of the parent leads to the child.
    for each in lineage(name):
        try:
            module = importlib.import_module(each)
            if sys.modules.get(each) is not module:
                # Python hands a waiting thread the remains of another thread's failed import.
                return import_if_present(name)
        except ModuleNotFoundError as error:
            if error.name == each and locate(each) is None:
                return None
            raise
    return module


def wait_for_import(name: str) -> None:
    """Return when no other thread is importing this module. No public function does only that."""
    importlib._bootstrap._lock_unlock_module(name)  # type: ignore[attr-defined]


def is_importing(module: object) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))
