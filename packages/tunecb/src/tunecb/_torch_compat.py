"""Every private torch name that tunecb uses."""

import copy
from typing import Any


def refresh_last_lr(scheduler: Any) -> None:
    """Have `get_last_lr` give the optimizer's rates. Only `step` does that in public."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [
            copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups
        ]
