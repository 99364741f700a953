"""The hooks that run a schedule under a Lightning Trainer."""

import math
import warnings
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb._base_values import BaseValues, record_from
from schedcb._core import BaseSchedule
from schedcb._drivers import _lightning_compat as compat
from schedcb._drivers import _lightning_others as others
from schedcb._drivers._lightning_config import (
    keys_set_by,
    reconfigure_tuple_elements,
    reconfigured_groups,
    run_length_of,
)
from schedcb._drivers._lightning_manual import StepCheck
from schedcb._drivers._lightning_plateau import MetricTracker
from schedcb._engine import Engine, checked_state, unwrap_optimizer
from schedcb._groups import LR, Group, Slot, hyperparameters
from schedcb._plain import State
from schedcb._resume import check_version
from schedcb._run import Run
from schedcb._spec import OnChange

_VERSION = 3  # Version 2 has no torchmetrics objects.


class LightningCallback(compat.CallbackBase):
    """The hooks of `ScheduleCallback`."""

    # These belong to one call of `fit`. Pickles hold them, so keep their names.
    _saved: dict[str, Any] | None
    _configured: list[Group]  # The groups as `configure_optimizers` made them.
    _measurements: MetricTracker | None  # Only for a schedule that monitors a metric.
    _adopts_config: bool
    _has_started: bool
    _has_trained: bool
    _base: BaseValues | None = None  # The scheduled values as `configure_optimizers` made them.
    _step_check: StepCheck | None = None  # Only for manual optimization.
    # The epochs that a stop has cut short. Lightning counts them, and the schedule does not. After
    # such a stop this is None until training goes on, since ckptio may correct Lightning's count.
    _cut_epochs: int | None = 0

    def __init__(self, schedule: BaseSchedule, optimizer: int | None) -> None:
        super().__init__()
        self.schedule = schedule
        self.optimizer = optimizer or 0
        self._is_evaluating = False
        self._reset_fit_state()

    def __getstate__(self) -> dict[str, Any]:
        """Replace the tracker by a dict, so that a pickle names no private class."""
        tracker = self._measurements and vars(self._measurements)
        return vars(self) | {"_measurements": tracker, "_base": None, "_step_check": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state.get("_measurements"):
            self._measurements = MetricTracker(**state["_measurements"])

    def __copy__(self) -> "LightningCallback":
        """Return a shallow copy. It shares the tracker, as it shares the schedule."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def state_key(self) -> str:
        return f"{self._key_prefix}{type(self.schedule).__name__}]"

    def adopt_config(self, trainer: Any) -> list[tuple[Optimizer, str]]:
        """Resume this fit as if the run had used the current configuration from its start.

        The configuration is the schedule's arguments and the values from `configure_optimizers`.
        This is for population based training. Call it in `on_fit_start`. A schedule with
        `on_change="error"` still raises if its arguments have changed.

        Returns:
            Each optimizer and param-group key that the schedule sets. Don't set these yourself.
        """
        self._adopts_config = True
        keys = [] if self._is_over else keys_set_by(self.schedule, self._optimizer_of(trainer))
        return [(trainer.optimizers[self.optimizer], key) for key in keys]

    def state_dict(self) -> dict[str, Any]:
        return self._saved or {
            "version": _VERSION,
            "schedule": self.schedule.state_dict() if self._has_started else None,
            "configured": hyperparameters(self._configured),
            "measurements": None,
            "cut_epochs": self._cut_epochs,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_evaluating:
            check_version(state_dict, _VERSION)
            self._saved = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_evaluating = stage != "fit"
        if stage == "fit":
            compat.require_private_names(trainer)
            self._reset_fit_state()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Also load a state that another schedule class saved for this optimizer and value. It then
        # raises an error, where Lightning would skip it.
        claimed = {callback.state_key for callback in trainer.callbacks}
        for key, state in checkpoint["callbacks"].items():
            if str(key).startswith(self._key_prefix) and key not in claimed:
                self.load_state_dict(state)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["callbacks"][self.state_key]
        if self._has_trained and not self._is_over and compat.is_cut_short(trainer):
            state["cut_epochs"] = None
        if self._measurements:
            state["measurements"] = self._measurements.state(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        optimizer = self._optimizer_of(trainer)
        self._configured = hyperparameters(optimizer.param_groups)
        if not (trainer.ckpt_path and others.has_reloaded_groups(trainer, self)):
            self._base = BaseValues.of(optimizer, Slot.of(self.schedule.param))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning has restored the optimizer by now, and knows the loader's length.
        if self._is_over:
            return
        if Slot.of(self.schedule.param) == LR:
            others.refuse_native_scheduler(trainer, self._optimizer_of(trainer))
        saved = self._saved
        run = self._resume(trainer, saved) if saved and saved["schedule"] else self._begin(trainer)
        self._saved = None
        self._has_started = True
        if not pl_module.automatic_optimization:
            self._step_check = StepCheck(self.schedule)
        if run.spec.monitor is not None:
            self._measurements = MetricTracker(run.spec.monitor)
            if saved and saved["measurements"]:
                self._measurements.load(saved["measurements"])
        # A restore overwrites the optimizer's values, so step only once all schedules are restored.
        if all(each._has_started for each in _schedule_callbacks(trainer)):
            done = [each.step_with_saved_metric(engine) for each, engine in _trackers(trainer)]
            if all(done) and compat.is_epoch_complete(trainer):
                _catch_up(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        _catch_up(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._has_trained:  # A resume may skip a validation and both epoch hooks.
            self._count_cut_epochs(trainer)
            _catch_up(trainer)
            self._has_trained = True
        if self._measurements:
            self._measurements.begin_batch(trainer)
        if self._step_check:
            self._step_check.begin_batch()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._step_check and unwrap_optimizer(optimizer) is self._run.optimizer:
            self._step_check.has_tried = True

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._measurements:
            self._measurements.end_batch(trainer)
        if self._step_check:
            self._step_check.end_batch(trainer)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._measurements and not self._is_evaluating:
            self._measurements.is_validated = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # The sanity check comes before `on_train_start`, when there is no tracker yet.
        if self._measurements and not self._is_evaluating:
            self._measurements.step_with_logged_metric(self.schedule._engine, trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Don't count an epoch that `max_steps` cut short, because a longer run would continue it.
        is_complete = compat.is_epoch_complete(trainer)
        # Schedules that monitor a metric step first, whatever the order of the callbacks.
        for tracker, engine in _trackers(trainer):
            if is_complete and not trainer.enable_validation:
                tracker.step_with_logged_metric(engine, trainer)
            tracker.end_epoch()
        if is_complete and not self._is_over:
            self._count_cut_epochs(trainer)
            self._end_epochs(trainer, trainer.current_epoch + 1)
        elif compat.is_cut_short(trainer):
            self._cut_epochs = None

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.schedule.detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.schedule.detach()

    @property
    def _key_prefix(self) -> str:
        return f"schedcb.ScheduleCallback[{self.optimizer}, {Slot.of(self.schedule.param)}, "

    @property
    def _run(self) -> Run:
        return self.schedule._engine.attached

    @property
    def _is_over(self) -> bool:
        """Whether weight averaging has taken the learning rate over, in this fit or before it."""
        return bool(self._saved and self._saved.get("is_over"))

    def _reset_fit_state(self) -> None:
        self._saved = None
        self._measurements = None
        self._configured = []
        self._base = None
        self._step_check = None
        self._adopts_config = False
        self._has_started = False
        self._has_trained = False

    def _optimizer_of(self, trainer: Any) -> Optimizer:
        if self.optimizer >= len(trainer.optimizers):
            raise ValueError(
                f"The schedule is for optimizer={self.optimizer}, and the Trainer has "
                f"{len(trainer.optimizers)}. Optimizers are numbered from 0."
            )
        return unwrap_optimizer(trainer.optimizers[self.optimizer])

    def _begin(self, trainer: Any) -> Run:
        """Start without a state from a checkpoint."""
        engine = self.schedule._engine
        has_progress = trainer.global_step > 0 or trainer.current_epoch > 0
        is_second_fit = has_progress and engine.run and trainer.ckpt_path is None
        if is_second_fit and engine.loaded is None:
            return self._start(trainer, engine.state())
        self._cut_epochs = 0
        if engine.loaded is not None:
            run = self._start(trainer, engine.loaded)
            run.epochs = trainer.current_epoch
            return run
        run = self._start(trainer, None)
        return self._skip_ahead(trainer) if has_progress else run

    def _start(self, trainer: Any, state: State | None) -> Run:
        run_length = run_length_of(trainer, self.schedule._step_offset(state))
        return self.schedule._start(self._optimizer_of(trainer), run_length, state, self._base)

    def _skip_ahead(self, trainer: Any) -> Run:
        steps = trainer.global_step // len(trainer.optimizers)
        epochs = trainer.current_epoch
        warnings.warn(
            f"The run is resuming without a saved state for {self.state_key}. The schedule starts "
            f"as if it had followed {steps} steps and {epochs} epochs.",
            stacklevel=2,
        )
        initial = list(map(self._run.spec.slot.get, self._configured))
        return self.schedule._engine.skip_to(steps, epochs, initial)

    def _resume(self, trainer: Any, saved: dict[str, Any]) -> Run:
        state = checked_state(saved["schedule"])
        self._cut_epochs = saved.get("cut_epochs", 0)
        if self._adopts_config:
            return self._adopt(trainer, state, saved["configured"])
        slot = Slot.of(self.schedule.param)
        self._configured = hyperparameters(saved["configured"])  # The checkpoint's values hold.
        state.setdefault("base", record_from([slot.get(group) for group in self._configured]))
        run = self._start(trainer, state)
        for group, value in zip(self._configured, run.base["values"], strict=False):
            if value is not None:  # The scheduled value may be a new one.
                slot.put(group, value)
        return run

    def _adopt(self, trainer: Any, state: State, old: list[Group]) -> Run:
        schedule = self.schedule
        new = self._configured
        optimizer = self._optimizer_of(trainer)
        spec = schedule._scheduler_spec(run_length_of(trainer, schedule._step_offset(state)))
        on_change: OnChange = "error" if spec.on_change == "error" else "adopt"
        spec = replace(spec, on_change=on_change, base=self._base)
        initial_groups = reconfigured_groups(state, spec.slot, old, new)
        run = schedule._engine.start(spec, optimizer, state, initial_groups)
        reconfigure_tuple_elements(run, old, new)
        return run

    def _count_cut_epochs(self, trainer: Any) -> None:
        if self._cut_epochs is None and not self._is_over:
            self._cut_epochs = trainer.current_epoch - self._run.epochs

    def _end_epochs(self, trainer: Any, count: int) -> None:
        """Catch up to `count` epochs. Then hand over to weight averaging, if that has begun."""
        if self._cut_epochs is None:
            return
        run = self._run
        last = others.first_averaged_epoch(trainer) if run.spec.slot == LR else math.inf
        while run.epochs + self._cut_epochs < min(count, last):
            run.end_epoch()
        if count >= last:
            self._saved = self.state_dict() | {"is_over": True}
            self._measurements = None
            self._step_check = None
            self.schedule.detach()


def _schedule_callbacks(trainer: Any) -> list[LightningCallback]:
    callbacks = (each for each in trainer.callbacks if isinstance(each, LightningCallback))
    return [each for each in callbacks if not each._is_over]


def _trackers(trainer: Any) -> list[tuple[MetricTracker, Engine]]:
    callbacks = _schedule_callbacks(trainer)
    return [(each._measurements, each.schedule._engine) for each in callbacks if each._measurements]


def _catch_up(trainer: Any) -> None:
    """Take the steps that Lightning skipped on resume, in the order of an uninterrupted run."""
    for tracker, _ in _trackers(trainer):
        tracker.validate_if_pending(trainer, _schedule_callbacks(trainer))
    for callback in _schedule_callbacks(trainer):
        callback._end_epochs(trainer, trainer.current_epoch)
