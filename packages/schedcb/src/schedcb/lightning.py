"""The callback for Trainers from `lightning` and from `pytorch_lightning`."""

import torch as _torch

from schedcb._drivers._lightning_callback import LightningCallback
from schedcb._lengths import whole_number
from schedcb._schedule import Schedule

__all__ = ["ScheduleCallback"]


class ScheduleCallback(LightningCallback):
    """Runs a schedule under a Trainer, and keeps its state in the Trainer's checkpoints.

    The callback owns the scheduler, so `configure_optimizers` returns only optimizers.

    Args:
        schedule: The schedule to run. If it monitors a metric, it steps after each validation, or
            after each epoch if there is no validation.
        optimizer: The index of the Trainer's optimizer to schedule.
    """

    schedule: Schedule

    def __init__(self, schedule: Schedule, *, optimizer: int = 0) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(
                f"ScheduleCallback takes a schedule from schedcb, such as StepLR(3), not "
                f"{schedule!r}."
            )
        super().__init__(schedule, whole_number("optimizer", optimizer, least=0))


# Its name in pickles from 0.1.0, which `safe_globals([ScheduleCallback])` no longer matches.
_torch.serialization.add_safe_globals(
    [(ScheduleCallback, "schedcb._lightning_callback.ScheduleCallback")]
)
