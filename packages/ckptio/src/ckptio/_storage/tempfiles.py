"""Name and lock a save's temporary file, and clear those whose writer has died."""

import contextlib
import os
import re
import socket
import sys
import time
import zlib

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.ckptio-([0-9a-f]{8})-[0-9a-f]{16}\.tmp")
# Where locks are unreliable, a file counts as abandoned after this long without a write.
_STALE_SECONDS = 3600
# A folder is listed once in (entries // this + 1) saves, so that a save's cost stays flat.
_ENTRIES_PER_SAVE = 1000
_saves_until_sweep: dict[str, int] = {}


def _this_host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def new_path(folder: str) -> str:
    return os.path.join(folder, f".ckptio-{_this_host()}-{os.urandom(8).hex()}.tmp")


def lock(fd: int) -> bool:
    """Mark a file as being written until `fd` closes, if this file system has locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def sweep(folder: str) -> None:
    """Delete what killed saves left in `folder`. It is housekeeping, and never fails a save."""
    if skips := _saves_until_sweep.pop(folder, 0):
        _saves_until_sweep[folder] = skips - 1
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return
    if len(names) >= _ENTRIES_PER_SAVE:
        _saves_until_sweep[folder] = len(names) // _ENTRIES_PER_SAVE
    for match in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(OSError):
            _delete_if_abandoned(os.path.join(folder, match[0]), host=match[1])


def _delete_if_abandoned(path: str, host: str) -> None:
    is_stale = time.time() - os.lstat(path).st_mtime > _STALE_SECONDS
    if sys.platform == "win32":
        if is_stale:
            os.unlink(path)
        return
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            writer_is_dead = False
        else:
            # NFS and Lustre are often mounted with locks that other machines don't see.
            writer_is_dead = host == _this_host()
        if writer_is_dead or is_stale:
            os.unlink(path)
    finally:
        os.close(fd)
