"""`OutputFolder`: a Trainer's `output_dir` as a run, for a rank that writes to it."""

from collections.abc import Callable
from pathlib import Path

from ckptio._base.errors import CorruptCheckpointError, unreadable
from ckptio._base.ranks import ALONE
from ckptio._run.choosing import UNUSABLE, Chooser
from ckptio._run.folder import RunFolder
from ckptio._run.journal import Journal
from ckptio._run.naming import TRAINER
from ckptio._run.retention import TotalLimit
from ckptio._run.run import Run
from ckptio._run.writer import RunWriter
from ckptio._step.trainer_layout import STAGING, TrainerLayout
from ckptio._storage.store import Store


def step_of(path: str | None) -> int | None:
    match = TRAINER.step.fullmatch(Path(path or "").name)
    return int(match[1]) if match else None


class OutputFolder:
    """The folder on a disk, and perhaps a mirror.

    With `save_on_each_node` every node has such a folder, and only one `feeds_mirror`.

    Attributes:
        store: The folder.
        staging: Where checkpoints are built.
        writer: Prunes the folder, and feeds the mirror.
        nan_retry_from: As in `StepMetadata`.
    """

    def __init__(
        self, store: Store, mirror: Store | None, warn: Callable[[str], None], *, feeds_mirror: bool
    ) -> None:
        self.store = store
        self.staging = store.child(STAGING)
        self._run = Run(RunFolder(store, TRAINER), mirror, warn)
        self.writer = RunWriter(self._run if feeds_mirror else Run(self._run.folder, None, warn))
        self._owned = self.writer.owned
        self._resumed_from: int | None = None
        self._has_saved = False
        self._has_nan = False
        self._has_left_nan = False
        self._is_new_run = False
        self.nan_retry_from: tuple[int, ...] = ()

    def checkpoint(self, step: int) -> Store:
        return self.store.child(TRAINER.name(step))

    def journals(self) -> list[Journal]:
        return self._run.journals()

    def staged(self, step: int) -> Store:
        return self.staging.child(TRAINER.name(step))

    def open(self) -> None:
        """Become the one writer, and finish or clear what a killed one has left."""
        self._owned.claim(is_contested=True)
        for step in map(step_of, self.staging.list_names()):
            if step is not None and TrainerLayout(self.staged(step)).commit_file().kind():
                self.commit(step)
        self.staging.remove()

    def close(self) -> None:
        self._owned.ownership.release()

    def newest(self, last: float) -> int | None:
        """Return the newest whole step up to `last`, and fetch it if the mirror has it."""
        chooser = Chooser(self._run, ALONE, last=last)
        while candidate := chooser.propose():
            if chooser.go_back_if_nan(candidate):
                self._has_left_nan = True
                continue
            try:
                if candidate.is_mirrored:
                    self._fetch(self._run.store_of(candidate), candidate.number)
                else:
                    TrainerLayout(self._run.store_of(candidate)).verify()
                return candidate.number
            except UNUSABLE as error:
                chooser.reject(candidate, error)
        return None

    def start_from(self, step: int | None, limit: int | None) -> None:
        """Bring the folder and the mirror level, as of the resumed `step`."""
        self._resumed_from = step
        self._is_new_run = step is None
        if step is not None:
            retries = TrainerLayout(self.checkpoint(step)).metadata().nan_retry_from
            self.nan_retry_from = (*retries, step) if self._has_left_nan else retries
        mirror = self.writer.mirror
        if self._run.mirror is None:
            return
        if step is None:
            try:
                self._run.mirror.require_none_from(0)
            except FileExistsError:
                raise
            except OSError:
                pass  # It is asked again before anything is copied.
            return
        best = self._fetch_best(self._run.mirror, step)
        if mirror:  # A killed run may not have copied them.
            folder = self._run.folder
            folder.retention = TotalLimit(limit, step, best)
            steps = {number: each for number, each in folder.steps().items() if number <= step}
            mirror.is_writer = True
            mirror.request(steps, folder.all_metadata(steps))

    def begin_save(self) -> None:
        """Have the mirror drop what the run has gone back from, now that it saves."""
        mirror = self.writer.mirror
        if mirror and not (self._has_saved or mirror.refusal):
            start = self._resumed_from
            mirror.begin(0 if start is None else start + 1, start)
        self._has_saved = True

    def commit(self, step: int) -> None:
        """Rename a staged checkpoint into place. It takes over from any at or after its step."""
        self._owned.ownership.require()
        self._owned.scan()
        if self._is_new_run:  # The folder's checkpoints are another run's.
            self._owned.set_aside(self._owned.steps, for_good=True)
            self._is_new_run = False
        self._owned.set_aside(number for number in self._owned.steps if number > step)
        TrainerLayout(self.checkpoint(step)).commit(self.staged(step))
        self.staging.remove()

    def prune(self, retention: TotalLimit) -> None:
        self._run.folder.retention = retention
        self._owned.scan()  # The user's code may have changed the folder.
        self.writer.prune()
        newest = self._run.folder.metadata(self._owned.steps[retention.newest])
        has_nan = bool(newest and newest.nan_weights)
        if has_nan and not self._has_nan:
            self._run.warn(self.writer.nan_warning(retention.newest))
        self._has_nan = has_nan

    def keep_only(self, step: int) -> None:
        """Delete the other checkpoints from the disk, if it has this one."""
        self._run.folder.retention = TotalLimit(1, step, step)
        self._owned.scan()
        self._owned.prune()
        self._owned.prune_stale()

    def _fetch_best(self, mirror: RunFolder, step: int) -> int | None:
        """Return the best step as of `step`, and fetch it if only the mirror has it."""
        state = TrainerLayout(self.checkpoint(step)).trainer_state()
        best = step_of(state.get("best_model_checkpoint"))
        if best is not None and not self.checkpoint(best).kind():
            try:
                self._fetch(mirror.store.child(TRAINER.name(best)), best)
            except (CorruptCheckpointError, OSError) as error:
                self._run.warn(f"The best checkpoint so far could not be fetched: {error}")
        return best

    def _fetch(self, source: Store, step: int) -> None:
        self._owned.ownership.require()
        try:
            TrainerLayout(source).copy(self.checkpoint(step))
        except UNUSABLE as error:
            raise unreadable(str(source), f"could not be copied whole: {error}") from error
