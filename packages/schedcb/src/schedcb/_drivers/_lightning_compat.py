"""Both of Lightning's namespaces, and every private Lightning name that schedcb uses.

Lightning has no public way to tell that a validation is due, to run a validation that it skips on
resume, or to read and restore a training metric's average before the epoch ends. Nor has
torchmetrics one to restore a metric in full. Checked against Lightning 2.6 and torchmetrics 1.9.
"""

import functools
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor

_BASES = tuple(
    importlib.import_module(module).Callback
    for module in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(module.partition(".")[0])
)
if not _BASES:
    raise ImportError(
        "schedcb.lightning needs Lightning. Install the `lightning` extra of schedcb, or run "
        "`pip install lightning`."
    )

if TYPE_CHECKING:
    from lightning.pytorch import Callback as CallbackBase
else:
    # A Trainer accepts only its own namespace's class, so ours derives from each one installed.
    class CallbackBase(*_BASES):
        """A callback for the Trainers of every namespace."""


__all__ = ["CallbackBase"]

# Below the Trainer.
_PRIVATE_NAMES = (
    "_logger_connector._first_loop_iter",
    "fit_loop._data_fetcher",
    "fit_loop.epoch_progress",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.val_loop._results",
    "fit_loop.epoch_loop.val_loop.run",
)


def require_private_names(trainer: Any) -> None:
    for name in _PRIVATE_NAMES:
        *path, last = name.split(".")
        if last not in dir(functools.reduce(lambda x, part: getattr(x, part, None), path, trainer)):
            version = sys.modules[type(trainer.fit_loop).__module__.partition(".")[0]].__version__
            raise RuntimeError(
                f"ScheduleCallback needs Trainer.{name}, which Lightning {version} lacks. Upgrade "
                "schedcb, or use Lightning 2.6."
            )


def is_epoch_complete(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_cut_short(trainer: Any) -> bool:
    """Tell whether the fit is stopping inside an epoch, which Lightning then counts as done."""
    is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return bool(is_stopping) and not is_epoch_complete(trainer)


def is_metric_due(trainer: Any) -> bool:
    """Tell whether a validation follows the finished batch or, without any, the epoch ends."""
    loop = trainer.fit_loop.epoch_loop
    if loop.batch_progress.current.ready > loop.batch_progress.current.processed:
        return False
    if trainer.validating:
        return True
    if trainer.enable_validation:
        return bool(loop._should_check_val_fx(trainer.fit_loop._data_fetcher))
    return is_epoch_complete(trainer)


def is_training_average(trainer: Any, name: str) -> bool:
    return _running_average(trainer, name) is not None


def sums_of_average(trainer: Any, name: str) -> list[float] | None:
    """Return a training metric's total over the epoch so far, and its weight, if it has them."""
    average = _running_average(trainer, name)
    if average is None or not average.is_tensor:  # A torchmetrics object keeps its own.
        return None
    return [float(average.value), float(getattr(average, "cumulated_batch_size", 1))]


def add_to_average(trainer: Any, name: str, total: float, weight: float) -> None:
    average = _running_average(trainer, name)
    both = average.value.new_tensor([total, float(average.value)])
    if average.meta.is_mean_reduction:
        average.value = both.sum()
        average.cumulated_batch_size = average.cumulated_batch_size + round(weight)
    else:
        average.value = average.meta.reduce_fx(both)


def state_of_object(trainer: Any, name: str) -> dict[str, Any] | None:
    """Return the state of a training metric from torchmetrics, by the path of each of its parts."""
    average = _running_average(trainer, name)
    if average is None or average.is_tensor:
        return None
    parts = {id(each) for each in average.value.modules() if hasattr(each, "_update_count")}
    return {
        path: {key: _moved(getattr(each, key), "cpu") for key in (*each._defaults, "_update_count")}
        for path, each in trainer.lightning_module.named_modules()
        if id(each) in parts
    }


def restore_object(trainer: Any, state: dict[str, Any]) -> None:
    for path, metric in trainer.lightning_module.named_modules():
        for key, value in state.get(path, {}).items():
            setattr(metric, key, _moved(value, metric.device))


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


def _running_average(trainer: Any, name: str) -> Any:
    for each in trainer.fit_loop.epoch_loop._results.values():
        if each.meta.on_epoch and name in (each.meta.name, f"{each.meta.name}_epoch"):
            return each
    return None


def training_metric(trainer: Any, name: str) -> Any:
    """Return what training has logged as `name`, or None. `callback_metrics` may lag an epoch."""
    results = trainer.fit_loop.epoch_loop._results
    return results.metrics(on_step=not is_training_average(trainer, name))["callback"].get(name)


def validation_metric(trainer: Any, name: str) -> Any:
    """Return what the validation that is just ending has logged as `name`, or None."""
    results = trainer.fit_loop.epoch_loop.val_loop._results
    return results.metrics(on_step=False)["callback"].get(name)


def validate(trainer: Any, epoch: int, callbacks: list[Any]) -> None:
    """Run the validation of `epoch` from inside a training hook. Only `callbacks` see it."""
    progress = trainer.fit_loop.epoch_progress.current
    connector = trainer._logger_connector
    all_callbacks = trainer.callbacks
    now = progress.completed
    is_first = connector._first_loop_iter
    trainer.callbacks = callbacks
    progress.completed = epoch
    trainer.validating = True
    try:
        trainer.fit_loop.epoch_loop.val_loop.run()
    finally:
        trainer.callbacks = all_callbacks
        progress.completed = now
        trainer.training = True
        connector._first_loop_iter = is_first
