"""Both of Lightning's namespaces, and every private Lightning name that ckptio uses.

Lightning has no public way to learn where in its loops a checkpoint was taken, nor to continue from
exactly there: its own restart skips a due validation, epoch-end hooks and plateau steps, and starts
the loader before a callback can restore the random state. Checked against Lightning 2.6.
"""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ckptio._training.stateful_loader import start_iterator

_NAMESPACES = [
    importlib.import_module(module)
    for package, module in [("lightning", "lightning.pytorch"), ("pytorch_lightning",) * 2]
    if importlib.util.find_spec(package)
]
if not _NAMESPACES:
    raise ImportError(
        "ckptio.lightning needs Lightning. Install the `lightning` extra of ckptio, or run "
        "`pip install lightning`."
    )

if TYPE_CHECKING:
    from lightning.pytorch import Callback as CallbackBase
    from lightning.pytorch.plugins import CheckpointIO as CheckpointIOBase
else:
    # A Trainer accepts only its own namespace's classes, so ours derive from each one installed.
    class CallbackBase(*(namespace.Callback for namespace in _NAMESPACES)):
        """A callback for the Trainers of every namespace."""

    class CheckpointIOBase(*(namespace.plugins.CheckpointIO for namespace in _NAMESPACES)):
        """A checkpoint plugin for the Trainers of every namespace."""


__all__ = ["CallbackBase", "CheckpointIOBase"]

# Where in `fit` a checkpoint was taken, named after the last event. Checkpoints store these.
BATCH_END, VALIDATION_END, BETWEEN_BATCHES = "batch_end", "validation_end", "between_batches"
EPOCH_END, BETWEEN_EPOCHS, ELSEWHERE = "epoch_end", "between_epochs", "elsewhere"
MID_EPOCH = (BATCH_END, VALIDATION_END, BETWEEN_BATCHES)


def calling_model_checkpoint() -> tuple[Any, list[Any]]:
    """Return the ModelCheckpoint that is saving, and every one that its Trainer has.

    Lightning does not tell a plugin who calls it, so this searches the call stack.
    """
    classes = tuple(namespace.callbacks.ModelCheckpoint for namespace in _NAMESPACES)
    for names in _locals_of_calls("_save_checkpoint"):
        caller, trainer = names.get("self"), names.get("trainer")
        if isinstance(caller, classes) and trainer is not None:
            return caller, [each for each in trainer.callbacks if isinstance(each, classes)]
    return None, []


def hooks_lost_to_a_resume(module: object, stage: str) -> list[str]:
    """Return the module's own hooks that follow a save from here, and that a resume won't call."""
    # Callbacks come before the module, except for the monitoring ones at the end of an epoch.
    call = next(_locals_of_calls("_call_callback_hooks"), {})
    running = None if call.get("monitoring_callbacks") else call.get("hook_name")
    hooks = {BATCH_END: ["on_train_batch_end"], VALIDATION_END: ["on_validation_end"]}.get(
        stage, []
    )
    if (stage, running) in {
        (EPOCH_END, "on_train_epoch_end"),
        (VALIDATION_END, "on_validation_epoch_end"),
    }:
        hooks.insert(0, str(running))
    bases = [namespace.LightningModule for namespace in _NAMESPACES]
    return [h for h in hooks if getattr(type(module), h) not in [getattr(b, h) for b in bases]]


