"""Replace a local file so that its path holds the old contents or the new, never a part."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator

from ckptio._base import linux
from ckptio._storage import direct, mounts, tempfiles
from ckptio._storage.output import Output
from ckptio._storage.store import Produce

if sys.platform == "darwin":
    import fcntl

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EBUSY, errno.EXDEV, errno.EPERM)
_IN_PLACE = (
    "or write in place, where a kill destroys it, by passing an open file in place of the path"
)
_ACL = "system.posix_acl_access"
_open_descriptors: set[int] = set()


class _UnnamedFilesUnsupportedError(Exception):
    """The system can't make a file without a name, or can't name it afterwards."""


def replace_file(
    path: str, size: int, produce: Produce, *, durable: bool, is_private: bool = False
) -> None:
    """Put the `size` bytes that `produce` writes at `path`; 0 stands for an unknown size."""

    def write(fd: int, is_stream: bool) -> None:
        if is_private and sys.platform != "win32":
            os.fchmod(fd, 0o600)
        if not is_stream:
            linux.reserve(fd, size)
        if durable and not is_stream and _starts_direct_io(fd, size):
            _write_directly(fd, produce)
        else:
            produce(Output(fd, early_writeback=durable and not is_stream).write)

    replace_with(path, write, durable=durable)


def replace_with(path: str, write: Callable[[int, bool], None], *, durable: bool) -> None:
    """Put at `path` what `write` writes to a descriptor. It is told if that is only a stream."""
    try:
        old = _inspect(path)
        if old is not None and not stat.S_ISREG(old.st_mode):
            with _opened(path, _WRITE) as fd:  # A rename would destroy a pipe or /dev/null.
                write(fd, True)
            return
        target = os.path.realpath(path)
        folder = os.path.dirname(target)
        make_folders(folder, durable=durable)
        if old is not None and mounts.is_bound_file(target):
            problem = (
                f"A file that is mounted by itself can't be replaced. Mount its folder, {_IN_PLACE}"
            )
            raise OSError(f"{path} was not saved. {problem}.")
        if mounts.is_mountpoint_for_s3(folder):
            _upload(target, write, is_replacing=old is not None and old.st_size > 0)
            return
        tempfiles.sweep(folder)

        def fill(fd: int) -> None:
            if old is not None:
                _inherit_access(fd, old)
                _inherit_acl(fd, target)
            write(fd, False)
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


def _upload(target: str, write: Callable[[int, bool], None], *, is_replacing: bool) -> None:
    """Write the final name. Mountpoint has no rename, but shows a file only once it is closed."""
    if is_replacing:
        raise FileExistsError(
            f"{target} was not replaced. Mountpoint for S3 completes an upload even if the writer "
            "is killed, which would destroy the old checkpoint. Save to the s3:// URL, or give "
            "each checkpoint a new name."
        )
    with contextlib.ExitStack() as stack:
        try:
            fd = stack.enter_context(_opened(target, _WRITE | os.O_CREAT | os.O_TRUNC))
        except PermissionError as error:
            hint = "Mountpoint replaces a file only with --allow-overwrite, and if nobody reads it."
            raise PermissionError(f"{target} was not saved: {error.strerror}. {hint}") from error
        try:
            write(fd, True)
        except BaseException:
            with contextlib.suppress(OSError):  # A write out of order is how to abort the upload.
                os.pwrite(fd, b"\0", os.lseek(fd, 0, os.SEEK_CUR) + 1)
            with contextlib.suppress(OSError):
                stack.close()
            raise
        os.fsync(fd)  # Closing alone does not wait for an empty file.


def _rename(temporary: str, target: str) -> None:
    try:
        os.replace(temporary, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise type(error)(
            f"{target} was not saved, because its file system refuses the rename that keeps a "
            f"checkpoint whole ({error.strerror}). Save to a disk or to the store's own URL, "
            f"{_IN_PLACE}."
        ) from error


def _starts_direct_io(fd: int, size: int) -> bool:
    return size > direct.BLOCK_BYTES and linux.is_on_local_disk(fd) and direct.set_direct(fd, True)


def _write_directly(fd: int, produce: Produce) -> None:
    # The threads get a descriptor that is closed only after they have stopped. If Ctrl-C cuts the
    # wait short it leaks, which is better than their writing to the next file with that number.
    own = os.dup(fd)
    _open_descriptors.add(own)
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
        _rename(temporary, target)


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
            _rename(temporary, target)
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
        with contextlib.suppress(OSError):  # Mounts of SMB, FAT and buckets have fixed modes.
            os.fchmod(fd, stat.S_IMODE(old.st_mode))


def _inherit_acl(fd: int, old: str) -> None:
    """With an ACL the group's mode bits are only a mask, so the mode alone could widen access."""
    if sys.platform != "linux":
        return
    try:
        acl = os.getxattr(old, _ACL)
    except OSError:
        with contextlib.suppress(OSError):
            os.removexattr(fd, _ACL)  # The folder's default, which the old file did not have.
    else:
        os.setxattr(fd, _ACL, acl)


def _sync(fd: int) -> None:
    if sys.platform == "darwin":  # There, fsync stops at the drive's own cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)
