"""Gives a schedule its metric exactly once per validation, wherever a checkpoint is saved."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from schedcb._drivers import _lightning_compat as compat
from schedcb._engine import Engine


@dataclass
class MetricTracker:
    """Tracks whether the scheduler still has to step with the metric for the latest batch.

    A checkpoint may be saved after that batch but before the scheduler steps. It then records a
    pending step, along with the metric if that is already logged. If it is not, the resumed run
    validates to get it.

    A pickled callback holds these fields as a dict, so keep their names.
    """

    name: str
    pending: dict[str, Any] | None = None  # The "epoch" and "metric" of the pending step.
    needs_metric: bool = False  # The scheduler has had no metric since the latest batch began.
    is_validated: bool = False  # A validation has finished since the latest batch began.
    needs_average: bool = False  # The checkpoint is from inside the epoch that the metric averages.
    sums: list[float] | None = None  # That average's saved sums, until they are added back.
    objects: list[dict[str, Any]] | None = None  # Or each rank's state of a torchmetrics object.

    def load(self, saved: dict[str, Any]) -> None:
        self.pending = saved["debt"]
        self.needs_metric = saved["debt"] is not None
        self.needs_average = saved["is_partial"]
        self.sums = saved.get("sums")
        self.objects = saved.get("objects")

    def state(self, trainer: Any) -> dict[str, Any]:
        if not self.needs_average:
            self.end_batch(trainer)  # The save may come before the callback's own turn.
        pending = self.pending
        if pending is None and self.needs_metric and compat.is_metric_due(trainer):
            metric = self._logged(trainer)
            mean = None if metric is None else _mean_over_ranks(trainer, float(metric))
            pending = {"epoch": trainer.current_epoch, "metric": mean}
        is_average = compat.is_training_average(trainer, self.name)
        has_average = is_average or bool(self.sums or self.objects)
        is_partial = has_average and not compat.is_epoch_complete(trainer)
        sums = (self.sums or compat.sums_of_average(trainer, self.name)) if is_partial else None
        objects = (self.objects or self._objects_of_all_ranks(trainer)) if is_partial else None
        return {
            "debt": pending,
            "is_partial": is_partial,
            "sums": sums and [_mean_over_ranks(trainer, each) for each in sums],
            "objects": objects,
        }

    def step_with_saved_metric(self, engine: Engine) -> bool:
        """Take the pending step if its metric was saved. Return whether no step is pending now."""
        if self.pending and self.pending["metric"] is not None:
            self._step(engine, self.pending["metric"])
        return self.pending is None

    def validate_if_pending(self, trainer: Any, callbacks: list[Any]) -> None:
        """Run the validation that Lightning skipped on resume, which takes the pending step."""
        if self.pending and trainer.enable_validation:
            compat.validate(trainer, self.pending["epoch"], callbacks)
        if self.pending:
            self._warn("the metric was due when the checkpoint was saved, and can't be recomputed")
            self.pending = None
            self.needs_metric = False

    def begin_batch(self, trainer: Any) -> None:
        if self.objects and len(self.objects) == trainer.world_size:
            compat.restore_object(trainer, self.objects[trainer.global_rank])
        elif self.objects:
            self._warn(f"its state over the epoch so far is that of {len(self.objects)} ranks")
        elif self.needs_average and compat.is_training_average(trainer, self.name):
            self.sums = None  # ckptio has restored it.
        elif self.needs_average and self.sums is None:
            self._warn("the checkpoint lacks its average over the epoch so far")
        self.objects = None
        self.needs_average = False
        self.needs_metric = True
        self.is_validated = False

    def end_batch(self, trainer: Any) -> None:
        if self.sums and compat.is_training_average(trainer, self.name):
            compat.add_to_average(trainer, self.name, *self.sums)
            self.sums = None

    def step_with_logged_metric(self, engine: Engine, trainer: Any) -> None:
        if not self.needs_metric:
            return
        metrics = dict(trainer.callback_metrics)
        latest = self._logged(trainer)
        if latest is not None:
            metrics[self.name] = latest
        if self.name in metrics or not self.pending:
            self._step(engine, _mean_over_ranks(trainer, engine.attached.read_metric(metrics)))

    def end_epoch(self) -> None:
        self.sums = None
        self.objects = None
        self.needs_metric = self.pending is not None

    def _objects_of_all_ranks(self, trainer: Any) -> list[dict[str, Any]] | None:
        own = compat.state_of_object(trainer, self.name)
        if not own:
            return None
        return [trainer.strategy.broadcast(own, src=rank) for rank in range(trainer.world_size)]

    def _logged(self, trainer: Any) -> Any:
        metric = compat.validation_metric(trainer, self.name) if self.is_validated else None
        return compat.training_metric(trainer, self.name) if metric is None else metric

    def _step(self, engine: Engine, metric: float) -> None:
        engine.attached.step_with_metric(metric)
        self.pending = None
        self.needs_metric = False

    def _warn(self, reason: str) -> None:
        warnings.warn(
            f"The schedule that monitors {self.name!r} may differ from the uninterrupted run's: "
            f"{reason}. Save checkpoints at the ends of epochs.",
            stacklevel=2,
        )


def _mean_over_ranks(trainer: Any, metric: float) -> float:
    """Average the metric over the ranks, so that their learning rates don't drift apart."""
    if trainer.world_size == 1:
        return metric
    own = torch.tensor(metric, dtype=torch.float64, device=trainer.strategy.root_device)
    return float(trainer.strategy.reduce(own, reduce_op="mean"))
