"""Tensors' memory as bytes, without a copy and without NumPy; and pausing the collector."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch

from ckptio._base.buffers import view_at


class DeviceBytes(NamedTuple):
    """The first `nbytes` of a storage that is not in host memory."""

    storage: torch.UntypedStorage
    nbytes: int

    def as_tensor(self) -> torch.Tensor:
        """Return the bytes in place if the device `is_staged`, and else as a copy on the host."""
        storage = self.storage if is_staged(self.storage.device) else self.storage.cpu()
        return as_tensor(storage)[: self.nbytes]


Blob: TypeAlias = memoryview | DeviceBytes


class Capture(NamedTuple):
    """An object ready to be written.

    Attributes:
        pickled: Its pickle.
        blobs: `blobs[n]` is the storage that the pickle calls "n".
        image: If set, memory in which the blobs already lie where they will lie in the file.
    """

    pickled: bytes
    blobs: list[Blob]
    image: memoryview | None = None


def view_of(storage: torch.UntypedStorage, nbytes: int) -> memoryview:
    """Return the first `nbytes` of a CPU storage, which lives for as long as the view does."""
    address = storage.data_ptr()
    if nbytes and not address:
        raise ValueError("A tensor has no memory behind it, so its values can't be read.")
    return view_at(address, nbytes, storage)


def storage_address(blob: Blob) -> int:
    """Return the `data_ptr` of the live storage that a blob shows."""
    owner = blob.storage if isinstance(blob, DeviceBytes) else getattr(blob.obj, "owner", None)
    return 0 if owner is None else owner.data_ptr()


def as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a storage on any device as a flat tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_staged(device: torch.device) -> bool:
    """Tell whether bytes move to and from `device` piece by piece, through a `Staging`.

    Other backends may keep a private layout, so only torch's own whole-storage copy is safe.
    """
    return device.type == "cuda"


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all streams of each GPU; a copy alone would wait only for the current one."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Put this thread's work for a GPU on a stream of its own, and wait for it at the end."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):  # No context is made on GPU 0.
        try:
            yield
        finally:
            stream.synchronize()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector around code that builds many objects and no garbage.

    Its passes over the whole heap would take longer than the work itself.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
