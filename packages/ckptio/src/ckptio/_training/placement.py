"""Decide which saved tensors a restore must put back on their device, and on which one."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._format.pickles.keys import KeyPath, children
from ckptio._training import live_state
from ckptio._training.rng import RNGState

# These copy what they are given to their own device.
_SELF_PLACING = (torch.Tensor, RNGState, torch.utils.data.DataLoader)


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


def parts_kept_as_loaded(state: Mapping[str, Any], saved: dict[str, Any]) -> list[KeyPath]:
    """Return the saved parts whose tensors stay on the device that they are loaded to.

    The rest is copied to its owner's device, so loading it to a GPU would hold it there twice.
    """
    parts: list[KeyPath] = []
    for name in filter(saved.__contains__, state):
        if isinstance(state[name], torch.optim.Optimizer):
            if _has_tensors(children(saved[name]).get("param_groups")):  # As a rate may be.
                parts.append((name, "param_groups"))
        elif isinstance(state[name], torch.nn.Module):
            entries = children(saved[name]).items()
            parts += [
                (name, k) for k, v in entries if torch_compat.is_extra_state(k) and _has_tensors(v)
            ]
        elif not isinstance(state[name], _SELF_PLACING) and _has_tensors(saved[name]):
            parts.append((name,))
    return parts


def _has_tensors(value: Any) -> bool:
    return next(live_state.tensors_in(value), None) is not None
