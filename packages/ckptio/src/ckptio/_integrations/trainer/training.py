"""`Training`: one call of a prepared Trainer's `train`, from choosing a checkpoint to the end."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ckptio._integrations.trainer import compat
from ckptio._integrations.trainer.choosing import Chooser
from ckptio._integrations.trainer.folders import OutputFolder, step_of, verify
from ckptio._integrations.trainer.mirror import Kept, Mirror
from ckptio._integrations.trainer.position import Position
from ckptio._integrations.trainer.saving import Saver
from ckptio._manager.pacing import Poll
from ckptio._manager.signals import StopFlag
from ckptio._storage.local import LocalStore
from ckptio._storage.store import Store
from ckptio._training.ranks import Ranks
from ckptio._training.rng import RNGState


@dataclass(frozen=True)
class Options:
    """The arguments of `prepare_trainer`."""

    background: bool
    mirror: Store | None
    stop_signals: frozenset[int]


class Training:
    """Holds the folder, the signals and the background work while the Trainer trains.

    Attributes:
        checkpoint: The folder that the Trainer resumes from, if any.
        position: Where the Trainer is.
        saver: Writes the checkpoints.
        is_interrupted: Whether a stop signal is ending the training.
    """

    checkpoint: str | None
    position: Position

    def __init__(self, trainer: Any, options: Options, output_dir: str) -> None:
        self._trainer, self._options, self._is_writer = trainer, options, trainer.args.should_save
        self._folder = OutputFolder(LocalStore(os.path.abspath(output_dir)))
        if not self._folder.store.can_rename():
            raise OSError(
                f"{output_dir} is on a mount that can't rename, so a checkpoint could not appear "
                "whole there. Put output_dir on a disk, and pass this folder as mirror=."
            )
        self._mirror = None
        if options.mirror:  # A trial of a hyperparameter search has a subfolder.
            trial = os.path.relpath(output_dir, trainer.args.output_dir)
            self._mirror = OutputFolder(
                options.mirror.child(trial) if trial != "." else options.mirror
            )
        self._ranks = Ranks(dist.group.WORLD if trainer.args.world_size > 1 else None)
        self._poll, self._warnings = Poll(self._ranks), list[str]()
        self.saver = Saver(trainer, self._folder, self._ranks, background=options.background)
        self.is_interrupted = self._is_in_step = self._has_stepped = False
        self._saved_step: int | None = None
        self._rng_at_save: dict[str, Any] | None = None

    @contextlib.contextmanager
    def open(self, resume: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._warn)
            stack.callback(self._ranks.disconnect)
            self._stop = StopFlag(self._options.stop_signals)
            stack.callback(self._stop.close)
            stack.callback(self._folder.close)
            self.saver.on_writers(self._folder.open)
            with contextlib.ExitStack() as on_error:
                on_error.callback(self.saver.close)
                self.checkpoint = self._choose(resume)
                self._warn()
                self.position = Position(self._trainer, self._ranks, self.checkpoint)
                yield
                on_error.pop_all()
            self._ranks.in_background.each(self._close)  # The mirror may take any time.

    def end_step(self) -> None:
        if not (
            self._has_stepped or self._has_reader() or self._trainer.args.save_strategy == "no"
        ):
            self.saver.reserve()
        self._is_in_step = self._has_stepped = True
        flags = self._stop.is_listening and self._poll.any(lambda: (self._stop.is_set, False))
        if flags and flags[0] and not self._trainer.control.should_training_stop:
            self.is_interrupted = self._trainer.control.should_training_stop = True
        self.position.end_step()
        self._warn()

    def end_epoch(self) -> None:
        self._is_in_step = False
        self.position.end_epoch()

    def log_save_evaluate(self, stock: Callable[[], None]) -> None:
        """Wrap the Trainer's work after each step and each epoch."""
        trainer = self._trainer
        if self.is_interrupted and self.position.is_cut_short:
            return  # The uninterrupted run has no end of an epoch here.
        stock()
        if self.is_interrupted and self._saved_step != trainer.state.global_step:
            trainer.control.should_save, trainer.control.should_evaluate = True, False
            stock()
        self.saver.finish()
        if rng := self._rng_at_save:  # A resume could not repeat what `on_save` has drawn.
            self._rng_at_save = None
            RNGState().load_state_dict(rng)
        if self._is_in_step:
            self.position.note_stop()

    def save(self, write: Callable[[], None], *, is_extended: bool) -> None:
        is_read = self._ranks.any(is_extended or self._has_reader())
        state = self.position.collect()
        self._saved_step = self._trainer.state.global_step
        self._rng_at_save = RNGState().state_dict()
        self.saver.save(write, state, is_read=is_read, is_extended=is_extended)

    def path(self, step: int) -> str:
        return self._folder.checkpoint(step).address

    def _has_reader(self) -> bool:
        """Tell whether a callback or a push to the Hub needs each folder as soon as it is saved."""
        args, callbacks = self._trainer.args, self._trainer.callback_handler.callbacks
        is_pushed = args.push_to_hub and args.hub_strategy != "end"
        return is_pushed or any(map(compat.reads_folder_on_save, callbacks))

    def _close(self) -> None:
        self.saver.close()
        state, limit = self._trainer.state, self._trainer.args.save_total_limit
        # With a limit of one, the Trainer keeps only the best checkpoint of a finished run.
        best = step_of(state.best_model_checkpoint)
        if (
            self._is_writer
            and limit == 1
            and not self.is_interrupted
            and best in self._folder.steps()
        ):
            self._folder.prune(limit, [best], ())

    def _choose(self, resume: Any) -> str | None:
        chooser = Chooser(self._folder, self._mirror, self._warnings.append)
        if resume is True:
            step = chooser.newest_for_all(self._ranks, is_writer=self._is_writer)
            path = None if step is None else self.path(step)
        elif resume:
            path = given = os.fspath(resume)
            self.saver.on_writers(lambda: _verify_given(given))
            step = step_of(given)
            if step is not None and os.path.abspath(given) != self.path(step):
                step = None  # It is another folder's, so this folder has a new run.
        else:
            path = step = None
        self.saver.on_writers(lambda: self._start_mirror(chooser, step))
        return path

    def _start_mirror(self, chooser: Chooser, step: int | None) -> None:
        if self._mirror is None:
            return
        best = None if step is None else chooser.best_of(step)
        if self._ranks.rank == 0:
            self.saver.mirror = Mirror(self._folder, self._mirror, step, self._warnings.append)
            if step is not None:  # A killed run may not have copied it.
                self.saver.mirror.offer(Kept(step, best, self._trainer.args.save_total_limit))

    def _warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=2)


def _verify_given(path: str) -> None:
    if not os.path.isdir(path):
        raise FileNotFoundError(
            f"resume_from_checkpoint names {path}, which is not a folder. Pass True to resume from "
            "the newest checkpoint, if there is one."
        )
    verify(LocalStore(path))
