"""Decide which device a saved tensor returns to."""

import torch

from ckptio._base import torch_compat


def to_saved_device(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
    """A `map_location` to the kind of device that a storage was saved from, if there is one."""
    device = torch.device(location)
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not backend.is_available():
        return storage
    # With several processes, the saved index is the writer's, and each has a GPU of its own.
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_there = not is_shared and (device.index or 0) < backend.device_count()
    return torch_compat.restorer(location if is_there else device.type)(storage, location)
