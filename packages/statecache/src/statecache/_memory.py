"""View, allocate, copy and compare raw bytes in host memory."""

import contextlib
import ctypes
import mmap
import sys

import torch

CPU = torch.device("cpu")
# From this size up, torch's multithreaded kernels are worth the overhead of calling them.
LARGE_BYTES = 128 << 10
_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14  # A Python that was built against an old C library lacks the name.


class _UnboundedArray(ctypes.Array[ctypes.c_ubyte]):
    """An array of unbounded length. Creating a ctypes array type for each size would be slow."""

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize
    owner: object


# Slicing one view of the whole address space is ten times faster than a new view for each tensor.
_ADDRESS_SPACE = memoryview(_UnboundedArray.from_address(1)).cast("B")


def view_at(address: int, nbytes: int) -> memoryview:
    """Return a view of a CPU tensor's or storage's memory. The caller must keep that alive."""
    if nbytes and not address:
        raise ValueError("A tensor has a null data pointer, so its values can't be accessed.")
    return _ADDRESS_SPACE[address - 1 : address - 1 + nbytes]


def as_tensor(data: memoryview | torch.UntypedStorage) -> torch.Tensor:
    """Wrap a non-empty view, or a storage on any device, in a flat uint8 tensor."""
    if isinstance(data, memoryview):
        return torch.frombuffer(data, dtype=torch.uint8)
    return torch.empty(0, dtype=torch.uint8, device=data.device).set_(data)


def allocate(nbytes: int) -> memoryview:
    """Return a new buffer. A large one uses huge pages, because page faults are the main cost."""
    if sys.platform == "linux" and nbytes >= _HUGE_PAGE_BYTES:
        # Round the length up to whole huge pages, because Linux then aligns the mapping. The extra
        # bytes are never touched, so they use no memory.
        whole, rest = divmod(nbytes, _HUGE_PAGE_BYTES)
        memory = mmap.mmap(-1, (whole + bool(rest)) * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_HUGEPAGE, 0, whole * _HUGE_PAGE_BYTES)
        return memoryview(memory)[:nbytes]
    return memoryview(bytearray(nbytes))


def start_copy(storage: torch.UntypedStorage) -> memoryview:
    """Copy a storage to the host. A CUDA one goes into pinned memory, and needs a `synchronize`."""
    nbytes = storage.nbytes()
    if storage.device.type == "cuda":
        with torch.cuda.device(storage.device):  # Or it would make a context on GPU 0.
            pinned = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)
        host = pinned.copy_(as_tensor(storage), non_blocking=True).untyped_storage()
    else:
        host = torch.UntypedStorage(nbytes).copy_(storage)
    array = _UnboundedArray.from_address(host.data_ptr())
    array.owner = host
    return memoryview(array).cast("B")[:nbytes]


def synchronize(devices: set[torch.device]) -> None:
    """Wait for all streams of each CUDA device. A copy alone waits only for the current stream."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < LARGE_BYTES:
        target[:] = source
    else:
        as_tensor(target).copy_(as_tensor(source))


def same(left: memoryview, right: memoryview) -> bool:
    """Compare two writable views of the same length, bit for bit."""
    words = len(left) // 8
    if len(left) < LARGE_BYTES:
        return bytes(left) == bytes(right)
    pair = (torch.frombuffer(view, dtype=torch.int64, count=words) for view in (left, right))
    return left[words * 8 :] == right[words * 8 :] and torch.equal(*pair)
