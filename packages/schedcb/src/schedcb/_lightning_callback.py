"""The driver for Lightning."""

import warnings
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb import _lightning_compat as compat
from schedcb._engine import checked, innermost
from schedcb._groups import Group, Slot, hyperparameters
from schedcb._lengths import Extent, whole_number
from schedcb._lightning_config import extent_of, keys_set_by, reconfigure_siblings, reconfigured
from schedcb._lightning_plateau import Measurements
from schedcb._resume import State, check_version
from schedcb._run import Run
from schedcb._schedule import Schedule

_VERSION = 1


class ScheduleCallback(compat.CallbackBase):
    """Runs a schedule under a Trainer, and keeps its state in the Trainer's checkpoints.

    The callback owns the scheduler, so `configure_optimizers` returns only optimizers.

    Args:
        schedule: What to run. One with a monitor steps after each validation, or after each epoch
            if there is no validation.
        optimizer: Which of the Trainer's optimizers it is for.
    """

    # What belongs to one call of `fit`.
    _saved: dict[str, Any] | None
    _configured: list[Group]  # The groups as `configure_optimizers` made them.
    _measurements: Measurements | None
    _adopts_config: bool
    _has_started: bool
    _has_trained: bool

    def __init__(self, schedule: Schedule, *, optimizer: int = 0) -> None:
        super().__init__()
        if not isinstance(schedule, Schedule):
            raise TypeError(
                f"ScheduleCallback takes a schedule from schedcb, such as StepLR(3), not "
                f"{schedule!r}."
            )
        self.schedule = schedule
        self.optimizer = whole_number("optimizer", optimizer, least=0)
        self._is_evaluating = False
        self._forget_fit()

    @property
    def state_key(self) -> str:
        return f"{self._key_prefix}{type(self.schedule).__name__}]"

    def adopt_config(self, trainer: Any) -> list[tuple[Optimizer, str]]:
        """Have this fit resume with the values that a run begun with its configuration would have.

        That is the schedule's arguments and the values from `configure_optimizers`. Call it in
        `on_fit_start`. It is for population based training, and `on_change="error"` still raises.

        Returns:
            Each optimizer and param-group key that the schedule sets, and the caller should not.
        """
        optimizer = self._optimizer_of(trainer)
        self._adopts_config = True
        return [(optimizer, key) for key in keys_set_by(self.schedule, optimizer)]

    def state_dict(self) -> dict[str, Any]:
        return self._saved or {
            "version": _VERSION,
            "schedule": self.schedule.state_dict() if self._has_started else None,
            "configured": hyperparameters(self._configured),
            "measurements": None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_evaluating:
            check_version(state_dict, _VERSION)
            self._saved = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_evaluating = stage != "fit"
        if stage == "fit":
            self._forget_fit()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # The state of another class for the same value is taken too, so that it can be refused.
        claimed = {callback.state_key for callback in trainer.callbacks}
        for key, state in checkpoint["callbacks"].items():
            if str(key).startswith(self._key_prefix) and key not in claimed:
                self.load_state_dict(state)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._measurements:
            state = checkpoint["callbacks"][self.state_key]
            state["measurements"] = self._measurements.state(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._configured = hyperparameters(self._optimizer_of(trainer).param_groups)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning has restored the optimizer by now, and knows the loader's length.
        saved = self._saved
        run = self._resume(trainer, saved) if saved and saved["schedule"] else self._begin(trainer)
        self._saved, self._has_started = None, True
        if run.recipe.monitor is not None:
            self._measurements = Measurements(
                self.schedule._engine, saved and saved["measurements"]
            )
        # Each restore sets the saved values, so nothing may step before the last one.
        if all(each._has_started for each in _schedules_of(trainer)):
            paid = [each.pay_known_debt() for each in _measurements_of(trainer)]
            if all(paid) and compat.has_trained_the_epoch(trainer):
                _catch_up(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        _catch_up(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._has_trained:  # A restart may skip a validation and both hooks of an epoch.
            _catch_up(trainer)
            self._has_trained = True
        if self._measurements:
            self._measurements.begin_batch()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._measurements and not self._is_evaluating:
            self._measurements.is_validated = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # The sanity check comes before `on_train_start`, so it finds no measurements.
        if self._measurements and not self._is_evaluating:
            self._measurements.measure(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        is_whole = compat.has_trained_the_epoch(trainer)  # Or a longer run would go on with it.
        for measurements in _measurements_of(trainer):  # Metrics come first, in any order of ours.
            if is_whole and not trainer.enable_validation:
                measurements.measure(trainer)
            measurements.end_epoch()
        if is_whole:
            self._end_epochs(trainer.current_epoch + 1)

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

    def _forget_fit(self) -> None:
        self._saved = self._measurements = None
        self._configured = []
        self._adopts_config = self._has_started = self._has_trained = False

    def _optimizer_of(self, trainer: Any) -> Optimizer:
        if self.optimizer >= len(trainer.optimizers):
            raise ValueError(
                f"The schedule is for optimizer={self.optimizer}, and the Trainer has "
                f"{len(trainer.optimizers)}. They count from 0."
            )
        return innermost(trainer.optimizers[self.optimizer])

    def _begin(self, trainer: Any) -> Run:
        """Start without a state from a checkpoint."""
        schedule, engine = self.schedule, self.schedule._engine
        optimizer, extent = self._optimizer_of(trainer), extent_of(trainer)
        is_under_way = trainer.global_step > 0 or trainer.current_epoch > 0
        if engine.loaded is not None:
            run = schedule._start(optimizer, extent, engine.loaded)
            run.epochs = trainer.current_epoch
            return run
        if is_under_way and engine.run and trainer.ckpt_path is None:  # Its second fit.
            return schedule._start(optimizer, extent, engine.state())
        run = schedule._start(optimizer, extent, None)
        return self._skip_ahead(trainer) if is_under_way else run

    def _skip_ahead(self, trainer: Any) -> Run:
        steps, epochs = trainer.global_step // len(trainer.optimizers), trainer.current_epoch
        warnings.warn(
            f"The run is under way, and has no state for {self.state_key}. The schedule starts as "
            f"if it had followed {steps} steps and {epochs} epochs.",
            stacklevel=2,
        )
        initial = list(map(self._run.recipe.slot.get, self._configured))
        return self.schedule._engine.skip_to(steps, epochs, initial)

    def _resume(self, trainer: Any, saved: dict[str, Any]) -> Run:
        schedule, state = self.schedule, checked(saved["schedule"])
        optimizer, extent = self._optimizer_of(trainer), extent_of(trainer)
        if self._adopts_config:
            return self._adopt(optimizer, extent, state, saved["configured"])
        self._configured = saved["configured"]  # The checkpoint has overruled the configuration.
        return schedule._start(optimizer, extent, state)

    def _adopt(self, optimizer: Optimizer, extent: Extent, state: State, old: list[Group]) -> Run:
        schedule, new = self.schedule, self._configured
        recipe = schedule._recipe(extent)
        if recipe.on_change == "warn":
            recipe = replace(recipe, on_change="adopt")
        fresh = reconfigured(state, recipe.slot, old, new)
        run = schedule._engine.start(recipe, optimizer, state, fresh)
        reconfigure_siblings(run, old, new)
        return run

    def _end_epochs(self, count: int) -> None:
        run = self._run
        while run.epochs < count:
            run.end_epoch()


def _schedules_of(trainer: Any) -> list[ScheduleCallback]:
    return [each for each in trainer.callbacks if isinstance(each, ScheduleCallback)]


def _measurements_of(trainer: Any) -> list[Measurements]:
    return [each._measurements for each in _schedules_of(trainer) if each._measurements]


def _catch_up(trainer: Any) -> None:
    """Do for all schedules what a restart has skipped, in the order of an unbroken run."""
    for measurements in _measurements_of(trainer):
        measurements.measure_debt(trainer, _schedules_of(trainer))
    for callback in _schedules_of(trainer):
        callback._end_epochs(trainer.current_epoch)
