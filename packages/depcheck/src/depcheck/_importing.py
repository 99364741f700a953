"""Import a module thread-safely, and tell a missing module from one that fails to import.

Every private name of Python's import system that depcheck uses is in this module.
"""

from __future__ import annotations

import importlib
import sys

from depcheck._locate import locate
from depcheck._names import with_parents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_bootstrap: Any = vars(importlib)["_bootstrap"]


def import_if_present(name: str) -> ModuleType | None:
    """Return the module, or None if it or a parent does not exist."""
    # Import the parents first. Python locks `a.b` before `a`, so a thread that imports `a.b` could
    # deadlock with a thread that imports `a`, if `a` itself imports `a.b`.
    for each in with_parents(name):
        try:
            module = _import_complete(each)
        except ModuleNotFoundError as error:
            if error.name == each and locate(each) is None:
                return None
            raise
    return module


def wait_for_import(name: str) -> None:
    """Wait until no other thread is importing this module. This does not import it."""
    _bootstrap._lock_unlock_module(name)


def is_importing(module: object) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def _import_complete(name: str) -> ModuleType:
    while True:
        try:
            module = importlib.import_module(name)
        except _bootstrap._DeadlockError:
            if name not in sys.modules:
                raise
            # A circular import across threads. Return the partial module, as `import` does.
            return sys.modules[name]
        # If we waited for another thread's import and it failed, Python gives us the half-built
        # module. That one is no longer in `sys.modules`, so import again.
        if sys.modules.get(name) is module:
            return module
