"""`Position`: where the Trainer is in its epochs, and all else that its own files leave out."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ckptio._base.ranks import Ranks
from ckptio._base.torch_compat import is_initialized_optimizer
from ckptio._integrations.optimizer_settings import OptimizerSettings
from ckptio._integrations.rank_state import (
    RankState,
    capture_ddp,
    restore_ddp,
    set_local,
    statistics_of,
)
from ckptio._integrations.transformers import compat
from ckptio._integrations.transformers.resuming import VERSION, Resume
from ckptio._loader import ResumableLoader, control, layout
from ckptio._loader.generators import Generators
from ckptio._state.rng import RNGState
from ckptio._state.witness.recording import Subject


class Position:
    """Follows one call of `train`, which may resume from `folder`.

    A checkpoint from an epoch's last step resumes inside that epoch, with no batches left. So the
    Trainer runs the epoch's end, which it would otherwise skip.
    """

    def __init__(
        self, trainer: Any, ranks: Ranks, folder: str | None, load_stock_rng: Callable[[Any], None]
    ) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self.resume = Resume(trainer, folder)
        self._optimizers: OptimizerSettings | None = None
        self._load_stock_rng = load_stock_rng
        self._is_resuming = folder is not None
        self._given: Any = None
        self._loader: ResumableLoader | None = None
        self._epoch = 0
        self._batches = 0
        self.epoch_length = 0
        self._skipped = 0  # As `Resume` has it, for this epoch.
        self._unskipped = 0  # The batches that the loader can only pass by loading them.
        self._is_over = False  # Whether the epoch has no more batches.
        self._has_ended = False  # Whether the Trainer has ended an epoch that is cut short.
        self._rng_at_cut: dict[str, Any] | None = None

    @property
    def is_cut_short(self) -> bool:
        """Whether training is stopping in the middle of an epoch."""
        return self._rng_at_cut is not None

    def subject(self) -> Subject:
        """Return what a witness of the next steps is taken of."""
        trainer = self._trainer
        args = trainer.args
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        schedule = args.learning_rate, args.lr_scheduler_type, args.lr_scheduler_kwargs
        return Subject(
            [optimizer] if is_initialized_optimizer(optimizer) else [],
            [] if self._loader is None else [self._loader],
            lambda: dict(trainer.model.named_parameters()),
            (*schedule, args.warmup_steps, trainer.state.max_steps),
        )

    def start(self, epoch: int, batches: int, batches_per_epoch: int) -> tuple[int, int]:
        """Return the epoch and the batch to begin at, given the Trainer's own arithmetic."""
        saved = self.resume.saved
        args = self._trainer.args
        if saved and saved["epoch"] is None:
            pass  # The Trainer's class has its own loop, so its own arithmetic holds.
        elif saved and args.ignore_data_skip:
            epoch = saved["epoch"] + saved["is_over"]
            batches = 0
        elif saved:
            epoch = saved["epoch"]
            batches = saved["batches"]
            self._is_over = saved["is_over"]
            self._has_ended = saved["has_ended"]
            if self.resume.is_changed:
                batches = batches_per_epoch if self._is_over else 0
        elif epoch and not batches and not (args.save_strategy == "epoch" or args.ignore_data_skip):
            epoch -= 1
            batches = batches_per_epoch
            self._is_over = True
        self._epoch = epoch
        self._batches = batches
        return epoch, batches

    def note_optimizer(self) -> None:
        """Call it once the optimizer and the scheduler are built, before they are restored."""
        trainer = self._trainer
        if self._optimizers is None:
            self._optimizers = OptimizerSettings([trainer.optimizer], [trainer.lr_scheduler])

    def resume_training(self) -> None:
        """Restore what the Trainer resets when it begins."""
        if own := self.resume.own():
            compat.set_unlogged_loss(self._trainer, own["loss"])
            restore_ddp(self._trainer.model, own.get("ddp"))
            for name, value in own.get("statistics", {}).items():
                set_local(self._trainer.model.get_buffer(name), value)
        if not self._trainer.args.restore_callback_states_from_checkpoint:
            _restore_callbacks(self._trainer)
        if not self._batches:
            self.restore_rng()  # Before `on_epoch_begin`, which may draw from it.

    def restore_rng(self) -> None:
        if own := self.resume.own():
            RankState([]).restore_random_state(own)
        else:
            self._load_stock_rng(self.resume.folder)

    def begin_epoch(self, epoch: int, given: Any, length: int) -> Any:
        """Return the loader for the Trainer's epoch, or None if the run has ended already."""
        is_first = self._is_resuming
        self._is_resuming = False
        self._skipped = self.resume.skipped if is_first else 0
        if self._skipped:
            given = self.resume.remainder
            length = layout.length(given) or length
        self.epoch_length = length
        if is_first and self._optimizers and self.resume.saved:
            self._optimizers.apply(self.resume.saved.get("optimizers", []))
        if given is not self._given:
            self._loader = ResumableLoader(given)
            self._given = given
        if not is_first:
            self._epoch = epoch
            self._batches = 0
            self._is_over = False
        elif _is_finished(self._trainer):
            self._trainer.control.should_training_stop = True
            if self._has_ended or not self._batches:
                return None
        self._has_ended = False
        assert self._loader is not None
        if is_first:
            self._place_loader(self._loader)
        else:
            self._loader.epoch = epoch
        return _Epoch(functools.partial(self._rest_of_epoch, self._loader), self._loader)

    def end_step(self) -> None:
        control = self._trainer.control
        self._batches = round((self._trainer.state.epoch - self._epoch) * self.epoch_length)
        has_moved_on = self._loader is not None and self._loader.epoch > self._epoch
        self._is_over = has_moved_on or self._batches >= self.epoch_length
        self._is_over |= control.should_epoch_stop

    def note_stop(self) -> None:
        """Keep the random state as a longer run would have it, if this one stops in mid-epoch."""
        if self._trainer.control.should_training_stop and not self._is_over:
            self._rng_at_cut = RNGState().state_dict()

    def end_epoch(self) -> None:
        if self.is_cut_short:
            self._has_ended = True
        else:
            self._epoch += 1
            self._batches = 0
            self._skipped = 0
            self._is_over = False
            if self._loader is not None:
                self._loader.epoch = self._epoch

    def collect(self, token: str) -> dict[str, Any]:
        """Return what a resume from this moment needs. All ranks call it."""

        def own() -> dict[str, Any]:
            model = self._trainer.model
            record = RankState([self._loader]).capture()
            is_left_out = self._ranks.size > 1 or hasattr(model, "peft_config")
            return {
                "loader": record["loaders"][0],
                "rng": self._rng_at_cut or record["rng"],
                "loss": compat.unlogged_loss(self._trainer),
                "ddp": capture_ddp(model),
                "statistics": statistics_of(model) if is_left_out else {},
            }

        return {
            "version": VERSION,
            "epoch": None if self._given is None else self._epoch,
            "batches": self._batches,
            "is_over": self._is_over,
            "has_ended": self._has_ended,
            "witness": token,
            "skipped": self._skipped,
            "step_shift": self.resume.step_shift,
            "settings": self.resume.settings(),
            "optimizers": self._optimizers.capture() if self._optimizers else [],
            "ranks": self._ranks.each(own),
        }

    def _place_loader(self, loader: ResumableLoader) -> None:
        resume = self.resume
        own = resume.own()
        if own and own["loader"] and not resume.is_changed:
            with contextlib.ExitStack() as stack:
                if self._trainer.args.ignore_data_skip:  # The dataset may be another.
                    stack.enter_context(contextlib.suppress(ValueError))
                stack.enter_context(Generators.globals().preserved())
                loader.load_state_dict(own["loader"])
        if not self._is_over:
            loader.epoch = self._epoch
            if not control.skip_to(loader, self._batches):
                self._unskipped = self._batches
        if self._batches:
            self.restore_rng()

    def _rest_of_epoch(self, loader: ResumableLoader) -> Iterator[Any]:
        if self._is_over or self._trainer.control.should_training_stop:
            return
        if control.is_seeded(loader):  # The run is from 0.2.0, which drew the workers' seed here.
            is_reused = self._given.persistent_workers and self._epoch
            if not (self._batches or is_reused) and self._given.generator is None:
                torch.empty((), dtype=torch.int64).random_()
        batches = iter(loader)
        if self._unskipped:
            collections.deque(itertools.islice(batches, self._unskipped), maxlen=0)
            self._unskipped = 0
            self.restore_rng()
        yield from batches


class _Epoch:
    """What the Trainer iterates over. It has no `set_epoch`, so the Trainer leaves that to us."""

    def __init__(self, batches: Callable[[], Iterator[Any]], loader: ResumableLoader) -> None:
        self._batches = batches
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._loader)


def _restore_callbacks(trainer: Any) -> None:
    """Give callbacks such as `EarlyStoppingCallback` their saved attributes."""
    for name, saved in trainer.state.stateful_callbacks.items():
        callbacks = [c for c in trainer.callback_handler.callbacks if type(c).__name__ == name]
        states = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(callbacks, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _is_finished(trainer: Any) -> bool:
    return trainer.state.global_step >= trainer.state.max_steps or any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if hasattr(each, "early_stopping_patience_counter")
    )