def wrapped_sampler(sampler: object) -> object:
    """Return the user's sampler inside the wrapper that Lightning adds under DDP, or None."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


class Loops:
    """The loops of a Trainer that is fitting."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop

    @property
    def loaders(self) -> list[Any]:
        combined = self._fit._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def has_batches_left(self) -> bool:
        return not self._epoch._num_ready_batches_reached()

    @property
    def is_cut_short(self) -> bool:
        """Whether training is stopping in the middle of an epoch."""
        trainer = self._trainer
        at_limit = trainer.global_step == trainer.max_steps
        return self.has_batches_left and (
            at_limit or bool(self._fit._can_stop_early and trainer.should_stop)
        )

    @property
    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    @property
    def epoch_averages(self) -> set[str]:
        """The training metrics that Lightning sums up over the epoch, and does not save."""
        return {
            metric.meta.name for metric in self._epoch._results.values() if metric.meta.on_epoch
        }

    def position(self) -> dict[str, Any]:
        epochs = self._fit.epoch_progress.state_dict()
        stage = self._stage()
        if stage in (EPOCH_END, BETWEEN_EPOCHS) and self.is_cut_short:
            # Lightning counts an epoch that a limit has cut short as done; a longer run would not.
            stage = BETWEEN_BATCHES
            for counts in epochs.values():
                counts["processed"] = counts["completed"] = counts["started"] - 1
        return {"stage": stage, "epochs": epochs, "reloaded": self._fit._last_train_dl_reload_epoch}

    def rewind(self, position: dict[str, Any]) -> None:
        """Undo Lightning's guess of the position; call it in `on_train_start`."""
        self._fit.epoch_progress.load_state_dict(position["epochs"])
        self._fit._last_train_dl_reload_epoch = position["reloaded"]
        for callback in self._trainer.checkpoint_callbacks:
            # Mark the step as saved, so that ModelCheckpoint does not save it again while gradients
            # are accumulated.
            if getattr(callback, "_every_n_train_steps", 0) and callback.monitor is None:
                callback._last_global_step_saved = self._trainer.global_step

    def continue_at(
        self, stage: str, loader_states: list[Any], restore: Callable[[], None]
    ) -> None:
        """Have the loops go on from `stage`, calling `restore` once nothing will disturb it."""

        def start_next_epoch(begin_epoch: Callable[[], None]) -> None:
            self._forget_restart()
            self._load_loaders(loader_states, for_new_epoch=True)
            restore()
            if stage == EPOCH_END:
                self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                self._fit.epoch_progress.increment_completed()
            begin_epoch()

        def reenter_epoch(begin_epoch: Callable[[], None]) -> None:
            self._fit.restarting = True
            self._fit.update_restart_stage()  # So that on_train_epoch_start does not run twice.
            begin_epoch()
            _intercept_once(self._epoch, "reset", lambda reset: None)
            _intercept_once(self._epoch, "on_run_start", finish_batch)

        def finish_batch(on_run_start: Callable[[Any], None], fetcher: Any) -> None:
            self._load_loaders(loader_states, for_new_epoch=False)
            iter(fetcher)  # Again, now that the samplers know the epoch.
            on_run_start(fetcher)
            self._forget_restart()
            restore()
            if stage == BATCH_END:
                self._epoch.batch_progress.increment_completed()
                self._epoch.on_advance_end(fetcher)  # Validates, if that is due.
            elif stage == VALIDATION_END:
                self._epoch.update_lr_schedulers("step", update_plateau_schedulers=True)
                self._epoch._batches_that_stepped += not self.is_accumulating

        resume = reenter_epoch if stage in MID_EPOCH else start_next_epoch
        _intercept_once(self._fit, "on_advance_start", resume)

    def release(self) -> None:
        """Remove the patches of `continue_at`, in case the loops never reached them."""
        vars(self._fit).pop("on_advance_start", None)
        for name in "reset", "on_run_start":
            vars(self._epoch).pop(name, None)

    def _stage(self) -> str:
        epochs, batches = self._fit.epoch_progress.total, self._epoch.batch_progress.total
        if (
            epochs.started == 0
            or epochs.ready > epochs.started
            or batches.ready > batches.processed
        ):
            return ELSEWHERE
        if epochs.started == epochs.processed:
            return EPOCH_END if epochs.processed > epochs.completed else BETWEEN_EPOCHS
        if batches.processed > batches.completed:
            return BATCH_END
        if not self._trainer.validating:
            return BETWEEN_BATCHES
        progress = self._epoch.val_loop.batch_progress
        is_over = progress.is_last_batch and progress.current.ready == progress.current.completed
        return VALIDATION_END if is_over else ELSEWHERE

    def _forget_restart(self) -> None:
        for loop in self._fit, self._epoch, self._epoch.val_loop:
            loop.on_iteration_done()

    def _load_loaders(self, states: list[Any], *, for_new_epoch: bool) -> None:
        for loader, state in zip(self.loaders, states, strict=False):
            if state is not None and hasattr(loader, "load_state_dict"):
                loader.load_state_dict(state)
                if for_new_epoch and isinstance(loader, DataLoader):
                    # Lightning stops before a loader's end, so the state is of the old epoch's
                    # empty remainder. Use that up, and the next `iter` starts a new epoch.
                    start_iterator(loader)
                    iter(loader)


def _locals_of_calls(function_name: str) -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == function_name:
            yield frame.f_locals


def _intercept_once(loop: Any, name: str, replacement: Callable[..., None]) -> None:
    """Send the next call of a method to `replacement`, with the method as its first argument."""

    def once(*args: Any) -> None:
        delattr(loop, name)
        replacement(getattr(loop, name), *args)

    setattr(loop, name, once)
