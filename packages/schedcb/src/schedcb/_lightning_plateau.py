"""Gives a schedule its metric once per validation, wherever a checkpoint falls."""

import warnings
from typing import Any

import torch

from schedcb import _lightning_compat as compat
from schedcb._engine import Engine


class Measurements:
    """Tracks whether the scheduler is still owed the metric for the last batch.

    A checkpoint may be taken after that batch and before the scheduler is told. It then records
    the debt, with the metric if that has been measured. Without it, the resumed run validates.
    """

    def __init__(self, engine: Engine, saved: dict[str, Any] | None) -> None:
        self._engine, self._name = engine, str(engine.attached.recipe.monitor)
        self._debt: dict[str, Any] | None = saved and saved["debt"]
        self._is_open = self._debt is not None  # No metric was given since the last batch began.
        self.is_validated = False
        if saved and saved["is_partial"]:
            self._warn("Lightning does not save its average over the epoch so far")

    def pay_known_debt(self) -> bool:
        """Give the metric that the checkpoint holds, and tell whether nothing more is owed."""
        if self._debt and self._debt["metric"] is not None:
            self._give(self._debt["metric"])
        return self._debt is None

    def measure_debt(self, trainer: Any, listeners: list[Any]) -> None:
        if self._debt and trainer.enable_validation:  # Lightning's restart has skipped it.
            compat.validate(trainer, self._debt["epoch"], listeners)
        if self._debt:
            self._warn("it was due when the checkpoint was taken, and can't be measured again")
            self._debt, self._is_open = None, False

    def begin_batch(self) -> None:
        self._is_open, self.is_validated = True, False

    def measure(self, trainer: Any) -> None:
        if not self._is_open:
            return
        metrics = dict(trainer.callback_metrics)
        if (fresh := self._logged(trainer)) is not None:
            metrics[self._name] = fresh
        if self._name in metrics or not self._debt:
            self._give(_agreed(trainer, self._engine.attached.read(metrics)))

    def end_epoch(self) -> None:
        self._is_open = self._debt is not None

    def state(self, trainer: Any) -> dict[str, Any]:
        debt = self._debt
        if debt is None and self._is_open and compat.is_time_to_measure(trainer):
            metric = self._logged(trainer)
            agreed = None if metric is None else _agreed(trainer, float(metric))
            debt = {"epoch": trainer.current_epoch, "metric": agreed}
        is_average = compat.is_training_average(trainer, self._name)
        return {
            "debt": debt,
            "is_partial": is_average and not compat.has_trained_the_epoch(trainer),
        }

    def _logged(self, trainer: Any) -> Any:
        metric = compat.validation_metric(trainer, self._name) if self.is_validated else None
        return compat.training_metric(trainer, self._name) if metric is None else metric

    def _give(self, metric: float) -> None:
        self._engine.attached.observe(metric)
        self._debt, self._is_open = None, False

    def _warn(self, reason: str) -> None:
        warnings.warn(
            f"The schedule that monitors {self._name!r} may differ from the uninterrupted run's: "
            f"{reason}. Save checkpoints at the ends of epochs.",
            stacklevel=2,
        )


def _agreed(trainer: Any, metric: float) -> float:
    """Return the mean over the ranks, whose rates would otherwise drift apart."""
    if trainer.world_size == 1:
        return metric
    own = torch.tensor(metric, dtype=torch.float64, device=trainer.strategy.root_device)
    return float(trainer.strategy.reduce(own, reduce_op="mean"))
