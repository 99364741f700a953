"""The private names of Lightning's loops. `compat` checks that they exist.

Lightning has no public way to learn where in its loops a checkpoint was taken, nor to continue from
exactly there: its own restart skips a due validation, epoch-end hooks and plateau steps, and starts
the loader before a callback can restore the random state.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._integrations.lightning import compat
from ckptio._loader import layout
from ckptio._state.foreign.torchdata_compat import start_iterator

# Where in `fit` a checkpoint was taken, named after the last event. Checkpoints store these.
BATCH_END = "batch_end"
VALIDATION_END = "validation_end"
BETWEEN_BATCHES = "between_batches"
EPOCH_END = "epoch_end"
BETWEEN_EPOCHS = "between_epochs"
ELSEWHERE = "elsewhere"
MID_EPOCH = (BATCH_END, VALIDATION_END, BETWEEN_BATCHES)
_LOG_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "enable_graph", "add_dataloader_idx"


class Loops:
    """The loops of a Trainer that is fitting."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._patches = ExitStack()

    @property
    def loaders(self) -> list[Any]:
        combined = self._fit._combined_loader
        return [] if combined is None else list(combined.flattened)

    @loaders.setter
    def loaders(self, loaders: list[Any]) -> None:
        if self._fit._combined_loader is not None:
            self._fit._combined_loader.flattened = loaders

    @property
    def lacks_length(self) -> bool:
        return any(layout.length(each) is None for each in self.loaders)

    def before_first_iteration(self, around: Callable[..., None]) -> AbstractContextManager[None]:
        """Wrap the last thing that Lightning does to new loaders before it iterates over them."""
        return compat.wrapped(self._fit, "_load_combined_loader_states", around)

    @property
    def has_fetched_ahead(self) -> bool:
        """Whether Lightning has asked for the next batch already, as for a loader of no length."""
        return self._fit._data_fetcher is not None and self._fit._data_fetcher.length is None

    @property
    def training_modes(self) -> dict[str, bool]:
        """Each submodule's mode, by name, as it is outside a validation."""
        modes = {
            name: each.training for name, each in self._trainer.lightning_module.named_modules()
        }
        return modes | (self._epoch.val_loop._module_mode.mode if self._trainer.validating else {})

    @property
    def has_had_last_batch(self) -> bool:
        """It also holds for a checkpoint whose loader had another length."""
        return bool(self._epoch.batch_progress.is_last_batch)

    @property
    def is_cut_short(self) -> bool:
        """Whether training is stopping in the middle of an epoch."""
        trainer = self._trainer
        at_limit = trainer.global_step == trainer.max_steps
        is_stopping = at_limit or bool(self._fit._can_stop_early and trainer.should_stop)
        return is_stopping and not self._epoch._num_ready_batches_reached()

    @property
    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    def averages(self) -> list[dict[str, Any]]:
        """Return the sums of the training metrics over the epoch, which Lightning does not save."""
        return [
            {
                "options": {name: getattr(each.meta, name) for name in _LOG_OPTIONS},
                "reduce": each.meta.reduce_fx.__name__,
                "sync": [each.meta.sync.should, each.meta.sync.rank_zero_only],
                "sums": {name: getattr(each, name).detach().cpu() for name in each._defaults},
            }
            for each in self._epoch._results.values()
            if each.meta.on_epoch and each.is_tensor and not each.has_reset
            if each.meta.sync.group is None
        ]

    def restore_averages(self, averages: list[dict[str, Any]]) -> None:
        results = self._epoch._results
        strategy = self._trainer.strategy
        if averages:  # Or the next batch would count as the epoch's first, and reset them.
            self._trainer._logger_connector._first_loop_iter = False
        for saved in averages:
            options = saved["options"]
            should_sync, rank_zero_only = saved["sync"]
            results.log(
                **options,
                value=torch.zeros((), device=strategy.root_device),
                reduce_fx=getattr(torch, saved["reduce"]),
                sync_dist_fn=strategy.reduce,
                batch_size=1,
                rank_zero_only=rank_zero_only,
            )
            metric = results[f"{options['fx']}.{options['name']}"]
            metric.meta.sync.should = should_sync  # Only now, as other ranks may not have it.
            metric._forward_cache = None
            for name, value in saved["sums"].items():
                setattr(metric, name, value.to(strategy.root_device))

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

    def leave_batches(self, count: int) -> None:
        """Renumber this epoch's batches, so that it ends and validates after `count` more."""
        if self.lacks_length:
            return
        done = self._trainer.num_training_batches
        if count:  # `limit_train_batches` may end the epoch before the loader does.
            done = min(len(self.loaders[0]) - count, done - 1)
        progress = self._epoch.batch_progress
        shift = done - progress.current.ready
        counts = progress.current.state_dict()
        progress.current.load_state_dict({name: each + shift for name, each in counts.items()})
        if done == 0 and progress.current.completed < done:  # Its validation check is to come.
            self._epoch._skip_next_val = True  # Or any interval would divide 0 batches.
        if not (count or progress.is_last_batch):  # `drop_last` has left no batch after all.
            progress.is_last_batch = True
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def stop_at(self, position: dict[str, Any]) -> bool:
        """End the fit where it was saved, unless `min_epochs` or `min_steps` keep it going."""
        self._trainer.should_stop = self._fit._can_stop_early
        if self._trainer.should_stop:
            self.rewind(position)
            if position["stage"] == EPOCH_END:
                self._fit.epoch_progress.increment_completed()
        return bool(self._trainer.should_stop)

    def continue_at(
        self,
        stage: str,
        loader_states: list[Any],
        prepare: Callable[[], None],
        restore: Callable[[], None],
    ) -> None:
        """Have the loops go on from `stage`.

        `prepare` is called before the loaders start, and `restore` once nothing will disturb it.
        """

        def start_next_epoch(begin_epoch: Callable[[], None]) -> None:
            self._forget_restart()
            prepare()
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
            self._replace_next_call(self._epoch, "reset", lambda reset: None)
            self._replace_next_call(self._epoch, "on_run_start", finish_batch)

        def finish_batch(on_run_start: Callable[[Any], None], fetcher: Any) -> None:
            prepare()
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
        self._replace_next_call(self._fit, "on_advance_start", resume)

    def release(self) -> None:
        """Remove the patches of `continue_at`, in case the loops never reached them."""
        self._patches.close()

    def _replace_next_call(self, loop: Any, name: str, replacement: Callable[..., None]) -> None:
        """Send one call of a method to `replacement`, with the method as its first argument."""
        pending = [replacement]
        patch = self._patches.enter_context(ExitStack())
        patch.callback(pending.clear)

        def around(method: Callable[..., None], *args: Any) -> None:
            if pending:
                patch.close()
                replacement(method, *args)
            else:  # Another library's patch lies on top of this one, and still calls it.
                method(*args)

        patch.enter_context(compat.wrapped(loop, name, around))

    def _stage(self) -> str:
        epochs = self._fit.epoch_progress.total
        batches = self._epoch.batch_progress.total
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
