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
# By a module's name: its spec, which a reload or a new import replaces, and its version.
_recorded: dict[str, tuple[object, str | None]] = {}


def running_version(module: Module | None, distribution: Distribution | None) -> str | None:
    """Return the version that is imported, if any, and record it for later checks."""
    if module is None or distribution is None:
        return None
    imported = (each for each in with_parents(module.name) if attributes(each).get("__file__"))
    name = next(imported, None)
    if name is None:
        return None
    if not _is_recorded(name):
        record(name, _version_at_first_sight(name, distribution))
    return _recorded[name][1]


def record(name: str, version: str | None) -> None:
    """Note the version of an imported module, unless it is known already."""
    if not _is_recorded(name):
        _recorded[name] = attributes(name).get("__spec__"), version


def _is_recorded(name: str) -> bool:
    return name in _recorded and _recorded[name][0] is attributes(name).get("__spec__")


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
        ticks_after_boot = int(status.rpartition(b")")[2].split()[19])
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return min(boot + ticks_after_boot / os.sysconf("SC_CLK_TCK"), _IMPORTED_AT)
    return _IMPORTED_AT
