"""Every private torch name that tunecb uses."""

import copy
from collections.abc import Mapping
from typing import Any


def step_count(state: Mapping[str, Any]) -> int | None:
    """Read how far a scheduler has come from its state. A chain leaves that to its parts."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return step_count(state["_schedulers"][0])
    return state.get("last_epoch")


def refresh_last_lr(scheduler: Any) -> None:
    """Have `get_last_lr` give the optimizer's rates. Only `step` does that in public."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [
            copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups
        ]
