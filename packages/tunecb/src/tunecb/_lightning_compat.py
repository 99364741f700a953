"""Both of Lightning's namespaces, and every private Lightning name that tunecb uses.

A callback has no public way to choose the checkpoint that `fit` loads, to run after the module's
`on_train_epoch_end`, or to correct where the loops go on. Checked against Lightning 2.6.
"""

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_LIBRARIES = [
    importlib.import_module(_MODULES[name]) for name in _MODULES if importlib.util.find_spec(name)
]
if not _LIBRARIES:
    raise ImportError("tunecb needs Lightning. Run `pip install lightning`.")

HOOKS = sorted({name for lib in _LIBRARIES for name in dir(lib.Callback) if name.startswith("on_")})
DEFAULT_PLUGINS = tuple(lib.plugins.TorchCheckpointIO for lib in _LIBRARIES)
ASYNC_PLUGINS = tuple(lib.plugins.AsyncCheckpointIO for lib in _LIBRARIES)

if TYPE_CHECKING:
    from lightning.pytorch import Callback as CallbackBase
else:

    class CallbackBase(*(lib.Callback for lib in _LIBRARIES)):
        """A callback that the Trainer of each installed namespace takes for its own."""


__all__ = ["CallbackBase"]


def load_by_default(trainer: Any, fetch: Callable[[], AbstractContextManager[str | None]]) -> None:
    """Have this `fit` load the path that `fetch` yields, unless it was given a `ckpt_path`.

    Call it in `setup`, where setting `trainer.ckpt_path` is already too late.
    """

    def start(resume_start: Any, given: Any = None, weights_only: bool | None = None) -> None:
        if given:
            resume_start(given, weights_only=weights_only)
            return
        with fetch() as path:
            # A run's own checkpoint holds whatever is in its hparams, such as NumPy's numbers.
            resume_start(path, weights_only=bool(weights_only))

    _divert(trainer._checkpoint_connector, "resume_start", start)


def after_epoch_end_hooks(trainer: Any, action: Callable[[], None]) -> None:
    """Put `action` off until the module, EarlyStopping and ModelCheckpoint have ended the epoch."""

    def end(on_epoch_end: Callable[[], None]) -> None:
        on_epoch_end()
        action()

    _divert(trainer._logger_connector, "on_epoch_end", end)


def coming_epoch_averages(trainer: Any) -> dict[str, Any]:
    """Return the training metrics that the end of this epoch will publish, if they are final."""
    if trainer.state.fn != "fit" or not _is_in_epoch_tail(trainer.fit_loop):
        return {}
    return dict(trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"])


def position(trainer: Any) -> list[int]:
    """Return the counts of finished epochs, and of finished batches in the latest epoch."""
    fit = trainer.fit_loop
    return [fit.epoch_progress.current.processed, fit.epoch_loop.batch_progress.current.processed]


def continue_loops(
    trainer: Any, *, on_restored: Callable[[], None], on_data_ready: Callable[[], None]
) -> None:
    """Have a resuming `fit` go on from the checkpoint's own place; call it in `on_fit_start`.

    Left alone, Lightning drops the epoch's plateau step, skips an epoch that had just begun, and
    enters a finished one again if the number of batches has changed.
    """
    fit = trainer.fit_loop

    def run(original: Callable[[], None]) -> None:
        on_restored()  # No earlier, since the sanity check clears the metrics.
        original()

    def reset(original: Callable[[], None]) -> None:
        epochs = fit.epoch_progress.state_dict()
        original()
        fit.epoch_progress.load_state_dict(epochs)
        on_data_ready()
        # ckptio's ExactResume, which does this and more, takes this place in `on_train_start`.
        _divert(fit, "on_advance_start", lambda begin: _enter_first_epoch(fit, epochs, begin))

    _divert(fit, "run", run)
    _divert(fit, "reset", reset)


def release(trainer: Any) -> None:
    """Undo each diversion that the run did not come to."""
    for owner in trainer._checkpoint_connector, trainer._logger_connector, trainer.fit_loop:
        for name, value in list(vars(owner).items()):
            if isinstance(value, _Diversion):
                delattr(owner, name)


def _enter_first_epoch(fit: Any, epochs: dict[str, Any], begin: Callable[[], None]) -> None:
    """Run what is left of the checkpoint's epoch after its last batch, and begin the next."""
    fit.epoch_progress.load_state_dict(epochs)
    counts, loop = fit.epoch_progress.total, fit.epoch_loop
    if counts.started > counts.processed and not _is_in_epoch_tail(fit):
        begin()
        fit._restarting = False  # Or the end of this epoch steps no plateau scheduler.
        return
    for each in fit, loop, loop.val_loop:
        each.on_iteration_done()  # They forget that they were restarted.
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
        raise StopIteration  # The fit loop's own signal to end.
    begin()


def _finish_last_batch(loop: Any, fetcher: Any) -> None:
    batches, checks = loop.batch_progress, loop.val_loop.batch_progress
    if batches.current.completed < batches.current.processed:
        batches.increment_completed()
    elif checks.is_last_batch and checks.current.completed == checks.current.ready:
        loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        loop._batches_that_stepped += 1
        return
    loop.on_advance_end(fetcher)  # Validates, if that is due.


def _is_in_epoch_tail(fit: Any) -> bool:
    """Tell whether the epoch has run its last batch, and has not yet come to its end."""
    epochs, batches = fit.epoch_progress.total, fit.epoch_loop.batch_progress.current
    return bool(
        epochs.started > epochs.processed
        and batches.ready == batches.processed
        and fit.epoch_loop._num_ready_batches_reached()
    )


class _Diversion:
    """Stands in for a method once, and hands the method itself to `replacement`."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., None]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._method = getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        vars(self._owner).pop(self._name, None)
        self._replacement(self._method, *args, **kwargs)


def _divert(owner: object, name: str, replacement: Callable[..., None]) -> None:
    setattr(owner, name, _Diversion(owner, name, replacement))
