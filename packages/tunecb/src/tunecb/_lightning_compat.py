"""Support for both of Lightning's namespaces, and every private Lightning name that tunecb uses.

A callback has no public way to choose the checkpoint that `fit` loads, to run after the module's
`on_train_epoch_end`, or to correct where the loops resume. Checked against Lightning 2.6.
"""

import functools
import importlib
import importlib.util
import traceback
from collections.abc import Callable, Iterator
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
        """Subclasses `Callback` from each installed namespace, so either Trainer accepts it."""


__all__ = ["CallbackBase"]

# Below the Trainer.
_PRIVATE_NAMES = (
    "_checkpoint_connector.resume_start",
    "_logger_connector.on_epoch_end",
    *(f"fit_loop.{name}" for name in ("run", "reset", "on_advance_start", "on_advance_end")),
    *(f"fit_loop.{name}" for name in ("epoch_progress", "on_iteration_done", "_restarting")),
    "fit_loop._data_fetcher",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.update_lr_schedulers",
)


def require_private_names(trainer: Any) -> None:
    for name in _PRIVATE_NAMES:
        *path, last = name.split(".")
        if last not in dir(functools.reduce(lambda x, part: getattr(x, part, None), path, trainer)):
            version = _library_of(trainer).__version__
            raise RuntimeError(
                f"tunecb needs Trainer.{name}, which Lightning {version} lacks. Upgrade tunecb, or "
                "use Lightning 2.6."
            )


def choose_checkpoint(trainer: Any, choose: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Make this `fit` load the path that `choose` yields, given the one that Lightning has chosen.

    Call it in `setup`, where setting `trainer.ckpt_path` is already too late.
    """

    def start(resume_start: Any, given: Any = None, weights_only: bool | None = None) -> None:
        with choose(given) as path:
            # Default to weights_only=False, because the run's own checkpoint can hold any object
            # in its hparams.
            resume_start(
                path, weights_only=weights_only if path is given and given else bool(weights_only)
            )

    patch_once(trainer._checkpoint_connector, "resume_start", start)


def asks_for_last(trainer: Any) -> bool:
    """Tell whether `fit` got `ckpt_path="last"`. Lightning resolves that before any hook runs."""
    code = _library_of(trainer).Trainer.fit.__code__
    calls = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return bool(next(calls, {}).get("ckpt_path") == "last")


def finders(trainer: Any) -> Iterator[tuple[Any, str, list[str]]]:
    """Yield each finder, its method that searches, and the attributes that it may set."""
    classes = _library_of(trainer).callbacks
    for each in trainer.callbacks:
        if isinstance(each, classes.LearningRateFinder) and not each._early_exit:
            names = [each._attr_name] if each._attr_name else ["lr", "learning_rate"]
            yield each, "lr_find", names if each._update_attr else []
        elif isinstance(each, classes.BatchSizeFinder) and not each._early_exit:
            yield each, "scale_batch_size", [each._batch_arg_name]


def get_attributes(trainer: Any, names: list[str]) -> dict[str, Any]:
    """Read from the module, its hyperparameters or its data module, as the finders do."""
    parsing = _library_of(trainer).utilities.parsing
    module = trainer.lightning_module
    known = (name for name in names if parsing.lightning_hasattr(module, name))
    return {name: parsing.lightning_getattr(module, name) for name in known}


def set_attributes(trainer: Any, values: dict[str, Any]) -> None:
    parsing = _library_of(trainer).utilities.parsing
    for name, value in values.items():
        parsing.lightning_setattr(trainer.lightning_module, name, value)
    # As after a finder, the loaders are built again.
    trainer.fit_loop._combined_loader = None
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def _library_of(trainer: Any) -> Any:
    return next(lib for lib in _LIBRARIES if isinstance(trainer, lib.Trainer))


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
    trainer: Any, *, on_restored: Callable[[], None], on_data_ready: Callable[[], None]
) -> None:
    """Make `fit` resume exactly where the checkpoint was saved. Call it in `on_fit_start`.

    Without this, Lightning loses the epoch's ReduceLROnPlateau step, skips an epoch that had just
    begun, and re-enters a finished epoch if the number of batches has changed.
    """
    fit = trainer.fit_loop

    def run(original: Callable[[], None]) -> None:
        on_restored()  # This can't run earlier, because the sanity check clears the metrics.
        original()

    def reset(original: Callable[[], None]) -> None:
        epochs = fit.epoch_progress.state_dict()
        original()
        fit.epoch_progress.load_state_dict(epochs)
        on_data_ready()
        # ckptio's ExactResume does the same and more, and only one of the two may.
        others = (getattr(each, "_resumes_loops", None) for each in trainer.callbacks)
        if not any(resumes(trainer) for resumes in others if resumes):
            patch_once(
                fit, "on_advance_start", lambda begin: _enter_first_epoch(fit, epochs, begin)
            )

    patch_once(fit, "run", run)
    patch_once(fit, "reset", reset)


def remove_patches(trainer: Any) -> None:
    """Remove the one-shot patches that were never called."""
    owners = trainer._checkpoint_connector, trainer._logger_connector, trainer.fit_loop
    remove_patches_of(*owners, *(finder for finder, _, _ in finders(trainer)))


def remove_patches_of(*owners: object) -> None:
    for owner in owners:
        for value in list(vars(owner).values()):
            if isinstance(value, _OneShotPatch):
                value.remove()


def _enter_first_epoch(fit: Any, epochs: dict[str, Any], begin: Callable[[], None]) -> None:
    """Resume the checkpoint's epoch. If its last batch has run, finish it and begin the next."""
    fit.epoch_progress.load_state_dict(epochs)
    counts = fit.epoch_progress.total
    loop = fit.epoch_loop
    if counts.started > counts.processed and not _is_after_last_batch(fit):
        begin()
        fit._restarting = False  # Otherwise this epoch's end skips the plateau schedulers.
        return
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


class _OneShotPatch:
    """Replaces a method for one call. `replacement` gets the original as its first argument.

    It keeps any patch that was there before it, and any that comes on top of it.
    """

    def __init__(self, owner: object, name: str, replacement: Callable[..., None]) -> None:
        self._owner = owner
        self._name = name
        self._replacement = replacement
        self._below = vars(owner).get(name)
        self._method = getattr(owner, name)
        self._is_spent = False

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._is_spent:
            self._method(*args, **kwargs)
        else:
            self.remove()
            self._replacement(self._method, *args, **kwargs)

    def remove(self) -> None:
        self._is_spent = True
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._below is not None:
                setattr(self._owner, self._name, self._below)


def patch_once(owner: object, name: str, replacement: Callable[..., None]) -> None:
    setattr(owner, name, _OneShotPatch(owner, name, replacement))
