"""Cache successful checks until `sys.path`, `sys.modules` or the files behind them change."""

from __future__ import annotations

import os
import sys

from depcheck._files import absolute
from depcheck._locate import is_standard_folder
from depcheck._names import with_parents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterator

    from depcheck._status import Status, Subject

    Stamp = tuple[int, int, int] | None

_MAX_ENTRIES = 1024
_entries: dict[Hashable, _Entry] = {}


def cached(key: Hashable, run_check: Callable[[], Status]) -> Status:
    entry = _entries.get(key)
    if entry is not None and entry.is_current():
        return entry.status
    entry = _Entry(run_check)
    if len(_entries) >= _MAX_ENTRIES:
        clear()
    if entry.status:
        _entries[key] = entry
    return entry.status


def clear() -> None:
    _entries.clear()


class _Entry:
    """An installer adds or removes an entry of a folder on `sys.path`, which changes its stamp."""

    def __init__(self, run_check: Callable[[], Status]) -> None:
        self._path, self._finders = list(sys.path), list(sys.meta_path)
        entries = (each or os.curdir for each in self._path if isinstance(each, str))
        # Taken first, so that an install during the check counts as a change.
        before = [(each, _stamp(each)) for each in entries if not is_standard_folder(each)]
        self.status = run_check()

        subjects = list(_subjects(self.status))
        modules = [each.module for each in subjects if each.module]
        names = {name for module in modules for name in with_parents(module.name)}
        self._modules = [(name, sys.modules.get(name, ...)) for name in names]
        if all(each.module and each.module.file for each in subjects):
            # What comes after the last folder that was used can't change the answer.
            roots = {module.roots[0] for module in modules}
            folders = [absolute(each) for each, _ in before]
            if roots and roots.issubset(folders):
                del before[max(map(folders.index, roots)) + 1 :]
        own = [each.file or each.folders[0] for each in modules[:1] if each.file or each.folders]
        self._stamps = [*before, *((path, _stamp(path)) for path in own)]

    def is_current(self) -> bool:
        return (
            self._path == sys.path
            and self._finders == sys.meta_path
            and all(sys.modules.get(name, ...) is module for name, module in self._modules)
            and all(_stamp(path) == stamp for path, stamp in self._stamps)
        )


def _subjects(status: Status) -> Iterator[Subject]:
    if status._subject:
        yield status._subject
    for each in status.requirements:
        yield from _subjects(each)


def _stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_mtime_ns, found.st_ino, found.st_size
