"""Linux system calls that `os` lacks. Each only adds speed, and does nothing elsewhere."""

import ctypes
import errno
import mmap
import os
import sys

_SYNC_FILE_RANGE_WRITE = 2
_MADV_POPULATE_WRITE = 23
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# The calls below pass file offsets as 64-bit values, which a 32-bit libc would misread.
libc = (
    ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and sys.maxsize > 2**32 else None
)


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
        start, size = ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + len(memory))
        libc.madvise(start, size, _MADV_POPULATE_WRITE)
