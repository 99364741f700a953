"""Witness the steps after each of a fit's checkpoints, in a hidden folder beside it."""

import contextlib
from collections.abc import Callable
from typing import Any

from ckptio._base.torch_compat import is_initialized_optimizer
from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.loops_compat import Loops
from ckptio._run.journal import Journal
from ckptio._run.naming import MANAGER
from ckptio._run.resume_check import ResumeCheck, new_token
from ckptio._state.witness.recording import Subject
from ckptio._storage.locate import locate

_KEPT = 2  # The newest checkpoint may be unfinished at a kill.


class Checking:
    """Lightning tells a callback no checkpoint's path, so this wraps the Trainer's own method."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._check = ResumeCheck()
        self._token = ""
        self._token_at: int | None = None  # Checkpoints with no step between them share one.
        self._folders: list[Journal] = []

    def token(self) -> str:
        """Return rank 0's token for a checkpoint. All ranks call it."""
        if self._token_at != self._trainer.global_step:
            self._token_at = self._trainer.global_step
            self._token = self._trainer.strategy.broadcast(new_token())
            self._folders = []
        return self._token

    def witness_saves(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(compat.wrapped(self._trainer, "save_checkpoint", self._save))

    def after_restore(self, step: int, token: str, excuse: str) -> None:
        trainer = self._trainer
        if trainer.ckpt_path is None or compat.is_tuned(trainer):
            return  # Tune moves its checkpoints, and changes its trials.
        journals = [_journal_beside(trainer.ckpt_path)]
        name = step, token, trainer.global_rank
        self._check.after_restore(
            self._subject(), journals, name, ranks=trainer.world_size, excuse=excuse
        )

    def close(self) -> None:
        self._check.stop()
        self._check.warn()

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        save(filepath, *args, **kwargs)
        trainer = self._trainer
        if self._token_at != trainer.global_step or compat.is_tuned(trainer):
            return
        journal = _journal_beside(filepath)
        if all(each.folder != journal.folder for each in self._folders):
            journals = self._folders = [*self._folders, journal]
            name = trainer.global_step, self._token, trainer.global_rank
            self._check.after_save(self._subject(), journals, name, _tidy)

    def _subject(self) -> Subject:
        trainer = self._trainer
        module = trainer.lightning_module
        optimizers = list(filter(is_initialized_optimizer, trainer.optimizers))
        limits = trainer.max_epochs, trainer.max_steps
        loaders = Loops(trainer).loaders
        return Subject(optimizers, loaders, lambda: dict(module.named_parameters()), limits)


def _journal_beside(path: Any) -> Journal:
    return Journal(locate(path).parent().child(MANAGER.control), is_own=False)


def _tidy(journal: Journal, step: int, rank: int) -> bool:
    """Remove this rank's old witnesses. Return False for a temporary folder that is gone."""
    own = [each for each in journal.witnesses(journal.folder.list_names()) if each[1] == rank]
    earlier = sorted({number for number, _, _ in own if number < step})
    for number, _, file in own:
        if number != step and number not in earlier[1 - _KEPT :]:
            file.remove()
    return journal.folder.parent().kind() is not None
