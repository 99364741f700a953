"""`Saver`: have the Trainer write into a staging folder, and then commit that folder."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ckptio._base.memory import Capture
from ckptio._format import safetensors
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.writer import Archive
from ckptio._integrations.trainer import compat
from ckptio._integrations.trainer.folders import TRAINER_STATE, OutputFolder, step_of
from ckptio._integrations.trainer.mirror import Kept, Mirror
from ckptio._integrations.trainer.position import RESUME_STATE
from ckptio._io import snapshot
from ckptio._io.jobs import JobQueue
from ckptio._io.manifest import Sealer, versions_in
from ckptio._io.save import ArchiveWriter, queue_snapshot
from ckptio._training.live_state import tensors_in
from ckptio._training.ranks import Ranks


class Saver:
    """Writes one checkpoint at a time. All ranks call each method together.

    The Trainer's own code writes the small files. The weights and the optimizer are only captured
    then, and written with the commit.

    Attributes:
        mirror: Is offered each finished checkpoint.
        staging: While the Trainer writes, the folder that it must take for its output folder.
    """

    def __init__(self, trainer: Any, folder: OutputFolder, ranks: Ranks, *, background: bool):
        self._trainer, self._folder, self._ranks = trainer, folder, ranks
        self._background, self._is_writer = background, trainer.args.should_save
        self._queue, self._sealer = JobQueue(), Sealer()
        self._old_files: set[tuple[str, str]] = set()
        self._unfinished: Kept | None = None
        self._kept: Kept | None = None
        self.mirror: Mirror | None = None
        self.staging: str | None = None

    def on_writers(self, work: Callable[[], object]) -> None:
        """Run `work` on each rank that has a folder to write. If one raises, all ranks raise."""
        self._ranks.each(work if self._is_writer else lambda: None)

    def reserve(self) -> None:
        """Get the snapshot's memory in the background. Call it once the optimizer has a state."""
        if not (self._background and self._is_writer):
            return
        model = self._trainer.model
        weights = [] if hasattr(model, "peft_config") else list(model.parameters())
        tensors = [*weights, *tensors_in(list(self._trainer.optimizer.state.values()))]
        size, devices = sum(each.nbytes for each in tensors), {each.device for each in tensors}
        pool = snapshot.pools.setdefault(self._queue, snapshot.BufferPool())
        self._queue.submit(lambda: pool.reserve(size, devices), self._folder.staging)

    def begin(self) -> None:
        """Wait for the previous save. Call it before a subclass's code can write anything."""
        self._queue.wait()
        step = self._trainer.state.global_step
        self._old_files = set(versions_in(self._folder.checkpoint(step)))

    def save(
        self, write: Callable[[], None], resume_state: object, *, is_read: bool, is_extended: bool
    ) -> None:
        """Stage what `write` saves, and commit it.

        If the folder `is_read` at once, this waits for it, and `finish` must follow. If it
        `is_extended`, it does not count as whole until then.
        """
        step, earlier_error = self._trainer.state.global_step, self._queue.take_error()
        captures: dict[str, Capture] = {}
        self.on_writers(self._folder.clear_staging)
        self._ranks.each(lambda: self._stage(step, write, captures))
        kept = Kept(step, self._point_to_best(step), self._trainer.args.save_total_limit)
        self._sealer, self._unfinished = Sealer(), kept if is_read else None

        def commit(copies: list[Capture]) -> None:
            self._commit(
                step, dict(zip(captures, copies, strict=True)), is_complete=not is_extended
            )
            if not is_read:
                self._rotate(kept)

        def start() -> None:
            self._add_own_files(step, resume_state)
            if self._background and not is_read:
                live, file = list(captures.values()), self._folder.checkpoint(step)
                queue_snapshot(live, commit, file, self._queue)
            else:
                commit(list(captures.values()))
            if error := earlier_error or (self.mirror and self.mirror.refusal):
                raise error

        self.on_writers(start)

    def finish(self) -> None:
        """Take in what other code has changed in the folder, and then delete older ones."""

        def seal(kept: Kept) -> None:
            if (checkpoint := self._folder.checkpoint(kept.newest)).kind():
                self._sealer.seal(checkpoint)
                self._rotate(kept)

        if kept := self._unfinished:
            self._unfinished = None
            self._ranks.any(False)  # Any rank may have added a file.
            self.on_writers(lambda: seal(kept))

    def wait(self) -> None:
        self._queue.wait()
        self._ranks.each(self._queue.raise_error)

    def close(self) -> None:
        """Finish the background work, without the other ranks."""
        self._queue.wait()
        snapshot.pools.pop(self._queue, None)
        try:
            if self.mirror:
                self.mirror.close()
            if self.mirror and (kept := self._kept):  # The mirror may have held one back.
                self._folder.prune(kept.limit, (kept.newest, kept.best), ())
        finally:
            if self._is_writer:
                self._folder.clear_staging()
        self._queue.raise_error()

    def _stage(self, step: int, write: Callable[[], None], captures: dict[str, Capture]) -> None:
        staged = Path(self._folder.staged(step).address)
        staged.mkdir(parents=True, exist_ok=True)

        def take(path: object, suffix: str, make: Callable[[], Capture | None]) -> bool:
            if not isinstance(path, str | os.PathLike) or Path(path).parent != staged:
                return False
            if (name := Path(path).name).endswith(suffix) and (captured := make()):
                captures[name] = captured
            return name in captures

        def optimizer(obj: object, f: object = None, *args: Any, **kwargs: Any) -> bool:
            return take(f, "optimizer.pt", lambda: capture(obj))

        def weights(tensors: Any, filename: object, metadata: Any = None) -> bool:
            return take(filename, ".safetensors", lambda: safetensors.capture(tensors, metadata))

        with self._redirected(), compat.diverted_writes(self._trainer, optimizer, weights):
            write()

    @contextlib.contextmanager
    def _redirected(self) -> Iterator[None]:
        state = self._trainer.state
        self.staging, best = self._folder.staging.address, state.best_model_checkpoint
        try:
            yield
        finally:
            self.staging, state.best_model_checkpoint = None, best

    def _point_to_best(self, step: int) -> int | None:
        """Name the best checkpoint by its final path. The Trainer has looked in the staging one."""
        state = self._trainer.state
        best = state.best_global_step
        if best and (best == step or self._folder.checkpoint(best).kind()):
            output_dir = self._trainer.args.output_dir
            inside = os.path.relpath(self._folder.checkpoint(best).address, output_dir)
            state.best_model_checkpoint = os.path.join(output_dir, inside)
        return step_of(state.best_model_checkpoint)

    def _add_own_files(self, step: int, resume_state: object) -> None:
        staged, final = self._folder.staged(step), self._folder.checkpoint(step)
        # A subclass may have written to the final folder before it called the Trainer's method.
        for name, _ in set(versions_in(final)) - self._old_files:
            os.renames(final.child(name).address, staged.child(name).address)
        self._trainer.state.save_to_json(staged.child(TRAINER_STATE).address)
        ArchiveWriter(staged.child(RESUME_STATE), durable=False)(capture(resume_state))

    def _commit(self, step: int, captures: dict[str, Capture], *, is_complete: bool) -> None:
        staged = self._folder.staged(step)
        try:
            for name, captured in captures.items():
                if name.endswith(".safetensors"):
                    produce = functools.partial(safetensors.write_to, captured)
                    self._sealer.put(staged, name, safetensors.size_of(captured), produce)
                else:
                    archive = Archive(captured, {})
                    self._sealer.put(staged, name, archive.size, archive.write_to)
            self._sealer.seal(staged, is_complete=is_complete)
        except BaseException:
            self._folder.clear_staging()
            raise
        self._folder.publish(step)

    def _rotate(self, kept: Kept) -> None:
        self._kept = kept
        with contextlib.ExitStack() as stack:
            busy: list[int] = []
            if self.mirror:
                self.mirror.offer(kept)
                busy = stack.enter_context(self.mirror.busy())
            self._folder.prune(kept.limit, (kept.newest, kept.best), busy)
