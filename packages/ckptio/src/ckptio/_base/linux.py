"""Linux system calls that `os` lacks. They only save time or memory, so others go without."""

import ctypes
import errno
import mmap
import os
import sys
import weakref

_SYNC_FILE_RANGE_WRITE = 2
_MADV_POPULATE_WRITE = 23
# ext4, XFS, F2FS, Btrfs, and the overlay on one of them that containers run in.
_LOCAL_DISKS = {0xEF53, 0x58465342, 0xF2F52010, 0x9123683E, 0x794C7630}
_FUSE = 0x65735546
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# The calls below pass file offsets as 64-bit values, which a 32-bit libc would misread.
libc = (
    ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and sys.maxsize > 2**32 else None
)
if libc:
    _pointer = ctypes.c_void_p
    _size = ctypes.c_size_t
    _int = ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = _pointer, _size, _int, _int, _int, ctypes.c_int64
    libc.munmap.argtypes = _pointer, _size
    libc.madvise.argtypes = _pointer, _size, _int
    libc.mincore.argtypes = _pointer, _size, _pointer


def is_on_local_disk(fd: int) -> bool:
    """Tell a file on a disk of this machine from one on NFS, FUSE, tmpfs and the like."""
    return _file_system_of(fd) in _LOCAL_DISKS


def is_on_fuse(file: int | str) -> bool:
    return _file_system_of(file) == _FUSE


def _file_system_of(file: int | str) -> int | None:
    if not libc:
        return None
    statfs = (ctypes.c_long * 32)()
    if isinstance(file, int):
        return None if libc.fstatfs(file, statfs) else statfs[0]
    return None if libc.statfs(os.fsencode(file), statfs) else statfs[0]


def reserve(fd: int, size: int) -> None:
    """Allocate a file's blocks in one go; a disk that is too full fails here, at once."""
    # Not os.posix_fallocate: where the file system lacks the call, glibc writes every block.
    if libc and size and libc.fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size)) != 0:
        code = ctypes.get_errno()
        if code in _OUT_OF_SPACE:
            raise OSError(code, os.strerror(code))


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Send written pages to the disk now, so that the closing fsync has little left to do."""
    if libc:  # A disk error is not lost with the result: fsync still reports it.
        libc.sync_file_range(
            fd, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE
        )


def prefault(memory: memoryview) -> None:
    """Back fresh memory with pages in one call, rather than with a fault for each page."""
    if libc:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        lead = address % mmap.PAGESIZE
        libc.madvise(address - lead, lead + len(memory), _MADV_POPULATE_WRITE)


def has_pages(memory: memoryview) -> bool:
    """Tell by its last page whether memory has been used. `prefault` would then only take time."""
    if not libc:
        return True
    last = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + len(memory) - 1
    status = ctypes.create_string_buffer(1)
    return libc.mincore(last - last % mmap.PAGESIZE, 1, status) == 0 and bool(status.raw[0] & 1)


def release_free_memory() -> None:
    """Make malloc hand its free pages back to the system."""
    if libc and hasattr(libc, "malloc_trim"):  # musl has none, and needs none.
        libc.malloc_trim(0)


class Mapping:
    """A file's pages, to ask which are cached. It exists only where `libc` does."""

    def __init__(self, size: int, fd: int) -> None:
        assert libc
        self.address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, 0)
        if self.address == -1:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self._libc = libc
        weakref.finalize(self, libc.munmap, self.address, size).atexit = False

    def cached_share(self, offset: int, size: int) -> float:
        """Return the share of a range's pages that are in memory."""
        lead = offset % mmap.PAGESIZE
        pages = ctypes.create_string_buffer(-(-(lead + size) // mmap.PAGESIZE))
        if self._libc.mincore(self.address + offset - lead, lead + size, pages) != 0:
            return 1
        return 1 - pages.raw.count(0) / len(pages)
