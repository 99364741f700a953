"""Leases: empty files that show, on any store, that the process which made them is still alive.

A lease's name says what it is for and whose it is. Its process writes it again now and then, so
one that has not been written for a while is a dead process's.
"""

import contextlib
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from ckptio._base.threads import start_thread
from ckptio._storage.network import retrying
from ckptio._storage.store import Store

RENEWAL_SECONDS = 15.0
EXPIRY_SECONDS = 60.0
_NAME = re.compile(r"([a-z]+)-([0-9]+)-[0-9a-f]{16}-([0-9]{1,9})-([\w.-]*)", re.ASCII)


class Lease:
    """A lease of this process in `folder`. It is renewed until it is released or collected."""

    def __init__(self, folder: Store, kind: str, number: int) -> None:
        self.name = f"{kind}-{number}-{os.urandom(8).hex()}-{os.getpid()}-{_this_host()}"
        self._folder = folder
        self._pid = os.getpid()
        file = folder.child(self.name)
        retrying(lambda: _touch(file), on=FileNotFoundError)  # The empty folder may just have gone.
        held = threading.Lock()
        held.acquire()
        self._stop_renewing = weakref.finalize(self, held.release)
        # A renewal must not land after the removal.
        writing = threading.RLock()
        self._writing = writing
        start_thread(lambda: _renew(file, held, writing), daemon=True)

    def release(self) -> None:
        self._stop_renewing()
        if os.getpid() == self._pid:
            with self._writing, contextlib.suppress(OSError):  # Then it expires.
                self._folder.child(self.name).remove()
                self._folder.remove_if_empty()


class Listed(NamedTuple):
    """A lease that was found in a folder. Leases sort by their number."""

    number: int
    name: str
    pid: int
    host: str
    file: Store

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_of_this_process(self) -> bool:
        return (self.pid, self.host) == (os.getpid(), _this_host())

    def renewed_at(self) -> float | None:
        """Return when it was last written, or None if it has expired or its process has ended."""
        try:
            if self.host == _this_host() and os.name == "posix":
                with contextlib.suppress(PermissionError):
                    os.kill(self.pid, 0)  # This sends no signal.
            modified = self.file.stat().modified or 0
        except (ProcessLookupError, FileNotFoundError):
            return None
        return modified if time.time() - modified < EXPIRY_SECONDS else None

    def clear(self) -> None:
        """Remove it, if that is allowed. One that has expired or was overtaken does no harm."""
        with contextlib.suppress(PermissionError):
            self.file.remove()

    def proves_alive(self) -> bool:
        """Wait until it is renewed, or has expired."""
        first = self.renewed_at()
        deadline = time.monotonic() + EXPIRY_SECONDS
        while first is not None and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 15)
            latest = self.renewed_at()
            if latest != first:
                return latest is not None
        return False


def listed(folder: Store, names: Iterable[str], kind: str) -> list[Listed]:
    """Return the leases of one kind among the `names` in `folder`, in order."""
    matches = filter(None, (_NAME.fullmatch(name) for name in names if name.startswith(kind)))
    return sorted(Listed(int(m[2]), m[0], int(m[3]), m[4], folder.child(m[0])) for m in matches)


def _this_host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)


def _touch(file: Store) -> None:
    file.put(0, lambda write: None, durable=False)


def _renew(
    file: Store, held: threading.Lock, writing: contextlib.AbstractContextManager[bool]
) -> None:
    while not held.acquire(timeout=RENEWAL_SECONDS):
        with writing, contextlib.suppress(Exception):  # The store may be back for the next turn.
            file.stat()  # This raises if someone has removed the lease, which must then stay away.
            _touch(file)
