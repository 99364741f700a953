"""Continue a fit from the run's last checkpoint, with the config that the run has now.

A Trainer that is pickled after a fit names `Resumer` here, and its attributes. Keep those names.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tunecb import _finders, _lightning_compat, _loops_compat, _mutations, _settings
from tunecb._buffers import Buffers
from tunecb._hyperparameters import changes_since, saved_hyperparameters
from tunecb._metrics import as_number
from tunecb._random import RandomState
from tunecb._ray import Run
from tunecb._starting import load_start
from tunecb._values import without_numpy
from tunecb._weights import non_finite_parameters

# A top-level checkpoint key. If the state were under "callbacks", Lightning would warn that this
# callback is missing whenever the file is loaded without it.
_KEY = "tunecb"
_VERSION = 2


class Resumer(_lightning_compat.CallbackBase):
    """Saves and restores tunecb's state. Each fit gets one, which its reporting callbacks share.

    Attributes:
        has_unsaved_training: Whether a batch has run since a checkpoint was last reported.
        is_rerun: Whether the run's checkpoint is from a later fit, so this one has been reported.
    """

    def __init__(self, run: Run, trainer: Any, filenames: Sequence[str]) -> None:
        super().__init__()
        self.has_unsaved_training = False
        self._hook: str | None = None  # The hook that is saving a checkpoint right now.
        self._is_reporting = False
        self._fresh: dict[str, Any] | None = None  # The optimizer settings before any restore.
        self._saved: dict[str, Any] | None = None  # tunecb's state from the loaded checkpoint.
        self._foreign: list[tuple[Any, str]] = []  # The param-group keys that other callbacks set.
        self._is_own_choice = False  # Whether tunecb chose the checkpoint, rather than the user.
        self._is_clone = run.is_clone
        _lightning_compat.require_private_names(trainer)
        run.begin_fit()
        self._found: _finders.Found = {}
        self.is_rerun = bool(filenames and run.fits_before_checkpoint())
        self._non_finite: set[str] = set()  # The parameters that began so, such as a mask.
        self._buffers = Buffers(run.id)
        self._random = RandomState()
        load = functools.partial(self._load, run, trainer, filenames)
        _lightning_compat.around_loading(trainer, load)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what only a running fit needs, so that a pickle names no further class."""
        return {k: value for k, value in vars(self).items() if k not in ("_buffers", "_random")}

    @property
    def earlier_metrics(self) -> list[str] | None:
        """The metrics that the checkpoint came with, or None if the fit did not resume."""
        if self._saved is None:
            return None
        return [k for k, value in self._saved["metrics"].items() if as_number(value) is not None]

    def is_repeat(self, hook: str, trainer: Any) -> bool:
        """Tell whether the loaded checkpoint was reported at this same hook, epoch and batch."""
        position = [hook, *_loops_compat.position(trainer)]
        return self._saved is not None and self._saved["reported_at"] == position

    def has_broken_weights(self, trainer: Any) -> bool:
        """Tell whether a parameter has gone NaN or infinite on any rank. Each must call it."""
        is_broken = bool(non_finite_parameters(trainer.lightning_module) - self._non_finite)
        return bool(trainer.strategy.reduce_boolean_decision(is_broken, all=False))

    @contextlib.contextmanager
    def reporting_at(self, hook: str | None) -> Iterator[None]:
        """Record `hook` as the reporting hook in any checkpoint that is saved inside the block."""
        self._hook = hook
        self._is_reporting = True
        self.has_unsaved_training = False
        try:
            yield
        finally:
            self._hook = None
            self._is_reporting = False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        _settings.convert_numpy(trainer)
        self._fresh = _settings.record(trainer)
        self._non_finite = non_finite_parameters(pl_module)
        self._buffers.begin(pl_module)
        if self._saved is None:
            _finders.record(trainer, self._found)
        else:
            self._foreign += _finders.replay(trainer, self._found)
        if self._saved is None and not trainer.strategy.restore_checkpoint_after_setup:
            return
        for callback in trainer.callbacks:
            if callable(getattr(callback, "adopt_config", None)):
                self._foreign += callback.adopt_config(trainer)
        if self._saved is not None:
            self._continue(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Ignore loads after `on_fit_start`. They come from `validate`, or from a learning rate or
        # batch size finder that restores the Trainer.
        is_late = self._fresh is not None and not trainer.strategy.restore_checkpoint_after_setup
        if trainer.state.fn != "fit" or is_late:
            return
        saved = checkpoint.get(_KEY)
        if saved is None:
            if self._is_own_choice:
                _warn_if_changed(trainer, checkpoint, is_clone=self._is_clone)
            return
        if saved["version"] > _VERSION:
            raise ValueError(f"A newer tunecb wrote {trainer.ckpt_path}. Upgrade tunecb.")
        self._saved = saved
        self._found = saved.get("found", {})  # 0.1.0 did not save it.
        self._buffers.after_restore(checkpoint, saved)
        if self._is_own_choice:  # Trials that start from one given path keep their own seeds.
            self._random.load(trainer, saved.get("random", []))
        if self._fresh is not None:  # FSDP and DeepSpeed load after `on_fit_start`.
            self._buffers.begin(pl_module)
            self._continue(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _finders.release(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._random.start_epoch(trainer)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_unsaved_training = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fresh is None or not hasattr(self, "_buffers"):  # A pickle has left that out.
            return
        metrics = trainer.callback_metrics | _loops_compat.pending_epoch_metrics(trainer)
        stored = {name: _storable(value) for name, value in metrics.items()}
        checkpoint[_KEY] = {
            "version": _VERSION,
            "metrics": {name: value for name, value in stored.items() if value is not None},
            "reported_at": [self._hook, *_loops_compat.position(trainer)],
            "should_stop": bool(trainer.should_stop),
            "fresh": self._fresh,
            "batches": trainer.num_training_batches,
            "found": self._found,
            "buffers": self._buffers.record(pl_module),
            # Only a report's checkpoint is resumed with it, and all ranks are sure to save that.
            "random": self._random.of_all_ranks(trainer) if self._is_reporting else [],
        }
        checkpoint.update(without_numpy(checkpoint))  # A search space draws NumPy numbers.

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _lightning_compat.remove_patches(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _lightning_compat.remove_patches(trainer)

    def _load(
        self,
        run: Run,
        trainer: Any,
        filenames: Sequence[str],
        load: Callable[..., None],
        given: Any,
        weights_only: bool | None,
    ) -> None:
        may_restore = bool(given) or run.fits_before_checkpoint() == 0
        self._buffers.before_restore(trainer.lightning_module, may_restore=may_restore)
        self._is_own_choice = load_start(run, trainer, filenames, load, given, weights_only)

    def _continue(self, trainer: Any) -> None:
        saved = self._saved
        fresh = self._fresh
        assert saved is not None
        assert fresh is not None

        def restore() -> None:
            self._buffers.apply_new_config(trainer)
            if self._is_own_choice:  # A user who passes `ckpt_path` wants to keep training.
                trainer.should_stop = saved["should_stop"]
            for name, value in saved["metrics"].items():
                is_tensor = isinstance(value, torch.Tensor)
                device = trainer.strategy.root_device
                trainer.callback_metrics[name] = value.to(device) if is_tensor else value

        def adopt_config() -> None:
            _mutations.apply_new_config(
                trainer, saved["fresh"], fresh, saved["batches"], self._foreign
            )

        _loops_compat.resume_loops(
            trainer,
            on_restored=restore,
            on_data_ready=adopt_config,
            on_continue=functools.partial(self._random.restore, trainer),
        )


def _warn_if_changed(trainer: Any, checkpoint: dict[str, Any], *, is_clone: bool) -> None:
    """A checkpoint from Ray's own callback has no record of how its optimizers were built."""
    if is_clone or changes_since(saved_hyperparameters(checkpoint), trainer):
        warnings.warn(
            f"{trainer.ckpt_path} was saved without tunecb, so the optimizer and the buffers keep "
            "their saved values, although the config has changed.",
            stacklevel=2,
        )


def _storable(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
    return as_number(value)
