"""What changes in the state of torch's communication hooks as a run goes on."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptio._base.generators import get_state, set_state

# Their other attributes are settings, and the process group.
_COUNTS = (
    "iter",
    "next_stats_report",
    "total_numel_before_compression",
    "total_numel_after_compression",
)
_TENSORS = "error_dict", "p_memory_dict", "q_memory_dict"  # Each has one for each bucket.


def is_one(value: object) -> bool:
    modules = (each.__module__ for each in type(value).__mro__)
    is_torchs = any(each.startswith("torch.distributed.algorithms.ddp_comm") for each in modules)
    return is_torchs and hasattr(value, "iter")


def progress_of(state: Any) -> dict[str, Any]:
    found = {name: getattr(state, name) for name in (*_COUNTS, *_TENSORS) if hasattr(state, name)}
    return found | {"rng": get_state(state.rng)} if hasattr(state, "rng") else found


def set_progress(state: Any, saved: Mapping[str, Any], device: torch.device | None = None) -> None:
    for name, value in saved.items():
        if name == "rng":
            set_state(state.rng, value)
        elif name in _TENSORS:
            setattr(state, name, {bucket: each.to(device) for bucket, each in value.items()})
        else:
            setattr(state, name, value)
