"""Continue a fit from the run's last checkpoint, with the config that the run has now.

A Trainer that is pickled after a fit names `Resumer` here, and its attributes. Keep those names.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tunecb import _finders, _lightning_compat, _mutations, _settings
from tunecb._buffers import BufferWatch
from tunecb._metrics import as_number
from tunecb._ray import Run
from tunecb._values import without_numpy

# A top-level checkpoint key. If the state were under "callbacks", Lightning would warn that this
# callback is missing whenever the file is loaded without it.
_KEY = "tunecb"
_VERSION = 1


class Resumer(_lightning_compat.CallbackBase):
    """Saves and restores tunecb's state. Each fit gets one, which its reporting callbacks share.

    Attributes:
        has_unsaved_training: Whether a batch has run since a checkpoint was last reported.
    """

    def __init__(self, run: Run, trainer: Any, filenames: Sequence[str]) -> None:
        super().__init__()
        self.has_unsaved_training = False
        self._hook: str | None = None  # The hook that is saving a checkpoint right now.
        self._fresh: dict[str, Any] | None = None  # The optimizer settings before any restore.
        self._saved: dict[str, Any] | None = None  # tunecb's state from the loaded checkpoint.
        self._foreign: list[tuple[Any, str]] = []  # The param-group keys that other callbacks set.
        self._is_own_choice = False  # Whether tunecb chose the checkpoint, rather than the user.
        _lightning_compat.require_private_names(trainer)
        run.begin_fit()
        self._found: _finders.Found = {}
        choose = functools.partial(self._choose, run, trainer, filenames)
        _lightning_compat.choose_checkpoint(trainer, choose)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what only a running fit needs, so that a pickle names no further class."""
        return {name: value for name, value in vars(self).items() if name != "_buffers"}

    @functools.cached_property
    def _buffers(self) -> BufferWatch:
        return BufferWatch()

    @property
    def earlier_metrics(self) -> list[str] | None:
        """The metrics that the checkpoint came with, or None if the fit did not resume."""
        if self._saved is None:
            return None
        return [k for k, value in self._saved["metrics"].items() if as_number(value) is not None]

    def is_repeat(self, hook: str, trainer: Any) -> bool:
        """Tell whether the loaded checkpoint was reported at this same hook, epoch and batch."""
        position = [hook, *_lightning_compat.position(trainer)]
        return self._saved is not None and self._saved["reported_at"] == position

    @contextlib.contextmanager
    def reporting_at(self, hook: str | None) -> Iterator[None]:
        """Record `hook` as the reporting hook in any checkpoint that is saved inside the block."""
        self._hook = hook
        self.has_unsaved_training = False
        try:
            yield
        finally:
            self._hook = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        _settings.convert_numpy(trainer)
        self._fresh = _settings.record(trainer)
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
            self._buffers.after_restore(trainer, checkpoint, None)
            if self._is_own_choice:
                warnings.warn(
                    f"{trainer.ckpt_path} was saved without tunecb, so the optimizer keeps its "
                    "saved hyperparameters even if the config has changed.",
                    stacklevel=2,
                )
            return
        if saved["version"] > _VERSION:
            raise ValueError(f"A newer tunecb wrote {trainer.ckpt_path}. Upgrade tunecb.")
        # 0.1.0 saved neither of these.
        self._saved = saved
        self._found = saved.get("found", {})
        self._buffers.after_restore(trainer, checkpoint, saved.get("constant_buffers"))
        if self._fresh is not None:  # FSDP and DeepSpeed load after `on_fit_start`.
            self._continue(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _finders.release(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        self._buffers.warn_of_undone(pl_module)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_unsaved_training = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fresh is None:
            return
        metrics = trainer.callback_metrics | _lightning_compat.pending_epoch_metrics(trainer)
        stored = {name: _storable(value) for name, value in metrics.items()}
        checkpoint[_KEY] = {
            "version": _VERSION,
            "metrics": {name: value for name, value in stored.items() if value is not None},
            "reported_at": [self._hook, *_lightning_compat.position(trainer)],
            "should_stop": bool(trainer.should_stop),
            "fresh": self._fresh,
            "batches": trainer.num_training_batches,
            "found": self._found,
            "constant_buffers": self._buffers.constant(pl_module),
        }
        checkpoint.update(without_numpy(checkpoint))  # A search space draws NumPy numbers.

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _lightning_compat.remove_patches(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _lightning_compat.remove_patches(trainer)

    @contextlib.contextmanager
    def _choose(
        self, run: Run, trainer: Any, filenames: Sequence[str], given: Any
    ) -> Iterator[Any]:
        """Yield the path to resume from, or None. `given` is Lightning's own choice."""
        ahead = run.fits_before_checkpoint() if filenames else None
        # Lightning's "last" may be another trial's, or from before PBT has replaced the weights.
        is_replaced = ahead is not None or (filenames and run.is_first_fit)
        if given and is_replaced and _lightning_compat.asks_for_last(trainer):
            given = None
        if given and ahead == 0 and not run.is_starting_checkpoint(str(given), filenames):
            warnings.warn(
                f"The fit starts from {given}, and not from the checkpoint that Tune has for this "
                "trial. So a retry loses its progress, and PBT its weights. Pass that path only if "
                "ray.tune.get_checkpoint() is None.",
                stacklevel=2,
            )
        if ahead and not given:
            message = "The run's checkpoint is from a later `fit`, so this one starts over."
            warnings.warn(message, stacklevel=2)
        if given or ahead == 0:
            self._buffers.before_restore(trainer.lightning_module)
        with contextlib.ExitStack() as stack:
            yield given or (
                stack.enter_context(self._fetch(run, filenames)) if ahead == 0 else None
            )

    @contextlib.contextmanager
    def _fetch(self, run: Run, filenames: Sequence[str]) -> Iterator[str]:
        with run.checkpoint_folder() as folder:
            paths = [folder / name for name in filenames if (folder / name).exists()]
            if not paths:
                raise FileNotFoundError(
                    f"The run's checkpoint holds {sorted(os.listdir(folder))}, and not "
                    f"{filenames[0]!r}. Set `filename`, give `fit` a `ckpt_path`, or pass "
                    "resume=False to start from scratch."
                )
            self._is_own_choice = True
            yield str(paths[0])

    def _continue(self, trainer: Any) -> None:
        saved = self._saved
        fresh = self._fresh
        assert saved is not None
        assert fresh is not None

        def restore() -> None:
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

        _lightning_compat.resume_loops(trainer, on_restored=restore, on_data_ready=adopt_config)


def _storable(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
    return as_number(value)
