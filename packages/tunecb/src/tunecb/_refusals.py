"""Refuse at its start a fit that could never report."""

import multiprocessing
from collections.abc import Sequence
from typing import Any

from tunecb._ray import Run


def reject_subprocess_strategy(trainer: Any, run: Run | None) -> None:
    is_child = multiprocessing.parent_process() is not None
    if is_child or (run is not None and run.is_trial and trainer.world_size > 1):
        raise RuntimeError(
            f"The Trainer's {type(trainer.strategy).__name__} starts its own processes, which "
            "can't report to Ray. Pass devices=1, or train on several devices with Ray Train: "
            "ray.train.torch.TorchTrainer and ray.train.lightning.RayDDPStrategy."
        )


def reject_fit_without_validation(trainer: Any, hooks: Sequence[str]) -> None:
    """Call it when training starts, for a callback that has only these validation hooks."""
    period = trainer.check_val_every_n_epoch or 1
    if not trainer.enable_validation or trainer.val_dataloaders == []:
        fact = "this fit has no validation"
    elif 0 < trainer.max_epochs < period:
        fact = f"check_val_every_n_epoch={period} is beyond max_epochs={trainer.max_epochs}"
    else:
        return
    names = ", ".join(repr(hook.removeprefix("on_")) for hook in hooks)
    raise ValueError(
        f"The callback reports at {names}, but {fact}. Have the fit validate, or pass "
        "on='train_epoch_end'."
    )
