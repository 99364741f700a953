"""Host memory by its address: views, copies and aligned blocks. It needs no torch."""

import contextlib
import ctypes
import mmap
import sys

_UNLOCKED_COPY_BYTES = 128 << 10  # From here on a copy lets other threads run Python.
_MADV_WIPEONFORK = 18
_MADV_HUGEPAGE = 14  # Some builds of Python lack this one too.


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """All memory from an address on. One class serves every size, as making one is slow."""

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize
    owner: object


def view_at(address: int, nbytes: int, owner: object) -> memoryview:
    """Return host memory that stays valid while `owner` lives. The view keeps it alive."""
    window = _Window.from_address(address)
    window.owner = owner
    return memoryview(window).cast("B")[:nbytes]


def address_of(view: memoryview) -> int:
    """Return where a writable view of at least one byte starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def copy(target: memoryview, source: bytes | memoryview) -> None:
    if len(source) < _UNLOCKED_COPY_BYTES or isinstance(source, bytes) or source.readonly:
        target[:] = source
    else:
        ctypes.memmove(address_of(target), address_of(source), len(target))


def allocate(size: int) -> mmap.mmap:
    """Return page-aligned memory for a buffer that is reused."""
    block = (
        mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    )
    if sys.platform == "linux":
        # If a forked DataLoader worker shared it, the next write would copy every page.
        for advice in _MADV_WIPEONFORK, _MADV_HUGEPAGE:
            with contextlib.suppress(OSError):
                block.madvise(advice)
    return block
