"""Every private torch name that tunecb uses."""

import copy
from collections.abc import Mapping
from typing import Any


def step_count(state: Mapping[str, Any]) -> int | None:
    """Read the step count from a scheduler's state. For ChainedScheduler, use its first child's."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return step_count(state["_schedulers"][0])
    return state.get("last_epoch")


def refresh_last_lr(scheduler: Any) -> None:
    """Make `get_last_lr` return the optimizer's current rates. The only public way is to `step`."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [
            copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups
        ]


def has_persistent_workers_running(loader: Any) -> bool:
    """A DataLoader keeps its iterator only for those, and has no public way to ask."""
    is_persistent = getattr(loader, "persistent_workers", False)
    return is_persistent and getattr(loader, "_iterator", None) is not None
