"""Runs schedules under transformers' Trainer, through its public methods and callbacks."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from schedcb._base_values import BaseValues
from schedcb._core import BaseSchedule
from schedcb._engine import unwrap_optimizer
from schedcb._groups import LR, Slot
from schedcb._lengths import RunLength
from schedcb._resume import VERSION, check_version
from schedcb._run import Run

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "schedcb.transformers needs transformers and accelerate. Install the `transformers` extra "
        "of schedcb, or run `pip install transformers accelerate`."
    ) from error

_VERSION = 1


def add_schedule(trainer: Any, schedule: BaseSchedule) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"prepare_trainer takes a Trainer from transformers, not {type(trainer).__name__}."
        )
    if trainer.is_deepspeed_enabled:
        raise NotImplementedError(
            "DeepSpeed steps the optimizer itself, where a schedule can't follow it. Set the "
            "scheduler in DeepSpeed's own configuration."
        )
    if schedule.monitor is not None and trainer.args.eval_strategy == "no":
        raise ValueError(
            f"The schedule monitors {schedule.monitor!r}, and the Trainer never evaluates. Set "
            "eval_strategy in its arguments."
        )
    callbacks = trainer.callback_handler.callbacks
    driver = next((each for each in callbacks if isinstance(each, _Driver)), None)
    if not driver:
        # First, so that every other callback sees the new values.
        driver = _Driver(trainer)
        callbacks.insert(0, driver)
    driver.schedules[str(Slot.of(schedule.param))] = schedule


class _Scheduler:
    """What the Trainer takes for its scheduler. The schedules step themselves.

    Attributes:
        stock: The Trainer's own scheduler, which goes on if no schedule sets the learning rate.
        base: The values of each scheduled parameter, before a checkpoint overwrites them.
        loaded: A checkpoint's states by parameter, until training begins.
        used_rates: The rates of an optimizer step, until the Trainer has logged them.
    """

    def __init__(self, optimizer: Optimizer, schedules: Mapping[str, BaseSchedule], stock: Any):
        self.optimizer = optimizer
        self._schedules = schedules
        self.stock = stock
        slots = [Slot.of(each.param) for each in schedules.values()]
        self.base = {str(slot): BaseValues.of(optimizer, slot) for slot in slots}
        self.loaded: dict[str, Any] = {}
        self.used_rates: list[float] | None = None

    def step(self) -> None:
        self.used_rates = None
        if self.stock is not None:
            self.stock.step()

    def get_last_lr(self) -> list[float]:
        return self.used_rates or [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """These keys are stored in users' files."""
        return {
            "version": _VERSION,
            "schedules": {param: each.state_dict() for param, each in self._schedules.items()},
            "stock": None if self.stock is None else self.stock.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "schedules" in state:
            check_version(state, _VERSION)
            self.loaded = state["schedules"]
            state = state["stock"]
        if self.stock is not None and state is not None:
            self.stock.load_state_dict(state)


class _Driver(TrainerCallback):  # type: ignore[misc]
    """Starts the schedules, and tells them about epochs and evaluations."""

    def __init__(self, trainer: Any) -> None:
        self.schedules: dict[str, BaseSchedule] = {}
        self._trainer = trainer
        self._create_stock = trainer.create_scheduler
        # The one private name. It tells a user's scheduler from that of an earlier `train`.
        is_stock = getattr(trainer, "_created_lr_scheduler", False)
        self._given = None if is_stock else trainer.lr_scheduler
        self._has_trained = False  # Whether an evaluation is one that training has asked for.
        self._is_evaluation_due = False  # Whether a resume may have skipped one.
        self._measured: dict[str, int] = {}  # The step of each schedule's latest metric.
        self._unmatched: dict[str, Any] = {}  # The metrics of evaluations that lacked a monitor.
        trainer.create_scheduler = self.create_scheduler

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> _Scheduler:
        trainer = self._trainer
        stock = None
        optimizer = trainer.optimizer if optimizer is None else optimizer
        if str(LR) not in self.schedules:
            trainer.lr_scheduler = self._given
            self._create_stock(num_training_steps, optimizer)
            stock = trainer.lr_scheduler
            if hasattr(stock, "mode"):
                raise ValueError(
                    "The Trainer's own plateau scheduler can't run beside a schedule. Add "
                    "schedcb.ReduceLROnPlateau with a second call of prepare_trainer."
                )
        elif self._given is not None:
            raise ValueError(
                "The Trainer was given a scheduler in optimizers=, and a schedule for the learning "
                "rate too. Pass optimizers=(optimizer, None)."
            )
        scheduler = _Scheduler(optimizer, self.schedules, stock)
        trainer.lr_scheduler = scheduler
        return scheduler

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        scheduler = self._trainer.lr_scheduler
        optimizer = unwrap_optimizer(objects["optimizer"])
        if not isinstance(scheduler, _Scheduler):
            raise RuntimeError(
                f"The Trainer has set a {type(scheduler).__name__} of its own in place of the "
                "schedule. Let it call create_scheduler."
            )
        for param, schedule in self.schedules.items():
            schedule.detach()  # An earlier `train` may have failed.
            saved = scheduler.loaded.get(param) or schedule._engine.loaded
            total_steps = max(1, state.max_steps + schedule._step_offset(saved))
            length = _run_length(args, total_steps, objects["train_dataloader"])
            base = scheduler.base[param]
            schedule._start(optimizer, length, saved or {"version": VERSION}, base)
            if state.global_step and not saved:
                _skip_ahead(schedule, state)
            elif not saved and any(value is None for value in base.values):
                # After an earlier `train`, start from the initial value, as the Trainer's own does.
                schedule._engine.skip_to(0, 0)
        self._has_trained = False
        self._unmatched = {}
        self._measured = {
            param: entry["step"]
            for entry in state.log_history
            for param, schedule in self.schedules.items()
            if _metric_name(schedule, entry)
        }
        self._end_epochs(state)
        self._is_evaluation_due = (
            args.eval_strategy == "epoch"
            and bool(state.global_step)
            and float(state.epoch).is_integer()
        )

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._is_evaluation_due and self._waiting(state):
            # The Trainer skips the end of an epoch when it resumes from that epoch's last step.
            self._trainer.evaluate()
        self._is_evaluation_due = False
        self._require_monitors()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        scheduler = self._trainer.lr_scheduler
        scheduler.used_rates = None
        scheduler.used_rates = scheduler.get_last_lr()
        self._has_trained = True

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._end_epochs(state)  # Before the save, as a resume may skip `on_epoch_end`.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not control.should_training_stop:  # An epoch may be shorter than the Trainer expects.
            self._end_epochs(state, math.ceil(state.epoch))

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        # Leave out `eval_on_start`, and the end of an epoch that is cut short.
        is_extra = args.eval_strategy == "epoch" and control.should_training_stop
        if not state.global_step or (is_extra and not float(state.epoch).is_integer()):
            return
        if not (self._has_trained or self._is_evaluation_due):
            return
        for param, run in self._waiting(state).items():
            metrics = objects["metrics"]
            if name := _metric_name(self.schedules[param], metrics):
                run.step_with_metric(float(metrics[name]))
                self._measured[param] = state.global_step
            else:
                self._unmatched |= metrics

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._has_trained = False
        self._is_evaluation_due = False
        self._require_monitors()
        for schedule in self.schedules.values():
            schedule.detach()

    def _waiting(self, state: Any) -> dict[str, Run]:
        """Return the schedules that monitor a metric, and have not had one at this step."""
        return {
            param: schedule._engine.attached
            for param, schedule in self.schedules.items()
            if schedule.monitor is not None and self._measured.get(param) != state.global_step
        }

    def _require_monitors(self) -> None:
        """Raise if evaluations have run, and none has given a monitored metric."""
        for param, schedule in self.schedules.items() if self._unmatched else ():
            if schedule.monitor is not None and param not in self._measured:
                schedule._engine.attached.read_metric(self._unmatched)

    def _end_epochs(self, state: Any, count: int | None = None) -> None:
        for schedule in self.schedules.values():
            run = schedule._engine.attached
            while run.epochs < (int(state.epoch or 0) if count is None else count):
                run.end_epoch()


def _run_length(args: Any, total_steps: int, loader: Any) -> RunLength:
    try:
        per_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps)
    except TypeError:
        return RunLength(total_steps)
    return RunLength.of(total_steps, None, per_epoch)


def _metric_name(schedule: BaseSchedule, metrics: Mapping[str, Any]) -> str | None:
    """Find the monitor. "accuracy" means "eval_accuracy", and "val_loss" means "eval_loss"."""
    monitor = schedule.monitor
    if monitor is None:
        return None
    name = monitor if monitor.startswith("eval_") else f"eval_{monitor.removeprefix('val_')}"
    return name if name in metrics else None


def _skip_ahead(schedule: BaseSchedule, state: Any) -> None:
    steps = state.global_step
    epochs = int(state.epoch)
    warnings.warn(
        f"The run is resuming without a saved state for its {type(schedule).__name__}. The "
        f"schedule starts as if it had followed {steps} steps and {epochs} epochs.",
        stacklevel=2,
    )
    schedule._engine.skip_to(steps, epochs)
