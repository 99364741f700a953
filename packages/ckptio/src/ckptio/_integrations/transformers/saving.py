"""`Saver`: have the Trainer write into a staging folder, and then commit that folder."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ckptio._base.memory import Capture
from ckptio._base.ranks import Ranks
from ckptio._base.trees import KeyPath, rebuild
from ckptio._format import safetensors
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.writer import Archive
from ckptio._integrations.transformers import compat
from ckptio._integrations.transformers.output import OutputFolder, step_of
from ckptio._integrations.transformers.resuming import RESUME_STATE
from ckptio._io import snapshot
from ckptio._io.jobs import JobQueue
from ckptio._io.save import ArchiveWriter, queue_snapshot
from ckptio._run.retention import TotalLimit
from ckptio._state.handlers import resolve
from ckptio._state.tensors import storage_of, storages_in, tensors_in
from ckptio._state.weights import Masks, Weights
from ckptio._step.layout import CapturedStep
from ckptio._step.manifest import Sealer, versions_in
from ckptio._step.plain_shards import capture_shards, write_shards
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.trainer_layout import TRAINER_STATE

_TORCH_FILES = "optimizer.pt", "optimizer.bin", "pytorch_model_fsdp.bin"


class Saver:
    """Writes one checkpoint at a time. All ranks call each method together.

    The Trainer's own code writes the small files. The weights and the optimizer are only captured
    then, and written with the commit.

    Attributes:
        staging: While the Trainer writes, the folder that it must take for its output folder.
    """

    def __init__(self, trainer: Any, folder: OutputFolder, ranks: Ranks, *, background: bool):
        self._trainer = trainer
        self._folder = folder
        self._ranks = ranks
        self._masks = Masks()
        self._masks.learn(trainer.model.parameters())
        self._background = background
        self._is_writer = trainer.args.should_save
        self._queue = JobQueue()
        self._sealer = Sealer()
        self._old_files: set[tuple[str, str]] = set()
        self._unfinished: TotalLimit | None = None
        self.staging: str | None = None

    def on_writers(self, work: Callable[[], object]) -> None:
        """Run `work` on each rank that has a folder to write. If one raises, all ranks raise."""
        self._ranks.together(work if self._is_writer else lambda: None)

    def reserve(self) -> None:
        """Get the snapshot's memory in the background. Call it once the optimizer has a state."""
        if not (self._background and self._is_writer) or self._trainer.is_fsdp_enabled:
            return
        model = self._trainer.model
        weights = [] if hasattr(model, "peft_config") else list(model.parameters())
        tensors = [*weights, *tensors_in(list(self._trainer.optimizer.state.values()))]
        size = sum(each.nbytes for each in tensors)
        devices = {each.device for each in tensors}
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
        step = self._trainer.state.global_step
        earlier_error = self._queue.take_error()
        self.on_writers(self._folder.staging.remove)
        captures, shards = self._ranks.together(self._stage, step, write)
        best = self._point_to_best(step)
        retention = TotalLimit(self._trainer.args.save_total_limit, step, best)
        self._sealer = Sealer(self._folder.nan_retry_from)
        self._unfinished = retention if is_read else None
        is_queued = self._background and not is_read
        if self._trainer.is_fsdp_enabled:
            trained = (each for each in self._trainer.model.parameters() if each.requires_grad)
            self._sealer.nan_weights = self._ranks.any(self._masks.finds_nan(trained))
        if shards:
            self._write_shards(step, shards, is_queued=is_queued)

        def start() -> None:
            self._add_own_files(step, resume_state)
            self._folder.begin_save()
            live = list(captures.values())
            weights = self._find_weights(captures)
            commit = functools.partial(
                self._commit, retention, list(captures), weights, is_complete=not is_extended
            )
            if is_queued and self._trainer.is_fsdp_enabled:  # See `_apart_from_live`.
                self._queue.submit(lambda: commit(live), self._folder.checkpoint(step))
            elif is_queued:
                queue_snapshot(live, commit, self._folder.checkpoint(step), self._queue)
            else:
                commit(live)
            mirror = self._folder.writer.mirror
            if error := earlier_error or (mirror and mirror.refusal):
                raise error

        self.on_writers(start)

    def finish(self) -> None:
        """Take in what other code has changed in the folder, and then delete older ones."""

        def seal(retention: TotalLimit) -> None:
            checkpoint = self._folder.checkpoint(retention.newest)
            if checkpoint.kind():
                self._sealer.seal(checkpoint)
                self._folder.prune(retention)

        if retention := self._unfinished:
            self._unfinished = None
            self._ranks.any(False)  # Any rank may have added a file.
            self.on_writers(lambda: seal(retention))

    def wait(self) -> None:
        self._queue.wait()
        self._ranks.together(self._queue.raise_error)

    def close(self) -> None:
        """Finish the background work, without the other ranks."""
        self._queue.wait()
        snapshot.pools.pop(self._queue, None)
        try:
            self._folder.writer.finish()
        finally:
            if self._is_writer:
                self._folder.staging.remove()
        self._queue.raise_error()

    def _write_shards(self, step: int, shards: dict[str, CapturedStep], *, is_queued: bool) -> None:
        """Every rank writes its part of each sharded folder into the staged checkpoint."""
        ranks = self._ranks.in_background if is_queued else self._ranks
        live = [each for part in shards.values() for each in part.captures]
        counts = [len(part.captures) for part in shards.values()]
        parts = {name: dataclasses.replace(part, captures=[]) for name, part in shards.items()}
        sealer = self._sealer
        sealer.lacks_files = True

        def write(captures: list[Capture]) -> None:
            rest = iter(captures)
            for (name, part), count in zip(parts.items(), counts, strict=True):
                own = dataclasses.replace(part, captures=list(itertools.islice(rest, count)))
                write_shards(ranks, ShardedLayout(self._folder.staged(step).child(name)), own)
            sealer.lacks_files = False

        if is_queued:
            queue_snapshot(live, write, self._folder.staging, self._queue, ranks=self._ranks)
        else:
            write(live)

    def _stage(
        self, step: int, write: Callable[[], None]
    ) -> tuple[dict[str, Capture], dict[str, CapturedStep]]:
        """Run the Trainer's save. Return the large files and the folders that were captured."""
        captures: dict[str, Capture] = {}
        shards: dict[str, CapturedStep] = {}
        staged = Path(self._folder.staged(step).address)
        staged.mkdir(parents=True, exist_ok=True)

        def take(
            path: object, suffix: str | tuple[str, ...], make: Callable[[], Capture | None]
        ) -> bool:
            if not isinstance(path, str | os.PathLike) or Path(path).parent != staged:
                return False
            name = Path(path).name
            captured = make() if name.endswith(suffix) else None
            if captured:
                captures[name] = captured
            return name in captures

        def optimizer(obj: object, f: object = None, *args: Any, **kwargs: Any) -> bool:
            return take(f, _TORCH_FILES, lambda: capture(self._apart_from_live(obj)))

        def weights(tensors: Any, filename: object, metadata: Any = None) -> bool:
            def make() -> Capture | None:
                return safetensors.capture(self._apart_from_live(tensors), metadata)

            return take(filename, ".safetensors", make)

        def sharded(state_dict: dict[str, Any], *, storage_writer: Any = None, **_: Any) -> bool:
            path = Path(getattr(storage_writer, "path", ""))
            if path.parent == staged:
                shards[path.name] = capture_shards(self._ranks, state_dict, self._trainer.model)
            return path.parent == staged

        with self._redirected(), compat.diverted_writes(self._trainer, optimizer, weights, sharded):
            write()
        return captures, shards

    def _apart_from_live(self, contents: Any) -> Any:
        """What FSDP has gathered is a copy already. Copy the rest, in place of a snapshot."""
        trainer = self._trainer
        if not trainer.is_fsdp_enabled:
            return contents
        model = trainer.model
        live = storages_in([*model.parameters(), *model.buffers(), trainer.optimizer.state])

        def on_host(path: KeyPath, node: Any, twin: Any) -> Any:
            return node.to("cpu", copy=storage_of(node) in live) if torch.is_tensor(node) else node

        return rebuild(contents, contents, on_host)

    @contextlib.contextmanager
    def _redirected(self) -> Iterator[None]:
        state = self._trainer.state
        self.staging = self._folder.staging.address
        best = state.best_model_checkpoint
        try:
            yield
        finally:
            self.staging = None
            state.best_model_checkpoint = best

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
        staged = self._folder.staged(step)
        final = self._folder.checkpoint(step)
        # A subclass may have written to the final folder before it called the Trainer's method.
        for name, _ in set(versions_in(final)) - self._old_files:
            os.renames(final.child(name).address, staged.child(name).address)
        self._trainer.state.save_to_json(staged.child(TRAINER_STATE).address)
        ArchiveWriter(staged.child(RESUME_STATE), durable=False)(capture(resume_state))

    def _find_weights(self, captures: dict[str, Capture]) -> Weights:
        """Locate the weights for the commit to check. Check those that are not captured now."""
        state = resolve({"model": self._trainer.model, "optimizer": self._trainer.optimizer})
        if not any(name.endswith(".safetensors") for name in captures):
            trained = (each for each in self._trainer.model.parameters() if each.requires_grad)
            self._sealer.nan_weights |= self._masks.finds_nan(trained)
        return Weights(state, (), list(captures.values()))

    def _commit(
        self,
        retention: TotalLimit,
        names: list[str],
        weights: Weights,
        captures: list[Capture],
        *,
        is_complete: bool,
    ) -> None:
        """Write the captured files, commit the folder, and prune unless `finish` will."""
        staged = self._folder.staged(retention.newest)
        if self._sealer.lacks_files:  # The shards' job has failed, and has the error.
            self._folder.staging.remove()
            return
        try:
            self._sealer.nan_weights |= weights.have_nan(captures, self._masks)
            for name, captured in zip(names, captures, strict=True):
                if name.endswith(".safetensors"):
                    produce = functools.partial(safetensors.write_to, captured)
                    self._sealer.put(staged, name, safetensors.size_of(captured), produce)
                else:
                    archive = Archive(captured, {})
                    self._sealer.put(staged, name, archive.size, archive.write_to)
            self._sealer.seal(staged, is_complete=is_complete)
        except BaseException:
            self._folder.staging.remove()
            raise
        self._folder.commit(retention.newest)
        if self._unfinished is None:
            self._folder.prune(retention)
