"""The callbacks that report to Tune or Ray Train.

Pickles from 0.1.0 name this module, its classes and their attributes. Keep those names.
"""

import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from tunecb import _loops_compat, _refusals
from tunecb._checkpoints import save_and_report
from tunecb._ending import Place, is_last_report, place_of
from tunecb._hooks import TuneCallback
from tunecb._metrics import MetricNames, Selection, as_number
from tunecb._ray import Run, current_run
from tunecb._resume import Resumer
from tunecb._values import flag, whole_number

_T = TypeVar("_T")
_logger = logging.getLogger("tunecb")


@dataclasses.dataclass
class _Progress:
    """What a callback has done since `fit` began."""

    has_reached_hook: bool = False
    reports: int = 0
    has_diverged: bool = False
    place: Place = (0, 0)  # Of the latest report, or of the start of training.
    unsaved_report: dict[str, float] | None = None  # The latest, if its checkpoint was not due.


class TuneReportCheckpointCallback(TuneCallback):
    """Reports metrics and checkpoints from a Tune trial or a Ray Train worker, and resumes it.

    After PBT has changed the config, the restored optimizers and schedulers get the values that
    they would have if the run had started with the new config. Outside Ray, the callback does
    nothing.

    Args:
        metrics: What to report from `trainer.callback_metrics`: None for all, a name, a list of
            names, or a dict from Tune's name to Lightning's.
        filename: The name of the Lightning checkpoint inside Ray's checkpoint folder.
        save_checkpoints: Whether reports come with a checkpoint.
        on: The Lightning hook to report at, without its `on_`. A list or tuple gives several.
        resume: Continue a retried, unpaused or restored run from its last checkpoint. A
            `ckpt_path` is then only where the first attempt starts.
        checkpoint_every: Attach a checkpoint only to every Nth report, and to the last.
        stop_on_nan: A metric to watch, by Tune's name or Lightning's. When it is NaN or infinite,
            the callback reports without a checkpoint and ends the fit.

    Examples:
        >>> import lightning
        >>> report = TuneReportCheckpointCallback({"loss": "val_loss"}, stop_on_nan="loss")
        >>> trainer = lightning.Trainer(devices=1, callbacks=[report])
    """

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str | os.PathLike[str] = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
        *,
        resume: bool = True,
        checkpoint_every: int = 1,
        stop_on_nan: str | None = None,
    ) -> None:
        super().__init__(on)
        path = PurePath(filename)
        if path.anchor or not path.parts or ".." in path.parts:
            raise ValueError(f"filename={filename!r} must be a path inside the checkpoint folder.")
        checkpoint_every = whole_number("checkpoint_every", checkpoint_every)
        if checkpoint_every < 1:
            raise ValueError(f"checkpoint_every must be 1 or more, not {checkpoint_every}.")
        self._selection = Selection(metrics, stop_on_nan)
        self._filename = str(path)
        self._save_checkpoints = flag("save_checkpoints", save_checkpoints)
        self._resume = flag("resume", resume)
        self._checkpoint_every = checkpoint_every
        self._progress = _Progress()
        self._reporting_at: str | None = None
        self._was_sent_by_run = False

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {
            # A `ddp_spawn` child process has no other way to know that it belongs to a trial.
            "_was_sent_by_run": current_run() is not None,
            # Plain dicts replace these two objects, so that the pickle names no private class.
            "_selection_fields": vars(self._selection),
            "_progress_fields": vars(self._progress),
        }
        del state["_selection"], state["_progress"]
        return state

    # After unpickling, the two objects are rebuilt on first use. `__setstate__` can't do that,
    # because a subclass may define its own and not call ours. `__init__` and pickles from 0.1.0
    # set the attributes themselves, which overrides these properties.
    @functools.cached_property
    def _selection(self) -> Selection:
        return _from_fields(Selection, vars(self)["_selection_fields"])

    @functools.cached_property
    def _progress(self) -> _Progress:
        return _from_fields(_Progress, vars(self)["_progress_fields"])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        run = current_run()
        reporters = _reporters(trainer)
        self._reporting_at = None
        if run is not None or self._was_sent_by_run:
            _refusals.reject_subprocess_strategy(trainer, run)
        if stage == "fit":
            self._progress = _Progress()
            self._selection.reset()
        if reporters[:1] != [self]:
            return
        if run is None:
            _logger.info("This is no Tune trial or Ray Train worker, so nothing is reported.")
        elif stage == "fit":
            filenames = [
                each._filename for each in reporters if each._save_checkpoints and each._resume
            ]
            others = [
                c for c in trainer.callbacks if c not in reporters and not isinstance(c, Resumer)
            ]
            # The resumer goes first, to see the optimizers before any callback changes them. The
            # reporters go last, so that a checkpoint includes what the others did at the same hook.
            trainer.callbacks = [Resumer(run, trainer, filenames), *others, *reporters]

    def _dispatch_hook(self, hook: str, trainer: Any, pl_module: Any) -> None:
        if current_run() is None:
            return
        if hook == "on_train_start":
            self._progress.place = place_of(trainer)
            if self._needs_validation:
                _refusals.reject_fit_without_validation(trainer, self._on)
        if hook in self._on and not trainer.sanity_checking:
            report = functools.partial(self._report_at, hook, trainer, pl_module)
            if hook == "on_train_epoch_end":
                _loops_compat.after_epoch_end_hooks(trainer, report)
            else:
                report()
        if hook == "on_train_end":
            self._save_last_report(trainer)
        if hook == self._last_hook:
            self._check_reports_were_made(trainer)

    def _report_at(self, hook: str, trainer: Any, pl_module: Any) -> None:
        self._progress.has_reached_hook = True
        resumer = _resumer(trainer)
        should_skip = self._progress.has_diverged or (resumer and resumer.is_repeat(hook, trainer))
        if self._reporting_at or (should_skip and trainer.state.fn == "fit"):
            return
        # If Tune stops the trial, `_handle` raises and this stays set. That is on purpose: it
        # prevents another report at `on_exception`, which would block.
        self._reporting_at = hook
        self._handle(trainer, pl_module)
        self._reporting_at = None

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        run = None if trainer.sanity_checking else current_run()
        if run is None:
            return
        # Either all ranks report or none does, so every rank decides from rank 0's metrics.
        local = {name: as_number(value) for name, value in trainer.callback_metrics.items()}
        values = trainer.strategy.broadcast(local)
        has_diverged = self._selection.has_diverged(values)
        metrics = self._selection.select(values)
        resumer = _resumer(trainer)
        if metrics and not (resumer and resumer.is_rerun):
            may_save = self._save_checkpoints and not has_diverged
            self._report(run, trainer, metrics, may_save=may_save)
        if has_diverged and trainer.state.fn == "fit":
            self._progress.has_diverged = True
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = None
            trainer.fit_loop.epoch_loop.min_steps = None

    def _report(self, run: Run, trainer: Any, metrics: dict[str, float], *, may_save: bool) -> None:
        progress = self._progress
        progress.reports += 1
        is_due = may_save and self._is_checkpoint_due(trainer)
        progress.unsaved_report = metrics if may_save and not is_due else None
        if trainer.state.fn == "fit":
            progress.place = place_of(trainer)
        if is_due and not _has_broken_weights(trainer):
            self._save_and_report(run, trainer, metrics)
        else:
            run.report(metrics)

    def _is_checkpoint_due(self, trainer: Any) -> bool:
        progress = self._progress
        if trainer.state.fn != "fit":
            resumer = _resumer(trainer)
            return bool(resumer and resumer.has_unsaved_training and not progress.has_diverged)
        is_nth = progress.reports % self._checkpoint_every == 0
        # Ranks may differ on whether they are stopping, and all of them must save or none.
        return is_nth or bool(trainer.strategy.broadcast(is_last_report(trainer, progress.place)))

    def _save_last_report(self, trainer: Any) -> None:
        """Repeat the last report with a checkpoint, if early stopping has made it the last."""
        run = current_run()
        metrics = self._progress.unsaved_report
        _, step = self._progress.place
        if run and metrics and step == trainer.global_step and not _has_broken_weights(trainer):
            self._reporting_at = "on_train_end"
            self._save_and_report(run, trainer, metrics)
            self._reporting_at = None

    def _save_and_report(self, run: Run, trainer: Any, metrics: dict[str, float]) -> None:
        resumer = _resumer(trainer)
        if resumer is None:
            save_and_report(run, trainer, self._filename, metrics)
            return
        with resumer.reporting_at(self._reporting_at):
            save_and_report(run, trainer, self._filename, metrics)

    @property
    def _needs_validation(self) -> bool:
        return all(hook.startswith("on_validation") for hook in self._on)

    @property
    def _last_hook(self) -> str:
        """The hook at which to check that every requested metric has been reported."""
        for stage in "predict", "test":
            if any(hook.startswith(f"on_{stage}") for hook in self._on):
                return f"on_{stage}_end"
        return "on_fit_end"

    def _check_reports_were_made(self, trainer: Any) -> None:
        resumer = _resumer(trainer)
        earlier = resumer.earlier_metrics if resumer else None
        if self._progress.has_reached_hook:
            if not self._progress.has_diverged:
                self._selection.check_all_reported(earlier or (), trainer.callback_metrics)
        elif earlier is None and self._needs_validation:
            warnings.warn(
                "The fit ended before its first validation, so it has made no report. Lower the "
                "Trainer's val_check_interval, or pass on='train_epoch_end'.",
                stacklevel=2,
            )


