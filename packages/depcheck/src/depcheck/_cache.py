"""Cache checks until `sys.path`, `sys.modules` or the files behind them change."""

from __future__ import annotations

import os
import sys
import time

from depcheck._locate import is_standard_folder
from depcheck._names import with_parents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterator

    from depcheck._status import Status

_MAX_ENTRIES = 1024
_COARSEST_CLOCK_NS = 2 * 10**9  # A second change within one tick leaves a folder's stamp alone.
_entries: dict[Hashable, _Entry] = {}


def cached(key: Hashable, run_check: Callable[[], tuple[str, Status]]) -> Status:
    """Return the status that `run_check` gives, together with the name that it looked for."""
    entry = _entries.get(key)
    if entry is not None and entry.is_current():
        return entry.status
    entry = _Entry(run_check)
    if len(_entries) >= _MAX_ENTRIES:
        clear()
    if entry.status or entry.awaits_an_install():
        _entries[key] = entry
    return entry.status


def clear() -> None:
    _entries.clear()


class _Entry:
    """An installer adds or removes an entry of a folder on `sys.path`, which changes its stamp."""

    def __init__(self, run_check: Callable[[], tuple[str, Status]]) -> None:
        self._path = list(sys.path)
        self._finders = list(sys.meta_path)
        entries = (each or os.curdir for each in self._path if isinstance(each, str))
        # Taken first, so that an install during the check counts as a change.
        self._stamps = {each: _stamp(each) for each in entries if not is_standard_folder(each)}
        name, self.status = run_check()

        subjects = (each._subject for each in _with_requirements(self.status))
        modules = [each.module for each in subjects if each and each.module]
        names = {each for full in (name, *(m.name for m in modules)) for each in with_parents(full)}
        self._modules = [(each, sys.modules.get(each, ...)) for each in names]
        paths = [each.file for each in modules[:1] if each.file] or [
            os.path.join(entry, *each.split("."))
            for entry in self._stamps
            for each in with_parents(name)
        ]
        self._stamps |= {path: stamp for path in paths if (stamp := _stamp(path))}

    def awaits_an_install(self) -> bool:
        """Say whether the check failed in a way that can't end without a change to a stamp."""
        problems = [each._problem for each in _with_requirements(self.status) if each._problem]
        newest = max((stamp[0] for stamp in self._stamps.values() if stamp), default=0)
        return time.time_ns() - newest > _COARSEST_CLOCK_NS and all(
            each.reason != "broken" and each.remedy and each.remedy[0] == "install"
            for each in problems
        )

    def is_current(self) -> bool:
        return (
            self._path == sys.path
            and self._finders == sys.meta_path
            and all(sys.modules.get(name, ...) is module for name, module in self._modules)
            and all(_stamp(path) == stamp for path, stamp in self._stamps.items())
        )


def _with_requirements(status: Status) -> Iterator[Status]:
    yield status
    for each in status.requirements:
        yield from _with_requirements(each)


def _stamp(path: str) -> tuple[int, int, int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ctime_ns, found.st_mtime_ns, found.st_ino, found.st_size
