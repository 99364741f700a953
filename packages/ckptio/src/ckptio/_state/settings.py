"""Tell the user which of their changes to a listed config a restore has overwritten."""

import itertools
import logging
from collections.abc import Container, Iterator, Mapping
from typing import Any

from ckptio._base.trees import KeyPath, label
from ckptio._state.entries import State
from ckptio._state.values.leaves import ATOMS

_MOST = 1000  # Settings are few. A table with more values than this is data.

_logger = logging.getLogger("ckptio")


def settings_in(entries: Mapping[Any, Any], state: State) -> dict[KeyPath, Any]:
    """Return the numbers and strings that have a name in the ordinary ones of the `entries`."""
    found: dict[KeyPath, Any] = {}
    for (name,) in state.values.entry_paths:
        named = _named(entries.get(name), (name,), state.values.generators)
        own = dict(itertools.islice(named, _MOST + 1))
        found |= own if name in entries and len(own) <= _MOST else {}
    return found


def log_overwritten(
    live: Mapping[KeyPath, Any],
    saved: Mapping[KeyPath, Any],
    built: Mapping[KeyPath, Any],
    file: str,
) -> None:
    """Log the values that the restore has changed. `built` are those that the saved run began with.

    If the new run began with another value, the user has changed it, and gets a warning.
    """
    changed = [path for path in live if path in saved and repr(live[path]) != repr(saved[path])]
    users = {path for path in changed if path in built and repr(built[path]) != repr(live[path])}
    for path in changed:
        level = logging.WARNING if path in users else logging.INFO
        message = "%s was %.80r, and is now %.80r as in %s."
        _logger.log(level, message, label(path), live[path], saved[path], file)


def _named(node: Any, path: KeyPath, skipped: Container[KeyPath]) -> Iterator[tuple[KeyPath, Any]]:
    if path in skipped:
        return
    if type(node) in ATOMS:
        yield path, node
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _named(item, (*path, key), skipped)
    elif type(node) in (list, tuple) and len(node) <= 20 and ATOMS.issuperset(map(type, node)):
        yield path, type(node)(node)
