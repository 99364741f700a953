"""An exclusive lock on a local folder. It needs no file, and the kernel frees it at a kill."""

import contextlib
import os
import socket
import sys
import weakref
from pathlib import Path

from ckptio._base import linux

if sys.platform != "win32":
    import fcntl


class FolderLock:
    """This process's one descriptor of a folder. Its objects hand the lock on among themselves.

    Attributes:
        owner: The object that has acquired it last, until that releases it.
    """

    def __init__(self, path: str) -> None:
        self.owner: object = None
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._close = weakref.finalize(self, os.close, self._fd)
        self._close.atexit = False
        self._status = os.fstat(self._fd)

    def acquire(self, owner: object) -> bool:
        """Take the lock, unless another process has it."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.owner = owner
        return True

    def release(self, owner: object) -> None:
        if self.owner is owner:
            self.owner = None
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def holder(self) -> str:
        """Name the process that has the lock. Linux hides one that is in another container."""
        with contextlib.suppress(OSError):
            for line in Path("/proc/locks").read_text().splitlines():
                *_, kind, _, _, pid, file, _, _ = line.split()
                if kind == "FLOCK" and file.endswith(f":{self._status.st_ino}") and int(pid) > 0:
                    return f"process {pid} on {socket.gethostname()}"
        return "another process on this machine"


_locks: weakref.WeakValueDictionary[tuple[int, int], FolderLock] = weakref.WeakValueDictionary()


def lock_of(path: str) -> FolderLock | None:
    """Return the lock of a folder on a local disk. Other machines may not see a lock on NFS."""
    if not linux.libc:
        return None
    lock = FolderLock(path)
    if not linux.is_on_local_disk(lock._fd):
        return None
    return _locks.setdefault((lock._status.st_dev, lock._status.st_ino), lock)


def _forget_inherited_locks() -> None:
    """A forked DataLoader worker that outlives a killed run would keep its folder locked."""
    for lock in list(_locks.values()):
        lock.owner = None
        lock._close()
    _locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited_locks)
