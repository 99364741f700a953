"""`Training`: one call of a prepared Trainer's `train`, from choosing a checkpoint to the end."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from ckptio._base.pacing import Poll
from ckptio._base.ranks import Ranks
from ckptio._base.signals import StopFlag
from ckptio._integrations.transformers import compat
from ckptio._integrations.transformers.output import OutputFolder, step_of
from ckptio._integrations.transformers.position import Position
from ckptio._integrations.transformers.saving import Saver
from ckptio._manager.termination import Termination
from ckptio._run.journal import Journal
from ckptio._run.naming import TRAINER
from ckptio._run.resume_check import ResumeCheck, new_token
from ckptio._state.rng import RNGState
from ckptio._step.trainer_layout import TrainerLayout
from ckptio._storage.local import LocalStore
from ckptio._storage.locate import locate
from ckptio._storage.store import Store


@dataclass(frozen=True)
class Options:
    """The arguments of `prepare_trainer`."""

    background: bool
    mirror: Store | None
    stop_signals: frozenset[int]


class Training(TrainerCallback):  # type: ignore[misc]
    """Holds the folder, the signals and the background work while the Trainer trains.

    It is the last callback of each event.

    Attributes:
        checkpoint: The folder that the Trainer resumes from, if any.
        position: Where the Trainer is.
        saver: Writes the checkpoints.
        is_interrupted: Whether a stop signal is ending the training.
    """

    checkpoint: str | None
    position: Position

    def __init__(self, trainer: Any, options: Options, output_dir: str) -> None:
        self._trainer = trainer
        self._options = options
        self._is_writer = trainer.args.should_save
        store = LocalStore(os.path.abspath(output_dir))
        if not store.can_rename():
            raise OSError(
                f"{output_dir} is on a mount that can't rename, so a checkpoint could not appear "
                "whole there. Put output_dir on a disk, and pass this folder as mirror=."
            )
        mirror = options.mirror
        trial = os.path.relpath(output_dir, trainer.args.output_dir)
        if mirror and trial != ".":  # A trial of a hyperparameter search has a subfolder.
            mirror = mirror.child(trial)
        self._ranks = Ranks(dist.group.WORLD if trainer.args.world_size > 1 else None)
        self._poll = Poll()
        self._termination = Termination()
        self._check = ResumeCheck()
        self._warnings: list[str] = []
        self._folder = OutputFolder(
            store, mirror, self._warnings.append, feeds_mirror=self._ranks.rank == 0
        )
        self.saver = Saver(trainer, self._folder, self._ranks, background=options.background)
        self.is_interrupted = False
        self._is_in_step = False
        self._has_stepped = False
        self._saved_step: int | None = None
        self._rng_at_save: dict[str, Any] | None = None

    @contextlib.contextmanager
    def open(self, resume: Any, load_stock_rng: Callable[[Any], None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._warn)
            stack.callback(self._ranks.disconnect)
            self._stop = StopFlag(self._options.stop_signals)
            stack.callback(self._stop.close)
            stack.callback(self._termination.close)
            stack.callback(self._folder.close)
            self.saver.on_writers(self._folder.open)
            with contextlib.ExitStack() as on_error:
                on_error.callback(self.saver.close)
                on_error.callback(self._check.stop)
                self.checkpoint = self._choose(resume)
                self._warn()
                self.position = Position(
                    self._trainer, self._ranks, self.checkpoint, load_stock_rng
                )
                yield
                on_error.pop_all()
            self._ranks.in_background.together(self._close)  # The mirror may take any time.

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.checkpoint:
            self.position.resume_training()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """Start the check of a resume. By now the position has its loader."""
        if self._has_stepped or self.checkpoint is None:
            return
        resume = self.position.resume
        is_changed = resume.is_changed or self._trainer.args.ignore_data_skip
        is_own = os.path.dirname(os.path.abspath(self.checkpoint)) == self._folder.store.address
        journals = self._folder.journals()
        if not is_own:
            journals = [
                Journal(locate(self.checkpoint).parent().child(TRAINER.control), is_own=False)
            ]
        self._check.after_restore(
            self.position.subject(),
            journals,
            (
                self._trainer.state.global_step,
                (resume.saved or {}).get("witness", ""),
                self._ranks.rank,
            ),
            ranks=self._ranks.size,
            excuse="the batches have been divided anew" if is_changed else "",
        )

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if not (
            self._has_stepped or self._has_reader() or self._trainer.args.save_strategy == "no"
        ):
            self.saver.reserve()
        self._is_in_step = True
        self._has_stepped = True
        flags = self._stop.is_listening and self._poll.any(
            self._ranks, lambda: (self._stop.is_set, False)
        )
        if flags and flags[0] and not self._trainer.control.should_training_stop:
            self.is_interrupted = True
            self._trainer.control.should_training_stop = True
        self.position.end_step()
        self._warn()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._is_in_step = False
        self.position.end_epoch()

    def log_save_evaluate(self, stock: Callable[[], None]) -> None:
        """Wrap the Trainer's work after each step and each epoch."""
        trainer = self._trainer
        if self.is_interrupted and self.position.is_cut_short:
            return  # The uninterrupted run has no end of an epoch here.
        stock()
        if self.is_interrupted and self._saved_step != trainer.state.global_step:
            trainer.control.should_save = True
            trainer.control.should_evaluate = False
            stock()
        self.saver.finish()
        if rng := self._rng_at_save:  # A resume could not repeat what `on_save` has drawn.
            self._rng_at_save = None
            RNGState().load_state_dict(rng)
        if self._is_in_step:
            self.position.note_stop()

    def save(self, write: Callable[[], None], *, is_extended: bool) -> None:
        is_read = self._ranks.any(is_extended or self._has_reader())
        token = self._ranks.first(new_token)
        state = self.position.collect(token)
        self._saved_step = self._trainer.state.global_step
        self._rng_at_save = RNGState().state_dict()
        with self._termination.saving():
            self.saver.save(write, state, is_read=is_read, is_extended=is_extended)
        name = self._saved_step, token, self._ranks.rank
        self._check.after_save(self.position.subject(), self._folder.journals(), name)

    def path(self, step: int) -> str:
        return self._folder.checkpoint(step).address

    def _has_reader(self) -> bool:
        """Tell whether a callback or a push to the Hub needs each folder as soon as it is saved."""
        args = self._trainer.args
        callbacks = self._trainer.callback_handler.callbacks
        is_pushed = args.push_to_hub and args.hub_strategy != "end"
        return is_pushed or any(map(compat.reads_folder_on_save, callbacks))

    def _close(self) -> None:
        self._check.stop()
        self.saver.close()
        state = self._trainer.state
        limit = self._trainer.args.save_total_limit
        # With a limit of one, the Trainer keeps only the best checkpoint of a finished run.
        best = step_of(state.best_model_checkpoint)
        if self._is_writer and limit == 1 and best is not None and not self.is_interrupted:
            self._folder.keep_only(best)

    def _choose(self, resume: Any) -> str | None:
        if resume is True:
            step = self._newest_of_all_writers()
            path = None if step is None else self.path(step)
        elif resume:
            path = os.fspath(resume)
            self.saver.on_writers(lambda: _verify_given(os.fspath(resume)))
            step = step_of(path)
            if step is not None and os.path.abspath(path) != self.path(step):
                step = None  # It is another folder's, so this folder has a new run.
        else:
            path = None
            step = None
        limit = self._trainer.args.save_total_limit
        self.saver.on_writers(lambda: self._folder.start_from(step, limit))
        return path

    def _newest_of_all_writers(self) -> int | None:
        """Return the newest step that every writer has. With `save_on_each_node` there are many."""

        def newest_here(last: float) -> list[int | None]:
            return [self._folder.newest(last)] if self._is_writer else []

        last = math.inf
        while True:
            steps = {step for answer in self._ranks.each(newest_here, last) for step in answer}
            if len(steps) == 1:
                return steps.pop()
            if None in steps:
                raise FileNotFoundError(
                    f"The nodes have no checkpoint in common in {self._folder.store}. Copy one to "
                    "all of them, or move them away to start afresh."
                )
            last = min(step for step in steps if step is not None)

    def _warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=2)
        self._check.warn()


def _verify_given(path: str) -> None:
    if not os.path.isdir(path):
        raise FileNotFoundError(
            f"resume_from_checkpoint names {path}, which is not a folder. Pass True to resume from "
            "the newest checkpoint, if there is one."
        )
    TrainerLayout(LocalStore(path)).verify()
