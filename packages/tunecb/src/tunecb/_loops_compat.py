"""The private names of Lightning's loops. `_lightning_compat` checks that they exist.

A callback has no public way to run after the module's `on_train_epoch_end`, to learn where the
loops stand, or to correct where they resume. Checked against Lightning 2.6.
"""

import functools
from collections.abc import Callable
from typing import Any

from tunecb._patches import patch_once
from tunecb._torch_compat import has_persistent_workers_running


def after_epoch_end_hooks(trainer: Any, action: Callable[[], None]) -> None:
    """Run `action` after the epoch-end hooks of the module, EarlyStopping and ModelCheckpoint."""

    def end(on_epoch_end: Callable[[], None]) -> None:
        on_epoch_end()
        action()

    patch_once(trainer._logger_connector, "on_epoch_end", end)


def pending_epoch_metrics(trainer: Any) -> dict[str, Any]:
    """Return the training metrics that this epoch's end will log, or {} while batches remain."""
    if trainer.state.fn != "fit" or not _is_after_last_batch(trainer.fit_loop):
        return {}
    return dict(trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"])


def position(trainer: Any) -> list[int]:
    """Return the counts of finished epochs, and of finished batches in the latest epoch."""
    fit = trainer.fit_loop
    return [fit.epoch_progress.current.processed, fit.epoch_loop.batch_progress.current.processed]


def resume_loops(
    trainer: Any,
    *,
    on_restored: Callable[[], None],
    on_data_ready: Callable[[], None],
    on_continue: Callable[..., None],
) -> None:
    """Make `fit` resume exactly where the checkpoint was saved. Call it in `on_fit_start`.

    Without this, Lightning loses the epoch's ReduceLROnPlateau step, skips an epoch that had just
    begun, and re-enters a finished epoch if the number of batches has changed.
    `on_continue(is_mid_epoch=...)` is the last call before the work goes on.
    """
    fit = trainer.fit_loop
    has_work = False

    def run(original: Callable[[], None]) -> None:
        on_restored()  # This can't run earlier, because the sanity check clears the metrics.
        original()
        if not has_work:  # What follows this fit, such as another, must still continue.
            on_continue(is_mid_epoch=False)

    def reset(original: Callable[[], None]) -> None:
        nonlocal has_work
        has_work = True
        epochs = fit.epoch_progress.state_dict()
        original()
        fit.epoch_progress.load_state_dict(epochs)
        on_data_ready()
        # ckptio's ExactResume does the same and more, and only one of the two may.
        others = (getattr(each, "_resumes_loops", None) for each in trainer.callbacks)
        if not any(resumes(trainer) for resumes in others if resumes):
            enter = functools.partial(_enter_first_epoch, fit, epochs, on_continue)
            patch_once(fit, "on_advance_start", enter)

    patch_once(fit, "run", run)
    patch_once(fit, "reset", reset)


def epochs_trained(trainer: Any) -> float:
    """Return the number of epochs that have been trained, with the fraction of the current one."""
    fit = trainer.fit_loop
    epochs = fit.epoch_progress.current
    if epochs.started == epochs.processed or _is_after_last_batch(fit):
        return float(epochs.started)
    batches = fit.epoch_loop.batch_progress.current.processed
    return float(epochs.processed + batches / trainer.num_training_batches)


def is_stopping(trainer: Any) -> bool:
    return bool(trainer.should_stop and trainer.fit_loop._can_stop_early)


def training_loaders(trainer: Any) -> list[Any]:
    return _loaders_of(trainer.fit_loop)


def before_loaders_start(trainer: Any, action: Callable[[], None]) -> None:
    """Run `action` after this epoch's start hooks, right before its order is drawn."""

    def start(on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        action()
        on_run_start(fetcher)

    patch_once(trainer.fit_loop.epoch_loop, "on_run_start", start)


def loader_history(trainer: Any) -> dict[str, Any]:
    """Return what decides when loaders are next built or started, which draws random numbers."""
    validation = _loaders_of(trainer.fit_loop.epoch_loop.val_loop)
    return {
        "built_in_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
        "validation_workers": any(map(has_persistent_workers_running, validation)),
    }


def restore_loader_history(trainer: Any, history: dict[str, Any]) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = history["built_in_epoch"]
    if history["validation_workers"]:  # They draw their seed once, and the old run already has.
        loop = trainer.fit_loop.epoch_loop.val_loop
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        for loader in _loaders_of(loop):
            iter(loader)


def skip_trained_batches(trainer: Any) -> None:
    """Start the epoch's order again, and read past the batches that have been trained."""
    if any(hasattr(each, "load_state_dict") for each in training_loaders(trainer)):
        return  # Lightning has restored such a loader's place.
    fetcher = trainer.fit_loop._data_fetcher
    if trainer.current_epoch > 0:  # The first epoch uses the iterator from the fit's start.
        iter(fetcher)
    fetched = fetcher.fetched
    trained = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    # With a larger batch size, the epoch may have become shorter than what has been trained.
    for _ in range(min(trained, trainer.num_training_batches - 1)):
        next(fetcher, None)
    fetcher.fetched = fetched  # Lightning adds the trained batches itself.


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _enter_first_epoch(
    fit: Any, epochs: dict[str, Any], on_continue: Callable[..., None], begin: Callable[[], None]
) -> None:
    """Resume the checkpoint's epoch. If its last batch has run, finish it and begin the next."""
    fit.epoch_progress.load_state_dict(epochs)
    counts = fit.epoch_progress.total
    loop = fit.epoch_loop
    if counts.started > counts.processed and not _is_after_last_batch(fit):
        begin()
        fit._restarting = False  # Otherwise this epoch's end skips the plateau schedulers.

        def start_loaders(on_run_start: Callable[[Any], None], fetcher: Any) -> None:
            on_continue(is_mid_epoch=True)
            on_run_start(fetcher)

        patch_once(loop, "on_run_start", start_loaders)
        return
    on_continue(is_mid_epoch=False)
    for each in fit, loop, loop.val_loop:
        each.on_iteration_done()  # This clears the loop's restart flags.
    if counts.started > counts.processed:
        _finish_last_batch(loop, fit._data_fetcher)
        fit.on_advance_end()
    elif counts.processed > counts.completed:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit.epoch_progress.increment_completed()
    else:
        for tracker in counts, fit.epoch_progress.current:
            tracker.ready = tracker.started
    if fit.done:
        raise StopIteration  # The fit loop catches this and ends.
    begin()


def _finish_last_batch(loop: Any, fetcher: Any) -> None:
    batches = loop.batch_progress
    checks = loop.val_loop.batch_progress
    if batches.current.completed < batches.current.processed:
        batches.increment_completed()
    elif checks.is_last_batch and checks.current.completed == checks.current.ready:
        loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        loop._batches_that_stepped += 1
        return
    loop.on_advance_end(fetcher)  # Validates, if that is due.


def _is_after_last_batch(fit: Any) -> bool:
    """Tell whether the epoch has run its last batch, but has not ended yet."""
    epochs = fit.epoch_progress.total
    batches = fit.epoch_loop.batch_progress.current
    return bool(
        epochs.started > epochs.processed
        and batches.ready == batches.processed
        and fit.epoch_loop._num_ready_batches_reached()
    )
