"""The torch schedulers that schedcb adds or amends. Pickles from 0.1.0 name these classes."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

# Each maps the decay's progress, from 0 to 1, to a factor that falls from 1 to 0.
SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


class OneCycleLR(lr_scheduler.OneCycleLR):
    """Like torch's, but it keeps its last values after the end, where torch's raises."""

    def step(self, epoch: int | None = None) -> None:
        if epoch is not None or self.last_epoch < self.total_steps:
            super().step(epoch)

    def get_lr(self) -> list[Any]:
        rates = super().get_lr()
        if self.last_epoch < self.total_steps:
            return rates
        # torch computes one step past the end, where linear annealing gives a negative rate.
        groups = zip(rates, self.optimizer.param_groups, strict=True)
        return [group["min_lr"] if rate < 0 else rate for rate, group in groups]


class WarmupStableDecay(lr_scheduler.LRScheduler):
    """Holds the rate, and decays it over the last `decay` steps before `end`."""

    def __init__(
        self, optimizer: Optimizer, decay: int, final_factor: float, shape: str, end: int
    ) -> None:
        if not 0 < decay <= end:
            raise ValueError(f"decay must be from 1 to the schedule's length, {end}, not {decay}.")
        self.decay = decay
        self.final_factor = final_factor
        self.shape = shape
        self.end = end
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        progress = min(1.0, (self.last_epoch - self.end + self.decay) / self.decay)
        if progress <= 0:
            return [base * 1.0 for base in self.base_lrs]
        factor = self.final_factor + (1 - self.final_factor) * SHAPES[self.shape](progress)
        return [base * factor for base in self.base_lrs]


class InverseSqrt(lr_scheduler.LRScheduler):
    """Holds the rate for `timescale` steps, and then decays it as 1 / sqrt(step)."""

    def __init__(self, optimizer: Optimizer, timescale: int) -> None:
        if timescale <= 0:
            raise ValueError(f"timescale must be at least 1, not {timescale}.")
        self.timescale = timescale
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = math.sqrt(self.timescale / max(self.timescale, self.last_epoch + 1))
        return [base * factor for base in self.base_lrs]
