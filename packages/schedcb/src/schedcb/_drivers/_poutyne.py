"""The hooks that let a schedule go into Poutyne's `Model.fit(callbacks=[...])`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb._core import BaseSchedule
from schedcb._engine import Engine, unwrap_optimizer
from schedcb._lengths import RunLength
from schedcb._plain import State
from schedcb._resume import VERSION
from schedcb._run import Run, runs_on
from schedcb._spec import SchedulerSpec


class PoutyneSchedule(BaseSchedule):
    """A schedule with Poutyne's callback methods. Poutyne does not require its own base class."""

    model: Any = None
    params: dict[str, Any] | None = None

    # Pickles hold the next two attributes, so keep their names and values.
    # Until a fit's first epoch begins: what the run started from, and its step count at that time.
    _origin: tuple[str, int] | None = None
    # Until a fit's first optimizer step: the run's step count when its first epoch began.
    _steps_before: int | None = None
    _is_resumed = False  # Whether this fit goes on from a state.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "model"}

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def set_model(self, model: Any) -> None:
        self.model = model

    def on_train_begin(self, logs: Mapping[str, Any]) -> None:
        engine = self._engine
        optimizer = unwrap_optimizer(self.model.optimizer)
        engine.detach()
        self._steps_before = None
        _detach_failed_fits(optimizer, self.params)
        if engine.loaded is None and engine.run and engine.run.optimizer is optimizer:
            origin = "earlier fit"  # The first epoch's number will show whether to continue it.
            engine.run.connect()
        else:
            origin = "nothing" if engine.loaded is None else "state"
            self._start_fit(optimizer, engine.loaded)
        _open_fits(optimizer)[engine] = self.params
        self._origin = origin, engine.attached.counted_steps()

    def on_epoch_begin(self, epoch_number: int, logs: Mapping[str, Any]) -> None:
        run = self._engine.attached
        if self._origin:
            (origin, steps) = self._origin
            self._origin = None
            if steps == run.counted_steps():  # They differ if a DelayCallback delayed this hook.
                run = self._go_to_epoch(run, origin, epoch_number - 1)
                self._steps_before = run.counted_steps()
        run.epochs = epoch_number - 1

    def on_train_batch_begin(self, batch_number: int, logs: Mapping[str, Any]) -> None:
        """Find out `batches_per_step`, which Poutyne tells no callback, from the first step."""
        if self._steps_before is None:
            return
        run = self._engine.attached
        assumed = run.spec.batches_per_step
        if run.counted_steps() > self._steps_before:
            self._steps_before = None
            if batch_number - 1 < assumed:
                self._refit(run, batch_number - 1)
        elif batch_number > assumed:  # The step may come after this batch.
            self._steps_before = self._refit(run, batch_number).counted_steps()

    def on_valid_end(self, logs: Mapping[str, Any]) -> None:
        """Keep the metric, as a callback that is listed earlier may save before `on_epoch_end`."""
        run = self._engine.run
        if run and run.is_connected and run.spec.monitor in logs:
            run.pending_metric = run.read_metric(logs)

    def on_epoch_end(self, epoch_number: int, logs: Mapping[str, Any]) -> None:
        self.end_epoch(logs)
        self._steps_before = None

    def on_train_end(self, logs: Mapping[str, Any]) -> None:
        engine = self._engine
        engine.detach()
        if engine.run:
            _open_fits(engine.run.optimizer).pop(engine, None)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. Steps are counted by hooks on the optimizer."""

    on_train_batch_end = _ignore
    on_backward_end = on_train_batch_end
    on_valid_begin = _ignore
    on_valid_batch_begin = on_valid_begin
    on_valid_batch_end = on_valid_begin
    on_test_begin = _ignore
    on_test_end = on_test_begin
    on_test_batch_begin = on_test_begin
    on_test_batch_end = on_test_begin
    on_predict_begin = _ignore
    on_predict_end = on_predict_begin
    on_predict_batch_begin = on_predict_begin
    on_predict_batch_end = on_predict_begin

    def _fit_spec(self, batches_per_step: int) -> SchedulerSpec:
        params = self.params or {}
        steps = math.ceil((params.get("steps") or 0) / batches_per_step)
        run_length = RunLength.of(None, params.get("epochs") or None, steps or None)
        return replace(self._scheduler_spec(run_length), batches_per_step=batches_per_step)

    def _start_fit(self, optimizer: Optimizer, saved: State | None) -> Run:
        self._is_resumed = saved is not None and "kind" in saved
        spec = self._fit_spec((saved or {}).get("batches_per_step", 1))
        return self._engine.start(spec, optimizer, saved)

    def _refit(self, run: Run, batches_per_step: int) -> Run:
        engine = self._engine
        spec = self._fit_spec(batches_per_step)
        if self._is_resumed or (not run.epochs and spec.has_lengths_of(run.spec)):
            return engine.start(spec, run.optimizer, engine.state())
        new = engine.start(spec, run.optimizer, {"version": VERSION})
        return engine.skip_to(spec.steps_in(run.epochs), run.epochs) if run.epochs else new

    def _go_to_epoch(self, run: Run, origin: str, ended: int) -> Run:
        if origin == "earlier fit":
            run = self._start_fit(run.optimizer, self._engine.state() if ended else None)
        elif origin == "nothing" and ended:
            if run.spec.run_length.steps_per_epoch is None and run.spec.interval == "step":
                raise ValueError(
                    f"The steps before initial_epoch={ended + 1} are not known. Load the "
                    "schedule's state, or pass steps_per_epoch= to fit."
                )
            return self._engine.skip_to(run.spec.steps_in(ended), ended)
        if run.epochs < ended and run.pending_metric is not None:
            run.step_with_metric(run.pending_metric)
            run.end_epoch()
        if run.epochs < ended and run.spec.monitor is not None:
            warnings.warn(
                f"The schedule has seen {run.spec.monitor} up to epoch {run.epochs}, and this "
                f"fit starts at epoch {ended + 1}. List the schedule before the callback that "
                "saves it.",
                stacklevel=2,
            )
        while run.epochs < ended:
            run.end_epoch()
        return run


def _open_fits(optimizer: Optimizer) -> dict[Engine, object]:
    """Map each engine in an unfinished fit to that fit's `params`, which identify the fit."""
    fits: dict[Engine, object] = vars(optimizer).setdefault("_schedcb_poutyne_fits", {})
    return fits


def _detach_failed_fits(optimizer: Optimizer, current: object) -> None:
    """Detach the schedules of earlier fits. Poutyne skips `on_train_end` when a fit raises."""
    fits = _open_fits(optimizer)
    for engine in [engine for engine, params in fits.items() if params is not current]:
        del fits[engine]
        if engine.run in runs_on(optimizer):
            engine.detach()
