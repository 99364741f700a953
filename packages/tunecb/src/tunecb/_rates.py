"""Carry over to a new learning rate what ReduceLROnPlateau or the user's code did to the old."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass
class Plateau:
    """What a ReduceLROnPlateau does, under the old config and the new."""

    old_factor: float
    new_factor: float
    floors: list[float]  # The new `min_lr` of each param group.


def new_rate(restored: Any, old: Any, new: Any, plateaus: Sequence[Plateau], group: int) -> Any:
    """If `restored` is a tenth of the replayed `old` rate, return a tenth of the `new` one."""
    # The rate is None in optimizers that choose their own.
    if restored is None or not old or not new:
        return restored if old == new else new
    old_scale = float(restored) / float(old)
    scale = old_scale
    for plateau in plateaus:
        if plateau.old_factor != plateau.new_factor and min(plateau.old_factor, old_scale) > 0:
            reductions = math.log(old_scale, plateau.old_factor)
            scale = plateau.new_factor**reductions
        if group < len(plateau.floors):
            lowest = min(1.0, plateau.floors[group] / float(new))
            scale = max(scale, lowest)
    if new == old and scale == old_scale:
        return restored  # Dividing and multiplying could change its last bit.
    return new * scale
