"""The overrides of the Trainer's methods, most of which are private. See `compat`."""

import contextlib
import functools
import inspect
import os
from typing import Any
from unittest import mock

from transformers import Trainer

from ckptio._integrations.transformers import compat
from ckptio._integrations.transformers.training import Options, Training
from ckptio._state.handlers import resolve
from ckptio._state.optimizer_loading import loading_as_saved


def prepare(trainer: Any, options: Options) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"prepare_trainer takes a Trainer from transformers, got {type(trainer).__name__}."
        )
    compat.require_private_names()
    compat.require_supported(trainer)
    output_dir = os.path.realpath(str(trainer.args.output_dir))
    if options.mirror and options.mirror.identity() == output_dir:
        raise ValueError(f"The mirror must be another folder than {trainer.args.output_dir}.")
    if not isinstance(trainer, _Inner):
        cls: type = type(trainer)
        trainer.__class__ = _prepared_class(cls)
    trainer._ckptio_options = options


@functools.cache
def _prepared_class(cls: type) -> type:
    """Put the user's class between ours, so that its own methods run as they always do."""
    bases = (_Outer, _Inner) if cls is Trainer else (_Outer, cls, _Inner)
    return type(cls.__name__, bases, {"__module__": cls.__module__})


class _Outer:
    """Comes before the user's class."""

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        if self._ckptio:
            self._ckptio.saver.begin()
        super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _get_output_dir(self: Any, trial: Any) -> Any:
        staging = self._ckptio and self._ckptio.saver.staging
        return staging or super()._get_output_dir(trial)  # type: ignore[misc]


class _Inner(Trainer):  # type: ignore[misc]
    """Comes between the user's class and the Trainer."""

    _ckptio_options: Options
    _ckptio: Training | None = None  # Set while `train` runs.

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        compat.require_supported(self)
        if trial is not None:
            self._hp_search_setup(trial)  # A trial's folder may be named after its values.
        training = Training(self, self._ckptio_options, self._get_output_dir(trial))
        with contextlib.ExitStack() as stack:
            stack.enter_context(training.open(resume_from_checkpoint, super()._load_rng_state))
            stack.enter_context(mock.patch.object(self, "_ckptio", training))
            self.add_callback(training)
            stack.callback(self.remove_callback, training)
            return super().train(training.checkpoint, trial, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        own = self.model if model is None else model
        if not compat.load_added_adapter(self, own, resume_from_checkpoint):
            with compat.loading_all(self, own, resume_from_checkpoint):
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        folder = str(self.state.best_model_checkpoint)
        if not compat.load_added_adapter(self, self.model, folder):
            with compat.loading_all(self, self.model, folder):
                super()._load_best_model()

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader, *more)
        if self._ckptio:
            epochs, max_steps = self._ckptio.position.resume.fit_to(dataloader, epochs, max_steps)
        return epochs, *others, max_steps

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self._ckptio:  # Before the callbacks, as in a resumed run.
            self._ckptio.position.note_optimizer()
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._ckptio:
            self._ckptio.position.note_optimizer()
        with loading_as_saved(resolve({"optimizer": self.optimizer}).optimizers()):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        start: tuple[int, int] = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, *args, **kwargs
        )
        batches = num_update_steps_per_epoch * self.args.gradient_accumulation_steps
        return self._ckptio.position.start(*start, batches) if self._ckptio else start

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._ckptio and self._ckptio.checkpoint and kwargs.get("skip_scheduler"):
            return {}  # The first run has done `eval_on_start`.
        return super()._evaluate(*args, **kwargs)

    def _run_epoch(self, *args: Any, **named: Any) -> None:
        kwargs = inspect.signature(super()._run_epoch).bind(*args, **named).arguments
        if not self._ckptio:
            super()._run_epoch(**kwargs)
            return
        position = self._ckptio.position
        length = kwargs["steps_in_epoch"]
        loader = position.begin_epoch(kwargs["epoch"], kwargs["train_dataloader"], length)
        if position.epoch_length != length:  # It is the rest of an epoch.
            kwargs["steps_in_epoch"] = position.epoch_length
            kwargs["num_update_steps_per_epoch"] = position.resume.steps_for(position.epoch_length)
        if loader is not None:  # The position has skipped the batches, and set the generators.
            with compat.skipping_nothing_of(loader), mock.patch.object(self, "_load_rng_state"):
                super()._run_epoch(**kwargs | {"train_dataloader": loader})

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(super()._maybe_log_save_evaluate, *args, **kwargs)
        if self._ckptio:
            self._ckptio.log_save_evaluate(stock)
        else:
            stock()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(super()._save_checkpoint, *args, **kwargs)
        if not self._ckptio:
            stock()
            return
        with mock.patch.object(self, "_push_from_checkpoint"):
            self._ckptio.save(
                stock, is_extended=compat.overrides(self, Trainer, "_save_checkpoint")
            )
        if self.args.push_to_hub:
            self._push_from_checkpoint(self._ckptio.path(self.state.global_step))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self._ckptio:
            return super()._finalize_training(*args, **kwargs)
        self._ckptio.saver.wait()  # The Trainer now loads the best model.
        limit = self.args.save_total_limit
        # At a limit of one it would delete in place, and even the checkpoint of a stop signal.
        deletes = limit == 1 and self.state.best_model_checkpoint is not None
        with mock.patch.object(self.args, "save_total_limit", None if deletes else limit):
            return super()._finalize_training(*args, **kwargs)
