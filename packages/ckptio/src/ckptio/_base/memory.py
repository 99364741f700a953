"""Tensors' memory as bytes, without a copy and without NumPy; and pausing the collector."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

STAGING_BYTES = 16 << 20


class DeviceBytes(NamedTuple):
    """The first `nbytes` of a storage that is not in host memory."""

    storage: torch.UntypedStorage
    nbytes: int


class Capture(NamedTuple):
    """An object ready to be written. `blobs[n]` is the storage that its pickle calls "n"."""

    pickled: bytes
    blobs: list[memoryview | DeviceBytes]


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """All memory from an address on. One class serves every size, as making one is slow."""

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize
    owner: torch.UntypedStorage


def view_of(storage: torch.UntypedStorage, nbytes: int) -> memoryview:
    """Return the first `nbytes` of a CPU storage, which lives for as long as the view does."""
    address = storage.data_ptr()
    if nbytes and not address:
        raise ValueError("A tensor has no memory behind it, so its values can't be read.")
    window = _Window.from_address(address)
    window.owner = storage
    return memoryview(window).cast("B")[:nbytes]


def as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a storage on any device as a flat tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_staged(device: torch.device) -> bool:
    """Tell whether bytes move to and from `device` piece by piece, through a `Staging`.

    Other backends may keep a private layout, so only torch's own whole-storage copy is safe.
    """
    return device.type == "cuda"


def synchronize(device: torch.device) -> None:
    """Wait for all of a GPU's streams; a copy alone would wait only for the current one."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Staging:
    """A bounded host buffer between files and GPUs; pinned, so that copies run at bus speed."""

    def __init__(self) -> None:
        pinned = torch.cuda.is_available()
        self.tensor = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.view = view_of(self.tensor.untyped_storage(), STAGING_BYTES)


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
