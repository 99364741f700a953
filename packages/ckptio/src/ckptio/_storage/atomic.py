"""Replace a local file so that its path holds the old contents or the new, never a part."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator

from ckptio._base import linux
from ckptio._storage import direct, tempfiles
from ckptio._storage.store import Piece, Produce

if sys.platform == "darwin":
    import fcntl

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_IOV_MAX = 1024
_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)
_open_descriptors: set[int] = set()


class _UnnamedFilesUnsupportedError(Exception):
    """The system can't make a file without a name, or can't name it afterwards."""


def replace_file(path: str, size: int, produce: Produce, *, durable: bool) -> None:
    """Put the `size` bytes that `produce` writes at `path`; 0 stands for an unknown size."""
    try:
        old = _inspect(path)
        if old is not None and not stat.S_ISREG(old.st_mode):
            _write_through(path, produce)
            return
        target = os.path.realpath(path)
        folder = os.path.dirname(target)
        make_folders(folder, durable=durable)
        tempfiles.sweep(folder)

        def fill(fd: int) -> None:
            if old is not None:
                _inherit_access(fd, old)
            linux.reserve(fd, size)
            if durable and _starts_direct_io(fd, size):
                _write_directly(fd, produce)
            else:
                produce(_Output(fd, early_writeback=durable).write)
            if durable:
                _sync(fd)

        try:
            _replace_by_unnamed_file(target, fill)
        except _UnnamedFilesUnsupportedError:
            _replace_by_named_file(target, fill)
        if durable:
            sync_folder(folder)
    except OSError as error:
        if error.errno is None:  # Not from a system call, so it has its own message.
            raise
        # Name the checkpoint: the system names nothing, or a temporary file that is gone.
        raise OSError(error.errno, f"{error.strerror} while saving", path) from error


def make_folders(folder: str, *, durable: bool) -> None:
    """Create an absolute `folder` and its parents."""
    parent = os.path.dirname(folder)
    if parent == folder or os.path.isdir(folder):
        return
    make_folders(parent, durable=durable)
    os.makedirs(folder, exist_ok=True)
    if durable:
        sync_folder(parent)


def sync_file(path: str) -> None:
    """Sync a file that other code has written. Windows needs it open for writing."""
    with _opened(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY) as fd:
        _sync(fd)


def sync_folder(folder: str) -> None:
    """Make a folder's entries survive a power cut, where the system has a way to."""
    try:
        with _opened(folder, os.O_RDONLY) as fd:
            _sync(fd)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:
            raise


def _inspect(path: str) -> os.stat_result | None:
    """Stat `path`. Raise where `open(path, "wb")` would, even if a rename would succeed."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if not os.path.basename(path) or (old is not None and stat.S_ISDIR(old.st_mode)):
        raise OSError(errno.EISDIR, "Found a folder in place of a file name")
    if old is not None and not os.access(path, os.W_OK) and os.path.exists(path):
        raise OSError(errno.EACCES, "Found a read-only file")
    return old


def _write_through(path: str, produce: Produce) -> None:
    """Write into a pipe or a device such as /dev/null, which a rename would destroy."""
    with _opened(path, _WRITE) as fd:
        produce(_Output(fd, early_writeback=False).write)


def _starts_direct_io(fd: int, size: int) -> bool:
    return size > direct.BLOCK_BYTES and linux.is_on_local_disk(fd) and direct.set_direct(fd, True)


def _write_directly(fd: int, produce: Produce) -> None:
    # The threads get a descriptor that is closed only after they have stopped. If Ctrl-C cuts the
    # wait short it leaks, which is better than their writing to the next file with that number.
    _open_descriptors.add(own := os.dup(fd))
    writer = None
    try:
        writer = direct.DirectWriter(own)
        produce(writer.write)
        writer.finish()
    finally:
        if writer:
            writer.stop()
        _open_descriptors.discard(own)
        os.close(own)


def _replace_by_unnamed_file(target: str, fill: Callable[[int], None]) -> None:
    """Write a file with no name, which the kernel frees if the process dies, then link it in."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        raise _UnnamedFilesUnsupportedError
    folder = os.path.dirname(target)
    with contextlib.ExitStack() as stack:
        with _or_unsupported():
            fd = stack.enter_context(_opened(folder, _WRITE | os.O_TMPFILE))
        tempfiles.lock(fd)
        fill(fd)
        # A link can't replace a file, so the new one has a temporary name for an instant.
        temporary = stack.enter_context(_temporary_path(folder))
        with _or_unsupported():
            # The kernel ignores src_dir_fd here, but it makes Python call linkat, which follows.
            os.link(f"/proc/self/fd/{fd}", temporary, src_dir_fd=fd, follow_symlinks=True)
        os.replace(temporary, target)


