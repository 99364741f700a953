"""What else in a Lightning Trainer bears on a schedule: other callbacks, and native schedulers."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import yaml

from schedcb._core import BaseSchedule
from schedcb._engine import unwrap_optimizer


def callback_named(trainer: Any, name: str) -> Any:
    """Return the Trainer's callback of this class, from either of Lightning's namespaces."""
    found = (c for c in trainer.callbacks if any(b.__name__ == name for b in type(c).__mro__))
    return next(found, None)


def first_averaged_epoch(trainer: Any) -> float:
    """Return the epoch from which weight averaging sets the learning rate, or infinity."""
    averaging = callback_named(trainer, "StochasticWeightAveraging")
    return averaging.swa_start if averaging else math.inf


def warn_of_native_scheduler(trainer: Any, index: int) -> None:
    for scheduler in _native_schedulers(trainer, index):
        warnings.warn(
            f"Both a schedule and the {type(scheduler).__name__} from configure_optimizers set the "
            f"learning rate of optimizer {index}, so their changes compound. Return only the "
            "optimizer. To combine the two, put them in a schedcb.ChainedScheduler.",
            stacklevel=2,
        )


def warn_of_unscheduled_optimizers(trainer: Any, scheduled: Sequence[int]) -> None:
    indices = (index for index in range(len(trainer.optimizers)) if index not in scheduled)
    if others := [index for index in indices if not _native_schedulers(trainer, index)]:
        warnings.warn(
            f"The schedule is for the first optimizer only, so optimizer {others[0]} has none. Add "
            f"ScheduleCallback(..., optimizer={others[0]}), or pass optimizer=0 if that is meant.",
            stacklevel=2,
        )


def represent_in_yaml(callback_class: type) -> None:
    """Make a schedule among the hyperparameters appear in `hparams.yaml` as its config."""

    def schedule(dumper: Any, value: BaseSchedule) -> Any:
        try:
            return dumper.represent_dict(value.config())
        except TypeError:  # It holds code.
            return dumper.represent_str(type(value).__name__)

    def callback(dumper: Any, value: Any) -> Any:
        return dumper.represent_dict({"schedule": value.schedule, "optimizer": value.optimizer})

    yaml.Dumper.add_multi_representer(BaseSchedule, schedule)
    yaml.Dumper.add_multi_representer(callback_class, callback)


def _native_schedulers(trainer: Any, index: int) -> list[Any]:
    optimizer = unwrap_optimizer(trainer.optimizers[index])
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return [each for each in schedulers if unwrap_optimizer(each.optimizer) is optimizer]
