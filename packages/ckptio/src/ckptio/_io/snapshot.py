"""Copy a capture into reusable host memory, so that training can go on while it is written."""

import contextlib
import mmap
import os
import sys
import threading
import weakref

import torch

from ckptio._base import memory
from ckptio._base.memory import Capture, DeviceBytes

_ALIGNMENT = 64
_PARALLEL_COPY_BYTES = 256 << 10  # From here on torch's threads repay the cost of the call.
_MADV_WIPEONFORK = 18


class Buffer:
    """A block of host memory; pinned if it is to receive CUDA tensors."""

    def __init__(self, size: int, *, pinned: bool) -> None:
        size += size // 32 + 1  # A state that grows a little should still fit.
        if sys.platform == "win32":
            block = mmap.mmap(-1, size)
        else:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # If a forked DataLoader worker shared it, the next write would copy every page.
            for advice in _MADV_WIPEONFORK, mmap.MADV_HUGEPAGE:
                with contextlib.suppress(OSError):
                    block.madvise(advice)
        self.view = memoryview(block)
        with torch.inference_mode(False):  # A save outside that mode may reuse the buffer.
            self.tensor = torch.frombuffer(block, dtype=torch.uint8)
        self.pinned = pinned
        if pinned:
            # Not torch's pinned allocator, which rounds up to a power of two and keeps the memory.
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(self.tensor.data_ptr(), size, 0)
            )
            weakref.finalize(self, _unpin, self.tensor, os.getpid()).atexit = False


def _unpin(tensor: torch.Tensor, pid: int) -> None:
    if os.getpid() == pid:  # A forked child may not call CUDA.
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


class BufferPool:
    """The snapshot memory of one job queue.

    Attributes:
        lock: Held while a snapshot is taken and queued, which keeps the number of them bounded.
            It is re-entrant, because a signal handler may save in the middle of a save.
        is_copying: Whether a snapshot is being copied right now.
    """

    def __init__(self) -> None:
        self.lock, self.is_copying = threading.RLock(), False
        self._idle: list[Buffer] = []

    def snapshot(self, capture: Capture) -> tuple[Capture, Buffer]:
        """Return a copy of `capture` that no later change reaches, and the buffer that holds it."""
        devices = {blob.storage.device for blob in capture.blobs if isinstance(blob, DeviceBytes)}
        size = sum(_aligned(blob.nbytes) for blob in capture.blobs)
        copies: list[memoryview | DeviceBytes] = []
        start, self.is_copying = 0, True
        try:
            buffer = self._take(size, pinned=any(device.type == "cuda" for device in devices))
            for device in devices:
                memory.synchronize(device)
            for blob in capture.blobs:
                span = slice(start, start + blob.nbytes)
                _copy(blob, buffer, span)
                copies.append(buffer.view[span])
                start = _aligned(span.stop)
        finally:
            for device in devices:
                memory.synchronize(device)
            self.is_copying = False
        return Capture(capture.pickled, copies), buffer

    def give_back(self, buffer: Buffer) -> None:
        self._idle.append(buffer)

    def _take(self, size: int, *, pinned: bool) -> Buffer:
        with contextlib.suppress(IndexError):
            buffer = self._idle.pop()
            if len(buffer.view) >= size and buffer.pinned >= pinned:
                return buffer
            del buffer  # Free it before the new one is allocated.
        return Buffer(size, pinned=pinned)


# Each job queue's pool. They are kept here so that `release_buffers` and a fork can drop them all.
pools: weakref.WeakKeyDictionary[object, BufferPool] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pools.clear)


def _copy(blob: memoryview | DeviceBytes, buffer: Buffer, span: slice) -> None:
    if isinstance(blob, DeviceBytes):
        direct = memory.is_staged(blob.storage.device)
        source = memory.as_tensor(blob.storage if direct else blob.storage.cpu())
        buffer.tensor[span].copy_(source[: blob.nbytes], non_blocking=direct)
    elif blob.nbytes >= _PARALLEL_COPY_BYTES:
        buffer.tensor[span].copy_(torch.frombuffer(blob, dtype=torch.uint8))
    else:
        buffer.view[span] = blob


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
