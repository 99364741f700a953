"""The callback for Trainers from `lightning` and from `pytorch_lightning`."""

import torch as _torch

from schedcb._drivers._lightning_callback import LightningCallback
from schedcb._drivers._lightning_others import represent_in_yaml
from schedcb._schedule import Schedule
from schedcb._values import whole_number

__all__ = ["ScheduleCallback"]


class ScheduleCallback(LightningCallback):
    """Runs a schedule under a Trainer, and keeps its state in the Trainer's checkpoints.

    The callback owns the scheduler, so `configure_optimizers` returns only optimizers.

    Args:
        schedule: The schedule to run. If it monitors a metric, it steps after each validation, or
            after each epoch if there is no validation.
        optimizer: The index of the Trainer's optimizer to schedule. By default it is the first.
    """

    schedule: Schedule

    def __init__(self, schedule: Schedule, *, optimizer: int | None = None) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(
                f"ScheduleCallback takes a schedule from schedcb, such as StepLR(3), not "
                f"{schedule!r}."
            )
        index = None if optimizer is None else whole_number("optimizer", optimizer, least=0)
        super().__init__(schedule, index)


represent_in_yaml(ScheduleCallback)

# Its name in pickles from 0.1.0, which `safe_globals([ScheduleCallback])` no longer matches.
_torch.serialization.add_safe_globals(
    [(ScheduleCallback, "schedcb._lightning_callback.ScheduleCallback")]
)
