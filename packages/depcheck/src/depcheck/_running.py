"""Tell which version of a distribution is imported. After an upgrade, the disk has another."""

from __future__ import annotations

import os
import sys
import time

from depcheck._files import read_bytes
from depcheck._locate import attributes
from depcheck._names import with_parents
from depcheck._unowned import version_in_source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from depcheck._locate import Module
    from depcheck._metadata import Distribution

_IMPORTED_AT = time.time()
# By a distribution and a module of it: the module's spec, which a reload replaces, and the version.
_recorded: dict[tuple[str, str], tuple[object, str | None]] = {}


def running_version(module: Module | None, distribution: Distribution | None) -> str | None:
    """Return the version that is imported, if any, and record it for later checks."""
    if module is None or distribution is None:
        return None
    for name in with_parents(module.name):
        path = name.replace(".", "/")
        is_own = name == module.name or distribution.records(f"{path}/__init__.py")
        if is_own and attributes(name).get("__file__"):
            if not _is_recorded(distribution.key, name):
                record(distribution.key, name, _version_at_first_sight(name, distribution))
            return _recorded[distribution.key, name][1]
    return None


def record(key: str, name: str, version: str | None) -> None:
    """Note the version of distribution `key` that module `name` came from, unless it is known."""
    if not _is_recorded(key, name):
        _recorded[key, name] = attributes(name).get("__spec__"), version


def _is_recorded(key: str, name: str) -> bool:
    known = _recorded.get((key, name))
    return known is not None and known[0] is attributes(name).get("__spec__")


def _version_at_first_sight(name: str, distribution: Distribution) -> str | None:
    """Many a `__version__` differs from the metadata. It counts only if the files have changed."""
    stated = attributes(name).get("__version__")
    if not isinstance(stated, str) or str(stated) == distribution.version:
        return distribution.version
    on_disk = version_in_source(name)
    is_replaced = _is_newer_than_process(distribution) if on_disk is None else on_disk != stated
    return str(stated) if is_replaced else distribution.version


def _is_newer_than_process(distribution: Distribution) -> bool:
    return os.path.isdir(distribution.path) and os.path.getmtime(distribution.path) > _start_time()


def _start_time() -> float:
    """Return when this process started. Only Linux tells; elsewhere, when it imported depcheck."""
    if sys.platform == "linux" and (status := read_bytes("/proc/self/stat")):
        ticks_after_boot = int(status.rpartition(b")")[2].split()[19]) + 1  # Linux rounds down.
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return min(boot + ticks_after_boot / os.sysconf("SC_CLK_TCK"), _IMPORTED_AT)
    return _IMPORTED_AT