class TuneReportCallback(TuneReportCheckpointCallback):
    """Deprecated: use `TuneReportCheckpointCallback(metrics, save_checkpoints=False, on=on)`."""

    def __init__(
        self, metrics: MetricNames = None, on: str | Sequence[str] = "validation_end"
    ) -> None:
        warnings.warn(
            "TuneReportCallback is deprecated. Use "
            "TuneReportCheckpointCallback(save_checkpoints=False).",
            DeprecationWarning,
            stacklevel=2,
        )
        super().__init__(metrics, save_checkpoints=False, on=on)


def _from_fields(cls: type[_T], fields: dict[str, Any]) -> _T:
    instance = object.__new__(cls)
    instance.__dict__ = fields  # Not a copy, so that `copy.copy` of a callback stays shallow.
    return instance


def _reporters(trainer: Any) -> list[TuneReportCheckpointCallback]:
    return [c for c in trainer.callbacks if isinstance(c, TuneReportCheckpointCallback)]


def _resumer(trainer: Any) -> Resumer | None:
    return next((c for c in trainer.callbacks if isinstance(c, Resumer)), None)


def _has_broken_weights(trainer: Any) -> bool:
    resumer = _resumer(trainer)
    is_broken = resumer is not None and resumer.has_broken_weights(trainer)
    if is_broken:
        _logger.info("The weights have gone NaN or infinite, so this report has no checkpoint.")
    return is_broken
