"""Host memory: views of tensors' bytes, new buffers, and copying and comparing at full speed."""

import contextlib
import ctypes
import mmap
import sys

import torch

CPU = torch.device("cpu")
# From here on, torch's threads repay the cost of the call.
LARGE_BYTES = 128 << 10
_HUGE_PAGE_BYTES = 2 << 20


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """All memory from an address on. One class serves every size, as making one is slow."""

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize
    owner: object


# Slicing one view of everything is ten times faster than making a view for each tensor.
_ALL = memoryview(_Window.from_address(1)).cast("B")


def view_at(address: int, nbytes: int) -> memoryview:
    """Return the memory of a CPU tensor or storage, which the caller keeps alive."""
    if nbytes and not address:
        raise ValueError("A tensor has no memory behind it, so its values can't be reached.")
    return _ALL[address - 1 : address - 1 + nbytes]


def as_tensor(data: memoryview | torch.UntypedStorage) -> torch.Tensor:
    """Return a view that is not empty, or a storage on any device, as a flat tensor of bytes."""
    if isinstance(data, memoryview):
        return torch.frombuffer(data, dtype=torch.uint8)
    return torch.empty(0, dtype=torch.uint8, device=data.device).set_(data)


def allocate(nbytes: int) -> memoryview:
    """Return a buffer; a large one in huge pages, since faults on fresh pages cost the most."""
    if sys.platform == "linux" and nbytes >= _HUGE_PAGE_BYTES:
        # Linux aligns a mapping whose length is whole huge pages. The spare tail is never touched.
        whole, rest = divmod(nbytes, _HUGE_PAGE_BYTES)
        memory = mmap.mmap(-1, (whole + bool(rest)) * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, whole * _HUGE_PAGE_BYTES)
        return memoryview(memory)[:nbytes]
    return memoryview(bytearray(nbytes))


def from_device(storage: torch.UntypedStorage) -> memoryview:
    """Copy a storage to the host; into pinned memory if it is on a GPU."""
    nbytes = storage.nbytes()
    if storage.device.type == "cuda":
        pinned = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)
        host = pinned.copy_(as_tensor(storage)).untyped_storage()
    else:
        host = torch.UntypedStorage(nbytes).copy_(storage)
    window = _Window.from_address(host.data_ptr())
    window.owner = host
    return memoryview(window).cast("B")[:nbytes]


def synchronize(devices: set[torch.device]) -> None:
    """Wait for all streams of the GPUs among `devices`; a copy waits only for the current one."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < LARGE_BYTES:
        target[:] = source
    else:
        as_tensor(target).copy_(as_tensor(source))


def same(left: memoryview, right: memoryview) -> bool:
    """Compare equally long, writable views by their bits."""
    words = len(left) // 8
    if len(left) < LARGE_BYTES:
        return bytes(left) == bytes(right)
    pair = (torch.frombuffer(view, dtype=torch.int64, count=words) for view in (left, right))
    return left[words * 8 :] == right[words * 8 :] and torch.equal(*pair)
