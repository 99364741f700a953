"""Make a local folder stand in for a remote store that goes down, through ckptio's `Store`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptio._storage.local import LocalStore

_REQUESTS = "kind", "list_files", "list_names", "open", "put", "remove", "rename", "stat"


class Remote:
    """The paths below `folder` have no locks, and fail while the store is down, in forks too.

    Attributes:
        requests: The method and the path below the folder, for each request of this process.
    """

    def __init__(self, folder: Path, patch: Callable[[Any, str, Any], None] = setattr) -> None:
        self.folder = folder
        self._flag = folder.with_suffix(".down")
        self.requests: list[tuple[str, str]] = []
        for name in _REQUESTS:
            patch(LocalStore, name, self._watching(getattr(LocalStore, name)))
        lock = LocalStore.lock
        patch(LocalStore, "lock", lambda store: None if self._holds(store) else lock(store))

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def is_down(self) -> bool:
        return self._flag.exists()

    @is_down.setter
    def is_down(self, value: bool) -> None:
        self._flag.touch() if value else self._flag.unlink(missing_ok=True)

    def _holds(self, store: LocalStore) -> bool:
        return Path(store.address).is_relative_to(self.folder)

    def _watching(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def request(store: LocalStore, *arguments: Any, **options: Any) -> Any:
            if self._holds(store):
                if self.is_down:
                    raise ConnectionError(f"{store}: the store is down.")
                path = Path(store.address).relative_to(self.folder)
                self.requests.append((method.__name__, str(path)))
            return method(store, *arguments, **options)

        return request
