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
from pathlib import Path
from typing import NamedTuple

from ckptio._base.threads import start_thread
from ckptio._storage.network import retrying
from ckptio._storage.store import Store

RENEWAL_SECONDS = 15.0
EXPIRY_SECONDS = 60.0
_SPACE = "..pids-"
_HAS_LOCK = "..locked"
_NAME = re.compile(r"([a-z]+)-([0-9]+)-[0-9a-f]{16}-([0-9]{1,9})-([\w.-]*)", re.ASCII)


class Lease:
    """A lease of this process in `folder`. It is renewed until it is released or collected.

    One that `has_lock` stands for a lock on the folder, which other machines can't see.
    """

    def __init__(self, folder: Store, kind: str, number: int, *, has_lock: bool = False) -> None:
        host = _this_host() + _HAS_LOCK * has_lock
        self.name = f"{kind}-{number}-{os.urandom(8).hex()}-{os.getpid()}-{host}"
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
        self._remove = weakref.finalize(self, _remove, file, self._pid, writing)
        if not has_lock:  # A request to a remote store must not come from the collector.
            self._remove.detach()
        start_thread(lambda: _renew(file, held, writing), daemon=True)

    def release(self) -> None:
        self._stop_renewing()
        self._remove.detach()
        _remove(self._folder.child(self.name), self._pid, self._writing)


class Listed(NamedTuple):
    """A lease that was found in a folder. Leases sort by their number."""

    number: int
    name: str
    pid: int
    host: str
    file: Store

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {self.host.partition(_SPACE)[0]}"

    @property
    def has_lock(self) -> bool:
        return self.host.endswith(_HAS_LOCK)

    @property
    def is_of_this_host(self) -> bool:
        return self.host.removesuffix(_HAS_LOCK) == _this_host()

    @property
    def is_of_this_process(self) -> bool:
        return self.pid == os.getpid() and self.is_of_this_host

    def renewed_at(self, *, may_write: bool = True) -> float | None:
        """Return when it was last written, or None if it has expired or its process has ended.

        This machine's clock may be ahead. So if it `may_write`, the store's has to agree.
        """
        try:
            if self.is_of_this_host and os.name == "posix":
                with contextlib.suppress(PermissionError):
                    os.kill(self.pid, 0)  # This sends no signal.
            modified = self.file.stat().modified or 0
        except (ProcessLookupError, FileNotFoundError):
            return None
        now = time.time()
        if may_write and now - modified >= EXPIRY_SECONDS:
            now = _time_of(self.file.parent())
        return modified if now - modified < EXPIRY_SECONDS else None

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
    """Name the place in which a process id counts. Containers may share a host's name."""
    name = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{name}{_SPACE}{boot}{os.stat('/proc/self/ns/pid').st_ino:x}"
    except OSError:
        return name


def _time_of(folder: Store) -> float:
    """Read the store's clock off a new file. If that can't be written, take this machine's."""
    file = folder.child(f"clock-{os.urandom(8).hex()}")
    with contextlib.suppress(OSError):
        _touch(file)
        try:
            return file.stat().modified or time.time()
        finally:
            file.remove()
    return time.time()


def _remove(file: Store, pid: int, writing: contextlib.AbstractContextManager[bool]) -> None:
    if os.getpid() == pid:
        with writing, contextlib.suppress(OSError):  # Then it expires.
            file.remove()
            file.parent().remove_if_empty()


def _touch(file: Store) -> None:
    file.put(0, lambda write: None, durable=False)


def _renew(
    file: Store, held: threading.Lock, writing: contextlib.AbstractContextManager[bool]
) -> None:
    while not held.acquire(timeout=RENEWAL_SECONDS):
        with writing, contextlib.suppress(Exception):  # The store may be back for the next turn.
            file.stat()  # This raises if someone has removed the lease, which must then stay away.
            _touch(file)
