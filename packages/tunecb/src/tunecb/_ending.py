"""Tell whether a report is the last one of its fit, which must come with a checkpoint."""

import math
from typing import Any

from tunecb import _loops_compat

Place = tuple[float, int]  # The epochs that have been trained, with a fraction, and the steps.


def place_of(trainer: Any) -> Place:
    return _loops_compat.epochs_trained(trainer), trainer.global_step


def is_last_report(trainer: Any, previous: Place) -> bool:
    """Tell whether the fit ends before a report that is as far from this one as `previous` is."""
    if _loops_compat.is_stopping(trainer):
        return True
    limits = trainer.max_epochs, trainer.max_steps
    for before, now, limit in zip(previous, place_of(trainer), limits, strict=True):
        following = now + (now - before)
        is_beyond = following > limit and not math.isclose(following, limit)
        if limit != -1 and (now >= limit or is_beyond):
            return True
    return False
