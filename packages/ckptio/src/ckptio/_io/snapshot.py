"""Copy captures into reusable host memory, so that training can go on while they are written."""

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Collection, Sequence

import torch

from ckptio._base import buffers, memory
from ckptio._base.memory import Blob, Capture, DeviceBytes
from ckptio._format.zip import writer
from ckptio._io.pinning import pin

_SMALL_BYTES = 16 << 10  # Copying this much takes less time than putting it off.
_PARALLEL_COPY_BYTES = 256 << 10  # From here on torch's threads repay the cost of the call.


class Buffer:
    """A block of host memory; pinned if it is to receive the tensors of a `gpu`."""

    def __init__(self, size: int, gpu: torch.device | None) -> None:
        size += size // 32 + 1  # A state that grows a little should still fit.
        block = buffers.allocate(size)
        self.view = memoryview(block)
        with torch.inference_mode(False):  # A save outside that mode may reuse the buffer.
            self.tensor = torch.frombuffer(block, dtype=torch.uint8)
        self.is_for_gpu = gpu is not None  # Even if the driver refuses, so that it is asked once.
        if gpu is not None:
            pin(self.tensor, gpu, self)


class Snapshot:
    """A copy of captures that no later change reaches. Each is laid out as its file will be.

    Args:
        pool: Lends the memory, until `release`.
        captures: What to copy.
        postponed: The addresses of the storages that only `copy_postponed` copies.

    Attributes:
        captures: The copies.
    """

    def __init__(
        self, pool: "BufferPool", captures: Sequence[Capture], postponed: Collection[int] = ()
    ) -> None:
        layouts = [writer.blob_offsets(each) for each in captures]
        blobs = [blob for each in captures for blob in each.blobs]
        devices = {blob.storage.device for blob in blobs if isinstance(blob, DeviceBytes)}
        self._pool = pool
        self._buffer = pool.take(sum(end for _, end in layouts), devices)
        self._postponed: list[tuple[Blob, int]] = []
        self.captures: list[Capture] = []
        view = self._buffer.view
        base = 0
        memory.synchronize(devices)
        try:
            for capture, (offsets, end) in zip(captures, layouts, strict=True):
                copies: list[Blob] = []
                for blob, offset in zip(capture.blobs, offsets, strict=True):
                    start = base + offset
                    target = view[start : start + blob.nbytes]
                    copies.append(target)
                    if isinstance(blob, memoryview) and blob.nbytes <= _SMALL_BYTES:
                        target[:] = blob
                    elif postponed and memory.storage_address(blob) in postponed:
                        self._postponed.append((blob, start))
                    else:
                        self._copy(blob, start, in_parallel=True)
                self.captures.append(Capture(capture.pickled, copies, view[base : base + end]))
                base += end
        finally:
            memory.synchronize(devices)

    def copy_postponed(self) -> None:
        """Copy the rest beside training: on this thread alone, and on a side stream of each GPU."""
        postponed = self._postponed
        self._postponed = []
        devices = {blob.storage.device for blob, _ in postponed if isinstance(blob, DeviceBytes)}
        with contextlib.ExitStack() as stack:
            for device in devices:
                stack.enter_context(memory.side_stream(device))
            for blob, start in postponed:
                self._copy(blob, start, in_parallel=False)

    def release(self) -> None:
        self.captures = []
        self._pool.give_back(vars(self).pop("_buffer"))

    def _copy(self, blob: Blob, start: int, *, in_parallel: bool) -> None:
        span = slice(start, start + blob.nbytes)
        if isinstance(blob, DeviceBytes):
            source = blob.as_tensor()
            self._buffer.tensor[span].copy_(source, non_blocking=not source.is_cpu)
        elif in_parallel and blob.nbytes >= _PARALLEL_COPY_BYTES:
            self._buffer.tensor[span].copy_(torch.frombuffer(blob, dtype=torch.uint8))
        else:
            buffers.copy(self._buffer.view[span], blob)


class BufferPool:
    """The snapshot memory of one job queue.

    Attributes:
        lock: Held while a snapshot is taken and queued, which keeps the number of them bounded.
            It is re-entrant, because a signal handler may save in the middle of a save.
        is_copying: Whether a snapshot is being copied right now.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_copying = False
        self._idle: list[Buffer] = []

    def snapshot(self, captures: Sequence[Capture], postponed: Collection[int] = ()) -> Snapshot:
        try:
            self.is_copying = True
            return Snapshot(self, captures, postponed)
        finally:
            self.is_copying = False

    def reserve(self, size: int, devices: Collection[torch.device]) -> None:
        """Back the first snapshot's memory now, as fresh pages cost several copies' time."""
        buffer = self.take(size, devices)
        buffer.tensor[:: mmap.PAGESIZE].zero_()
        self.give_back(buffer)

    def give_back(self, buffer: Buffer) -> None:
        self._idle.append(buffer)

    def take(self, size: int, devices: Collection[torch.device]) -> Buffer:
        gpu = next((device for device in devices if device.type == "cuda"), None)
        with contextlib.suppress(IndexError):
            buffer = self._idle.pop()
            if len(buffer.view) >= size and (buffer.is_for_gpu or gpu is None):
                return buffer
            del buffer  # Free it before the new one is allocated.
        return Buffer(size, gpu)


# Each job queue's pool. They are kept here so that `release_buffers` and a fork can drop them all.
pools: weakref.WeakKeyDictionary[object, BufferPool] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pools.clear)