def _replace_by_named_file(target: str, fill: Callable[[int], None]) -> None:
    """Write a locked temporary file beside `target`, then rename it."""
    while True:
        with contextlib.ExitStack() as stack:
            temporary = stack.enter_context(_temporary_path(os.path.dirname(target)))
            # Close before the rename: Windows demands it, and NFS reports write errors on close.
            with _opened(temporary, _WRITE | os.O_CREAT | os.O_EXCL) as fd:
                if tempfiles.lock(fd):
                    stack.enter_context(_owning(os.dup(fd)))  # The copy holds the lock to the end.
                    if not os.path.exists(temporary):
                        continue  # Another save's sweep came between the open and the lock.
                fill(fd)
            os.replace(temporary, target)
            return


@contextlib.contextmanager
def _or_unsupported() -> Iterator[None]:
    """Fall back on any error. Systems differ in the errno, and a real fault will recur."""
    try:
        yield
    except OSError as error:
        raise _UnnamedFilesUnsupportedError from error


@contextlib.contextmanager
def _temporary_path(folder: str) -> Iterator[str]:
    path = tempfiles.new_path(folder)
    try:
        yield path
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    with _owning(os.open(path, flags, 0o666)) as fd:
        yield fd


@contextlib.contextmanager
def _owning(fd: int) -> Iterator[int]:
    _open_descriptors.add(fd)
    try:
        yield fd
    finally:
        _open_descriptors.discard(fd)
        os.close(fd)


def _close_inherited_descriptors() -> None:
    """A DataLoader worker forked during a save would hold the file's lock and its disk space."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_descriptors)


def _inherit_access(fd: int, old: os.stat_result) -> None:
    if sys.platform == "win32":
        return
    new = os.fstat(fd)
    # Only root may change the owner. Others may only change the group, to one of their own.
    if new.st_gid != old.st_gid:
        with contextlib.suppress(OSError):
            os.fchown(fd, -1, old.st_gid)
    if new.st_uid != old.st_uid:
        with contextlib.suppress(OSError):
            os.fchown(fd, old.st_uid, -1)
    if new.st_mode != old.st_mode:
        os.fchmod(fd, stat.S_IMODE(old.st_mode))


def _sync(fd: int) -> None:
    if sys.platform == "darwin":  # There, fsync stops at the drive's own cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


class _Output:
    """Writes batches to a file descriptor, however few bytes each call accepts."""

    def __init__(self, fd: int, *, early_writeback: bool) -> None:
        self._fd = fd
        self._early_writeback = early_writeback
        self._offset = 0

    def write(self, pieces: list[Piece]) -> None:
        start = self._offset
        for first in range(0, len(pieces), _IOV_MAX):
            group = pieces[first : first + _IOV_MAX]
            end = self._offset + sum(map(len, group))
            while self._offset < end:
                written = self._write_some(group)
                self._offset += written
                if self._offset < end:
                    group = _after(group, written)
        if self._early_writeback and self._offset > start:
            linux.start_writeback(self._fd, start, self._offset - start)

    def _write_some(self, group: list[Piece]) -> int:
        if hasattr(os, "writev"):
            written = os.writev(self._fd, group)
        else:
            written = os.write(self._fd, b"".join(group))
        if written == 0:
            raise OSError(errno.EIO, "The file system accepted no bytes")
        return written


def _after(pieces: list[Piece], written: int) -> list[Piece]:
    """Return what is left of `pieces` after a short write."""
    done = 0
    while written >= len(pieces[done]):
        written -= len(pieces[done])
        done += 1
    return [memoryview(pieces[done])[written:], *pieces[done + 1 :]]
