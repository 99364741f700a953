"""Choose the checkpoint to resume from: the newest whole one, here or in the mirror."""

import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path

from ckptio._base.errors import CorruptCheckpointError, unreadable
from ckptio._integrations.trainer.folders import TRAINER_STATE, OutputFolder, step_of, verify
from ckptio._training.ranks import Ranks


class Chooser:
    """Searches a Trainer's folder and its mirror. `warn` is told about what it passes over."""

    def __init__(
        self, folder: OutputFolder, mirror: OutputFolder | None, warn: Callable[[str], None]
    ) -> None:
        self._folder, self._mirror, self._warn = folder, mirror, warn

    def newest_for_all(self, ranks: Ranks, *, is_writer: bool) -> int | None:
        """Return the newest step that every writer has. With `save_on_each_node` there are many."""
        last = math.inf
        while True:
            answers = ranks.each(lambda: [self._newest(last)] if is_writer else [])  # noqa: B023
            if len(steps := {step for answer in answers for step in answer}) == 1:
                return steps.pop()
            if None in steps:
                raise FileNotFoundError(
                    f"The nodes have no checkpoint in common in {self._folder.store}. Copy one to "
                    "all of them, or move them away to start afresh."
                )
            last = min(step for step in steps if step is not None)

    def best_of(self, step: int) -> int | None:
        """Return the best step as of `step`, and fetch it if only the mirror has it."""
        state = json.loads(Path(self._folder.checkpoint(step).address, TRAINER_STATE).read_bytes())
        best = step_of(state.get("best_model_checkpoint"))
        if best is not None and self._mirror and not self._folder.checkpoint(best).kind():
            try:
                self._fetch(self._mirror, best)
            except (CorruptCheckpointError, OSError) as error:
                self._warn(f"The best checkpoint so far could not be fetched: {error}")
        return best

    def _newest(self, last: float) -> int | None:
        here = self._folder.steps()
        there = self._mirrored(has_own=bool(here))
        errors: list[Exception] = []
        for step in sorted({step for step in (*here, *there) if step <= last}, reverse=True):
            try:
                if step in here:
                    verify(self._folder.checkpoint(step))
                    return step
            except CorruptCheckpointError as error:
                self._warn(f"Skipping checkpoint-{step}: {error}")
                errors.append(error)
            try:
                if self._mirror and step in there:
                    self._fetch(self._mirror, step)
                    return step
            except CorruptCheckpointError as error:
                self._warn(f"Skipping the mirror's checkpoint-{step}: {error}")
                errors.append(error)
        if errors:
            problem = "has checkpoints, and all are damaged. To start afresh, move them."
            raise unreadable(str(self._folder.store), problem) from errors[0]
        return None

    def _mirrored(self, *, has_own: bool) -> set[int]:
        if self._mirror is None:
            return set()
        try:
            steps = set(self._mirror.steps()) - set(self._folder.stale_steps())
        except OSError as error:
            if not has_own:
                raise type(error)(
                    f"{self._folder.store} has no checkpoint, and the mirror can't be read: "
                    f"{error} The run may have some there, so it does not start from scratch."
                ) from error
            self._warn(f"The mirror can't be read, and may have newer checkpoints: {error}")
            return set()
        return steps

    def _fetch(self, mirror: OutputFolder, step: int) -> None:
        source = mirror.checkpoint(step)
        try:
            self._folder.receive(source, step)
        except (CorruptCheckpointError, FileNotFoundError) as error:
            raise unreadable(str(source), f"could not be copied whole: {error}") from error
        finally:
            with contextlib.suppress(OSError):
                self._folder.clear_staging()
