"""What a schedule's options come to, once the run's length is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

from schedcb._base_values import BaseValues
from schedcb._groups import Slot
from schedcb._lengths import Interval, RunLength
from schedcb._plain import differences

OnChange = Literal["warn", "error", "adopt"]


@dataclass(frozen=True)
class SchedulerSpec:
    """How to build and step a scheduler, with lengths such as "10%" resolved to counts."""

    build: Callable[[Optimizer, dict[str, Any]], Any]
    arguments: dict[str, Any]
    slot: Slot
    interval: Interval
    warmup: int
    monitor: str | None
    on_change: OnChange
    run_length: RunLength
    tokens_per_step: int | None = None
    batches_per_step: int = 1  # As `run_length` assumes, where a driver has to find that out.
    base: BaseValues | None = None  # None until the optimizer is known.

    def has_lengths_of(self, other: "SchedulerSpec") -> bool:
        """Compare the resolved lengths. A factory's unknown length matches any."""
        changes = differences(self.arguments, other.arguments)
        return self.warmup == other.warmup and all(own is None for _, own, _ in changes)

    def steps_in(self, epochs: int) -> int:
        """Estimate the steps in `epochs`. Without an epoch's length, assume the warm-up is over."""
        run = self.run_length
        return int(run.steps_in(epochs)) if run.steps_per_epoch else epochs * self.warmup
