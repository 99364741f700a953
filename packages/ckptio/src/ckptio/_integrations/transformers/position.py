"""`Position`: where the Trainer is in its epochs, and all else that its own files leave out."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ckptio._base.ranks import Ranks
from ckptio._integrations.rank_state import RankState, capture_ddp, restore_ddp, warn_inexact
from ckptio._integrations.transformers import compat
from ckptio._io.load import load
from ckptio._loader import ResumableLoader
from ckptio._loader.checksum import checksum
from ckptio._loader.control import skip_to
from ckptio._loader.sources import require_plain
from ckptio._state.rng import RNGState

RESUME_STATE = "ckptio_resume.pt"
_VERSION = 1


class Position:
    """Follows one call of `train`, which may resume from `folder`.

    A checkpoint from an epoch's last step resumes inside that epoch, with no batches left. So the
    Trainer runs the epoch's end, which it would otherwise skip.
    """

    def __init__(self, trainer: Any, ranks: Ranks, folder: str | None) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._folder = folder
        self._saved: dict[str, Any] | None = None
        self._load_stock_rng: Callable[[], None] = lambda: None
        self._is_resuming = folder is not None
        self._given: Any = None
        self._loader: ResumableLoader | None = None
        self._no_loader_reason = "the Trainer's class has a training loop of its own"
        self._epoch = 0
        self._batches = 0
        self._epoch_length = 0
        self._is_over = False  # Whether the epoch has no more batches.
        self._has_ended = False  # Whether the Trainer has ended an epoch that is cut short.
        self._rng_at_cut: dict[str, Any] | None = None
        file = os.path.join(folder or "", RESUME_STATE)
        if folder and os.path.exists(file):
            saved = load(file, "cpu")
            self._saved = saved
            if saved["version"] > _VERSION:
                raise ValueError(f"A later ckptio wrote {file}. Upgrade ckptio.")
            for reason in saved["inexact_reasons"]:
                warn_inexact(reason)
        elif folder and not os.path.exists(os.path.join(folder, "optimizer.pt")):
            warn_inexact("the checkpoint has no optimizer")

    @property
    def is_cut_short(self) -> bool:
        """Whether training is stopping in the middle of an epoch."""
        return self._rng_at_cut is not None

    def start(self, epoch: int, batches: int, batches_per_epoch: int) -> tuple[int, int]:
        """Return the epoch and the batch to begin at, given the Trainer's own arithmetic."""
        saved = self._saved
        args = self._trainer.args
        changed = self._changed_settings(saved) if saved else ""
        if changed:
            warn_inexact(changed)
            self._saved = None
        elif saved and saved["epoch"] is None:
            pass  # The Trainer's class has its own loop, so its own arithmetic holds.
        elif saved and args.ignore_data_skip:
            epoch = saved["epoch"] + saved["is_over"]
            batches = 0
        elif saved:
            epoch = saved["epoch"]
            batches = saved["batches"]
            self._is_over = saved["is_over"]
            self._has_ended = saved["has_ended"]
        elif epoch and not batches and not (args.save_strategy == "epoch" or args.ignore_data_skip):
            epoch -= 1
            batches = batches_per_epoch
            self._is_over = True
        self._epoch = epoch
        self._batches = batches
        return epoch, batches

    def resume_training(self, load_stock_rng: Callable[[], None]) -> None:
        """Restore what the Trainer resets when it begins."""
        self._load_stock_rng = load_stock_rng
        if own := self._own():
            compat.set_unlogged_loss(self._trainer, own["loss"])
            restore_ddp(self._trainer.model, own.get("ddp"))
        if not self._trainer.args.restore_callback_states_from_checkpoint:
            _restore_callbacks(self._trainer)
        if not self._batches:
            self.restore_rng()  # Before `on_epoch_begin`, which may draw from it.

    def restore_rng(self) -> None:
        if own := self._own():
            RankState([]).restore_random_state(own)
        else:
            self._load_stock_rng()

    def begin_epoch(self, epoch: int, given: Any, length: int) -> Any:
        """Return the loader for the Trainer's epoch, or None if the run has ended already."""
        is_first = self._is_resuming
        self._is_resuming = False
        self._epoch_length = length
        if given is not self._given:
            self._loader = self._wrap(given)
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
        if self._loader is None:
            return given
        if is_first:
            self._place_loader(self._loader)
        else:
            self._loader.epoch = epoch
        return _Epoch(functools.partial(self._rest_of_epoch, self._loader), self._loader)

    def end_step(self) -> None:
        control = self._trainer.control
        self._batches = round((self._trainer.state.epoch - self._epoch) * self._epoch_length)
        has_moved_on = self._loader is not None and self._loader.epoch > self._epoch
        self._is_over = has_moved_on or self._batches >= self._epoch_length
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
            self._is_over = False
            if self._loader is not None:
                self._loader.epoch = self._epoch

    def collect(self) -> dict[str, Any]:
        """Return what a resume from this moment needs. All ranks call it."""

        def own() -> dict[str, Any]:
            record = RankState([self._loader]).capture()
            return {
                "loader": record["loaders"][0],
                "rng": self._rng_at_cut or record["rng"],
                "loss": compat.unlogged_loss(self._trainer),
                "ddp": capture_ddp(self._trainer.model),
            }

        return {
            "version": _VERSION,
            "epoch": None if self._given is None else self._epoch,
            "batches": self._batches,
            "is_over": self._is_over,
            "has_ended": self._has_ended,
            "settings": self._settings(),
            "inexact_reasons": list(self._inexact_reasons()),
            "ranks": self._ranks.each(own),
        }

    def _own(self) -> Any:
        return self._saved and self._saved["ranks"][self._ranks.rank]

    def _settings(self) -> dict[str, int]:
        return {
            "number of ranks": self._ranks.size,
            "batch size": compat.batch_size(self._trainer),
            "gradient_accumulation_steps": self._trainer.args.gradient_accumulation_steps,
        }

    def _changed_settings(self, saved: dict[str, Any]) -> str:
        return ", and ".join(
            f"the {name} was {saved['settings'][name]} and is now {value}"
            for name, value in self._settings().items()
            if saved["settings"][name] != value
        )

    def _wrap(self, given: Any, seed: int | None = None) -> ResumableLoader | None:
        args = self._trainer.args
        own_seed = args.seed if args.data_seed is None else args.data_seed
        try:
            require_plain(given)
            return ResumableLoader(given, seed=own_seed if seed is None else seed)
        except (TypeError, ValueError) as error:
            self._no_loader_reason = f"the training loader can't be resumed: {error}".rstrip(".")
            return None

    def _place_loader(self, loader: ResumableLoader) -> None:
        own = self._own()
        if own and own["loader"]:
            try:
                loader.load_state_dict(own["loader"])
            except ValueError as error:
                warn_inexact(str(error).partition(". ")[0])
        elif (
            not os.path.exists(os.path.join(str(self._folder), RESUME_STATE)) and self._is_random()
        ):
            warn_inexact("it was saved without prepare_trainer, and the batches are random")
        if not self._is_over:
            loader.epoch = self._epoch
            skip_to(loader, self._batches)
        if self._batches:
            self.restore_rng()

    def _is_random(self) -> bool:
        """Tell whether the first batch depends on the seed that a `ResumableLoader` gives it."""
        loaders = (self._wrap(self._given, seed) or () for seed in (1, 2))
        return len({checksum(next(iter(loader), None)) for loader in loaders}) > 1

    def _rest_of_epoch(self, loader: ResumableLoader) -> Iterator[Any]:
        if self._is_over or self._trainer.control.should_training_stop:
            return
        is_reused = self._given.persistent_workers and self._epoch
        if not (self._batches or is_reused) and self._given.generator is None:
            # torch draws a seed for the workers. Do so too, and dropout stays as it is without us.
            torch.empty((), dtype=torch.int64).random_()
        yield from loader

    def _inexact_reasons(self) -> Iterator[str]:
        trainer = self._trainer
        if trainer.args.save_only_model:
            yield "the checkpoint was saved with save_only_model"
        if self._loader is None:
            yield self._no_loader_reason
        if any(each.grad is not None and each.grad.any() for each in trainer.model.parameters()):
            yield "the checkpoint is from between two optimizer steps, and the gradients are lost"
        has_plateau = hasattr(trainer.lr_scheduler, "num_bad_epochs")
        if self._has_ended and has_plateau and trainer.args.eval_strategy == "epoch":
            yield "the run stopped in the middle of an epoch, which adds a step of the scheduler"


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
