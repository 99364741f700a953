"""`Resume`: what a checkpoint says about the place to go on from, under this run's settings."""

import logging
import math
import os
from typing import Any

from torch.utils.data import IterableDataset

from ckptio._integrations.rank_state import warn_of_other_ranks
from ckptio._integrations.transformers import compat
from ckptio._integrations.transformers.remainder import loader_after
from ckptio._io.load import load
from ckptio._loader import control, layout
from ckptio._step.trainer_layout import TrainerLayout
from ckptio._storage.local import LocalStore

RESUME_STATE = "ckptio_resume.pt"
VERSION = 2
_RANKS = "number of ranks"

_logger = logging.getLogger("ckptio")


class Resume:
    """A new run has no `folder`, and one from the stock Trainer has nothing `saved`.

    Attributes:
        is_changed: Whether the batch size, the accumulation or the number of ranks is another.
        skipped: The samples of the saved epoch that a run with other settings has trained on.
        remainder: A loader for the rest of that epoch, if there are such samples.
        step_shift: How many more steps the run has taken than it would have with these settings.
    """

    def __init__(self, trainer: Any, folder: str | None) -> None:
        self.folder = folder
        self.saved: dict[str, Any] | None = None
        self.is_changed = False
        self.skipped = 0
        self.remainder: Any = None
        self.step_shift = 0
        self._trainer = trainer
        if folder is None:
            return
        if not any(name.startswith("optimizer") for name in os.listdir(folder)):
            raise compat.refusal(folder, "has no optimizer, as after save_only_model")
        file = os.path.join(folder, RESUME_STATE)
        if os.path.exists(file):
            self.saved = saved = load(file, "cpu")
            if saved["version"] > VERSION:
                raise ValueError(f"A later ckptio wrote {file}. Upgrade ckptio.")

    def settings(self) -> dict[str, int]:
        args = self._trainer.args
        return {
            _RANKS: args.world_size,
            "batch size": compat.batch_size(self._trainer),
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
        }

    def own(self) -> Any:
        """Return this rank's record, or None."""
        ranks = self.saved["ranks"] if self.saved else []
        rank = self._trainer.args.process_index
        return ranks[rank] if rank < len(ranks) else None

    def fit_to(self, loader: Any, epochs: int, max_steps: int) -> tuple[int, int]:
        """Find the place in this loader. Return the epochs and steps that then complete the run."""
        saved = self.saved
        args = self._trainer.args
        if saved is None or saved["epoch"] is None:
            return epochs, max_steps
        length = layout.length(loader)
        if not args.ignore_data_skip:
            self._require_same_dataset(saved, loader)
        self.skipped = saved.get("skipped", 0)
        self.step_shift = saved.get("step_shift", 0)
        self.is_changed = saved["settings"] != self.settings()
        if self.is_changed:
            self._report_change(saved["settings"])
            self.skipped += saved["batches"] * self._samples_per_batch(saved["settings"])
        if (saved["is_over"] and self.is_changed) or args.ignore_data_skip:
            self.skipped = 0
        if self.skipped:
            size = self._samples_per_batch(self.settings())
            self.remainder = loader_after(self._trainer, self.skipped, size)
        if not length:
            return epochs, max_steps
        per_epoch = self.steps_for(length)
        if self.is_changed:
            left = self.steps_for(len(self.remainder)) if self.skipped else per_epoch
            done = (saved["epoch"] + 1) * per_epoch - (0 if saved["is_over"] else left)
            state = TrainerLayout(LocalStore(str(self.folder))).trainer_state()
            self.step_shift = state["global_step"] - done
        if args.max_steps > 0:
            return max(math.ceil((max_steps - self.step_shift) / per_epoch), epochs), max_steps
        return epochs, max_steps + self.step_shift

    def steps_for(self, batches: int) -> int:
        accumulation: int = self._trainer.args.gradient_accumulation_steps
        return math.ceil(batches / accumulation)

    def _samples_per_batch(self, settings: dict[str, int]) -> int:
        is_split = self._trainer.accelerator.split_batches
        return settings["batch size"] * (1 if is_split else settings[_RANKS])

    def _report_change(self, old: dict[str, int]) -> None:
        for name, value in self.settings().items():
            fact = f"the {name} was {old[name]} and is now {value}"
            if old[name] != value and name == _RANKS:
                warn_of_other_ranks(old[name], value)
            elif old[name] != value:
                _logger.warning("The run goes on from the same sample, and %s.", fact)

    def _require_same_dataset(self, saved: dict[str, Any], loader: Any) -> None:
        state = saved["ranks"][0]["loader"]
        was = state and control.dataset_length_in(state)
        dataset = getattr(loader, "dataset", None)
        now = None if isinstance(dataset, IterableDataset) else layout.length(dataset)
        if was and now and was != now:
            fact = f"is of a dataset whose length was {was} and is now {now}"
            way_out = "pass ignore_data_skip=True to keep the optimizer and start the epoch again"
            raise compat.refusal(str(self.folder), fact, f" Or {way_out}.")
