"""What else in a Lightning Trainer bears on a schedule: other callbacks, and native schedulers."""

import math
from typing import Any

import yaml
from torch.optim import Optimizer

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


def refuse_native_scheduler(trainer: Any, optimizer: Optimizer) -> None:
    for config in trainer.lr_scheduler_configs:
        if unwrap_optimizer(config.scheduler.optimizer) is optimizer:
            raise ValueError(
                f"Both a schedule and the {type(config.scheduler).__name__} from "
                "configure_optimizers would set one optimizer's learning rate. Return only the "
                "optimizer. To combine the two, put them in a schedcb.ChainedScheduler."
            )


def has_reloaded_groups(trainer: Any, callback: object) -> bool:
    """Tell whether fine-tuning puts its saved param groups back before `callback` sees them."""
    finetuning = callback_named(trainer, "BaseFinetuning")
    if finetuning is None:
        return False
    return bool(trainer.callbacks.index(finetuning) < trainer.callbacks.index(callback))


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
