"""Support for both of Lightning's namespaces, and its private names outside the loops.

A callback has no public way to choose the checkpoint that `fit` loads, or to keep a finder from
searching. Checked against Lightning 2.6.
"""

import functools
import importlib
import importlib.util
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tunecb._patches import patch_once, remove_patches_of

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

# Below the Trainer. Most are used in `_loops_compat`.
_PRIVATE_NAMES = (
    "_checkpoint_connector.resume_start",
    "_logger_connector.on_epoch_end",
    *(f"fit_loop.{name}" for name in ("run", "reset", "on_advance_start", "on_advance_end")),
    *(f"fit_loop.{name}" for name in ("epoch_progress", "on_iteration_done", "_restarting")),
    "fit_loop._data_fetcher",
    "fit_loop._combined_loader",
    "fit_loop._can_stop_early",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.val_loop._combined_loader",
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


def around_loading(trainer: Any, around: Callable[..., None]) -> None:
    """Send this fit's reading of its checkpoint to `around(load, path, weights_only)`.

    Call it in `setup`, where setting `trainer.ckpt_path` is already too late.
    """

    def start(load: Any, path: Any = None, weights_only: bool | None = None) -> None:
        around(load, path, weights_only)

    patch_once(trainer._checkpoint_connector, "resume_start", start)


def init_arguments(module: Any, hyperparameters: Any) -> dict[str, Any]:
    """Undo `save_hyperparameters`, which may have been given one argument that holds them all."""
    name = getattr(module, "_hparams_name", None)
    return dict(hyperparameters) if name in (None, "kwargs") else {name: hyperparameters}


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


def remove_patches(trainer: Any) -> None:
    """Remove the one-shot patches that were never called."""
    remove_patches_of(trainer._checkpoint_connector, trainer._logger_connector)
    remove_patches_of(trainer.fit_loop, trainer.fit_loop.epoch_loop)
    remove_patches_of(*(finder for finder, _, _ in finders(trainer)))
