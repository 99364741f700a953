"""Hold up or fail ckptio's local saves, through its `Store` interface."""

import errno
import threading
from collections.abc import Callable
from typing import Any

from ckptio._storage.local import LocalStore


class Disk:
    """Wraps `LocalStore.put`, and calls `before_write` once the new file is open.

    Args:
        patch: Installs the wrapper. Pass `monkeypatch.setattr` to undo that after a test.

    Attributes:
        is_free: While it is clear, the saves of threads other than the main one wait.
        failures: How many of the next saves find the disk full.
        only: Only the paths that contain this text are held up or failed.
    """

    def __init__(self, patch: Callable[[Any, str, Any], None] = setattr) -> None:
        self.is_free = threading.Event()
        self.failures = 0
        self.only = ""
        self.is_free.set()
        real_put = LocalStore.put

        def put(store: LocalStore, size: int, produce: Any, *args: Any, **kwargs: Any) -> None:
            def produce_later(write: Any) -> None:
                if size and self.only in store.address:  # A lease is empty, and needs no room.
                    self.before_write()
                produce(write)

            real_put(store, size, produce_later, *args, **kwargs)

        patch(LocalStore, "put", put)

    def hold(self, seconds: float | None = None) -> None:
        self.is_free.clear()
        if seconds is not None:
            threading.Timer(seconds, self.is_free.set).start()

    def before_write(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            assert self.is_free.wait(30), "the test waited for a write that it was holding up"
        if self.failures:
            self.failures -= 1
            raise OSError(errno.ENOSPC, "No space left on device")
