"""The torch schedulers that schedcb adds or amends."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

# How much of the way down is left, by the share of the decay that has passed.
SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "sqrt": lambda passed: 1 - math.sqrt(passed),
}


class OneCycleLR(lr_scheduler.OneCycleLR):
    """torch's, but it keeps its last values where that raises."""

    def step(self, epoch: int | None = None) -> None:
        if epoch is not None or self.last_epoch < self.total_steps:
            super().step(epoch)

    def get_lr(self) -> list[Any]:
        rates = super().get_lr()
        if self.last_epoch < self.total_steps:
            return rates
        # torch goes one step beyond the end, where a linear cycle is below zero.
        groups = zip(rates, self.optimizer.param_groups, strict=True)
        return [group["min_lr"] if rate < 0 else rate for rate, group in groups]


class WarmupStableDecay(lr_scheduler.LRScheduler):
    """Holds the rate, and takes it down over the last `decay` steps before `end`."""

    def __init__(
        self, optimizer: Optimizer, decay: int, final_factor: float, shape: str, end: int
    ) -> None:
        if not 0 < decay <= end:
            raise ValueError(f"decay must be from 1 to the schedule's length, {end}, not {decay}.")
        self.decay, self.final_factor, self.shape, self.end = decay, final_factor, shape, end
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        passed = min(1.0, (self.last_epoch - self.end + self.decay) / self.decay)
        if passed <= 0:
            return [base * 1.0 for base in self.base_lrs]
        factor = self.final_factor + (1 - self.final_factor) * SHAPES[self.shape](passed)
        return [base * factor for base in self.base_lrs]


class InverseSqrt(lr_scheduler.LRScheduler):
    """Holds the rate for `timescale` steps, and then divides it by the root of the time."""

    def __init__(self, optimizer: Optimizer, timescale: int) -> None:
        if timescale <= 0:
            raise ValueError(f"timescale must be at least 1, not {timescale}.")
        self.timescale = timescale
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = math.sqrt(self.timescale / max(self.timescale, self.last_epoch + 1))
        return [base * factor for base in self.base_lrs]
