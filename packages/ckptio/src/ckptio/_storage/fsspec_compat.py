"""What fsspec's clients need in order to survive a fork. This relies on its private `_cache`.

A forked child drops the clients that it inherits. When one is collected, it closes its connections,
and so takes them out of the epoll set that the child shares with its parent. The parent would then
miss the replies on each of them, until it times out. So a child keeps those clients for good.
"""

import os
from collections.abc import Iterator
from typing import Any

import fsspec.asyn

_inherited: list[list[Any]] = []


def register_fork_hooks() -> None:
    if not hasattr(os, "register_at_fork"):
        return
    # Take them before the fork, since fsspec's own hook empties the caches before ours would run.
    os.register_at_fork(
        before=lambda: _inherited.append(list(_cached_clients(fsspec.asyn.AsyncFileSystem))),
        after_in_parent=_inherited.pop,
    )
    if not hasattr(fsspec.asyn, "reset_after_fork"):
        # With an older fsspec, a forked child would wait forever for the parent's event loop.
        os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _cached_clients(kind: Any) -> Iterator[Any]:
    yield from list(kind._cache.values())  # Another thread may be adding one.
    for subclass in kind.__subclasses__():
        yield from _cached_clients(subclass)
