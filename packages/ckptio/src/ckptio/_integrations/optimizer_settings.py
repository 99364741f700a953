"""Let changed optimizer settings take effect, where a framework loads the optimizers itself."""

from collections.abc import Sequence
from typing import Any

from ckptio._base import torch_compat
from ckptio._base.errors import MismatchError, printable
from ckptio._state.run.companions import Companions
from ckptio._state.run.tracking import track


class OptimizerSettings:
    """Build it before the framework restores the optimizers and their schedulers."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        inner = [getattr(each, "optimizer", each) for each in optimizers]  # accelerate wraps them.
        self._optimizers = list(filter(torch_compat.is_initialized_optimizer, inner))
        self._schedulers = schedulers  # A tracker does not keep them alive.
        trackers = track(self._optimizers, schedulers, is_restoring=True, searches=False)
        listed = {id(each): (number,) for number, each in enumerate(schedulers)}
        self._companions = [
            Companions(f"The {type(optimizer).__name__} optimizer", optimizer, tracker, listed)
            for optimizer, tracker in zip(self._optimizers, trackers, strict=True)
        ]

    def capture(self) -> list[dict[str, Any]]:
        return [each.capture() for each in self._companions]

    def apply(self, records: Sequence[dict[str, Any]]) -> None:
        """Call it once the framework has loaded them. It raises if a change can't take effect."""
        pairs = zip(self._companions, records, strict=False)
        plans = [each.plan_changes_alone(record) for each, record in pairs]
        if problems := [text for each in plans for text in each.mismatches]:
            raise MismatchError(printable(f"{problems[0]}."))
        for each in plans:
            each.apply()
