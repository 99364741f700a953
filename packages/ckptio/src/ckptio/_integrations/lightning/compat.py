"""Both of Lightning's namespaces, and the private names that ckptio uses outside its loops.

They were checked against Lightning 2.6.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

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

META_FILE = "meta.pt"  # In a sharded checkpoint, all but the model and the optimizers.
_LIBRARIES = {"lightning", "pytorch_lightning", "ckptio", "schedcb", "tunecb"}
# The methods through which a ModelCheckpoint saves, each with the attribute that names the file
# which it would replace.
SAVING_METHODS = {
    "_save_topk_checkpoint": "best_model_path",
    "_save_last_checkpoint": "last_model_path",
}
# Below the Trainer's `fit_loop`.
_PRIVATE_NAMES = (
    "_combined_loader",
    "_can_stop_early",
    "_load_combined_loader_states",
    "_last_train_dl_reload_epoch",
    "_data_fetcher",
    "epoch_progress",
    "on_advance_start",
    "on_iteration_done",
    "update_restart_stage",
    "epoch_loop._num_ready_batches_reached",
    "epoch_loop._should_accumulate",
    "epoch_loop._results",
    "epoch_loop._skip_next_val",
    "epoch_loop._batches_that_stepped",
    "epoch_loop.batch_progress",
    "epoch_loop.reset",
    "epoch_loop.on_run_start",
    "epoch_loop.on_advance_end",
    "epoch_loop.update_lr_schedulers",
    "epoch_loop.val_loop._module_mode",
    "trainer._logger_connector._first_loop_iter",
)


def require_private_names(trainer: Any) -> None:
    for name in _PRIVATE_NAMES:
        *path, last = name.split(".")
        owner = functools.reduce(lambda x, part: getattr(x, part, None), path, trainer.fit_loop)
        if last not in dir(owner):
            version = sys.modules[type(trainer.fit_loop).__module__.partition(".")[0]].__version__
            raise RuntimeError(
                f"ExactResume needs fit_loop.{name}, which Lightning {version} lacks. Upgrade "
                "ckptio, or use Lightning 2.6."
            )


def around_saves(save: Callable[..., None]) -> None:
    """Send each `Trainer.save_checkpoint` to `save`. A plugin has no other way to its Trainer."""
    for namespace in _NAMESPACES:
        _wrap_for_good(namespace.Trainer, "save_checkpoint", save)


def around_sharded_strategies(save: Callable[..., None], load: Callable[..., Any]) -> None:
    """Send these strategies' saves and loads to the two functions."""
    for strategies in (namespace.strategies for namespace in _NAMESPACES):
        for cls in strategies.ModelParallelStrategy, strategies.FSDPStrategy:
            _wrap_for_good(cls, "save_checkpoint", save)
            _wrap_for_good(cls, "load_checkpoint", load)


def _wrap_for_good(cls: type, name: str, around: Callable[..., Any]) -> None:
    """As `wrapped`, for all objects of a class. A second call changes nothing."""
    original = getattr(cls, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if not hasattr(original, "_ckptio"):
        vars(method)["_ckptio"] = True  # A later `functools.wraps` keeps it.
        setattr(cls, name, method)


def saves_shards(strategy: Any) -> bool:
    is_fsdp = vars(strategy).get("_state_dict_type") == "sharded"
    return is_fsdp or bool(vars(strategy).get("_save_distributed_checkpoint"))


def take_shards(strategy: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Take the sharded parts out of a checkpoint, under the names that the strategy reads."""
    model = "model" if "_state_dict_type" in vars(strategy) else "state_dict"
    optimizers = enumerate(checkpoint.pop("optimizer_states", []))
    return {model: checkpoint.pop("state_dict")} | {f"optimizer_{n}": s for n, s in optimizers}


def callbacks_of(trainer: Any, kind: str) -> list[Any]:
    """Return the callbacks of one of Lightning's classes, such as "EarlyStopping"."""
    classes = tuple(getattr(namespace.callbacks, kind) for namespace in _NAMESPACES)
    return [each for each in trainer.callbacks if isinstance(each, classes)]


def reads_after_saving(callback: Any, trainer: Any) -> bool:
    """Tell whether a logger, or a ModelCheckpoint's subclass, may read the file it has saved."""
    own = [each.callbacks.ModelCheckpoint._save_checkpoint for each in _NAMESPACES]
    classes = [
        cls for each in _NAMESPACES for cls in (each.loggers.Logger, each.loggers.TensorBoardLogger)
    ]
    idle = [None, *(cls.after_save_checkpoint for cls in classes)]
    return type(callback)._save_checkpoint not in own or any(
        getattr(type(logger), "after_save_checkpoint", None) not in idle
        and getattr(logger, "_log_model", True)
        for logger in trainer.loggers
    )


def loader_states_in(checkpoint: dict[str, Any]) -> list[Any]:
    saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return list(saved.get("combined_loader", []))


def set_loader_states(checkpoint: dict[str, Any], states: list[Any]) -> None:
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def has_stopped(callback: Any) -> bool:
    return bool(callback.stopping_reason.name != "NOT_STOPPED")


def forget_stop(callback: Any) -> None:
    callback.stopping_reason = type(callback.stopping_reason).NOT_STOPPED


def is_plain_callback(callback: Any) -> bool:
    """Tell whether it is the user's own, and saves nothing by itself."""
    bare = [namespace.Callback for namespace in _NAMESPACES]
    classes = [each for each in type(callback).__mro__ if each not in bare]
    if any(each.__module__.partition(".")[0] in _LIBRARIES for each in classes):
        return False
    return not any("state_dict" in vars(each) for each in classes)


def is_tuned(trainer: Any) -> bool:
    """Tell whether one of tunecb's callbacks is there, which applies changed settings itself."""
    classes = (cls for each in trainer.callbacks for cls in type(each).__mro__)
    return any(cls.__module__.partition(".")[0] == "tunecb" for cls in classes)


def has_hook(module: object, hook: str) -> bool:
    bases = [namespace.LightningModule for namespace in _NAMESPACES]
    return getattr(type(module), hook) not in [getattr(base, hook) for base in bases]


def calls_after_module_hooks(trainer: Any) -> dict[str, tuple[Any, str]]:
    """Return the method that Lightning calls right after each of these hooks of the module."""
    return {
        "on_train_batch_end": (trainer._logger_connector, "on_batch_end"),
        "on_validation_end": (trainer.strategy, "on_validation_end"),
    }


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of one object's method to `around`, with the method as its first argument."""
    below = vars(owner).get(name)
    replacement = functools.partial(around, getattr(owner, name))
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            delattr(owner, name)
            if below is not None:
                setattr(owner, name, below)


def shards_loaders(trainer: Any) -> bool:
    """Tell whether Lightning gives each rank its part of a DataLoader."""
    connector = trainer._accelerator_connector
    return trainer.world_size > 1 and bool(connector.use_distributed_sampler)
