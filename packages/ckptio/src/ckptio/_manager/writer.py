"""`StepWriter`: write a state as a step, now or in a background job on every rank."""

import contextlib
import dataclasses
import functools
import time
from typing import Any

from ckptio._base.memory import Capture
from ckptio._base.ranks import ALONE, Ranks
from ckptio._io import snapshot
from ckptio._io.jobs import JobQueue
from ckptio._io.save import queue_snapshot
from ckptio._manager.costs import Costs, Pause, log_save
from ckptio._run.disks import NodeFolder, find_disks, saves_in
from ckptio._run.naming import MANAGER
from ckptio._run.run import Listing, Run
from ckptio._run.writer import RunWriter
from ckptio._state.entries import State
from ckptio._state.overlap import LateCopy, Overlap
from ckptio._state.tensors import is_sharded
from ckptio._state.weights import Masks, Weights
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.frozen import FrozenParameters
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import CapturedStep
from ckptio._step.metadata import RECORD, StepMetadata


@dataclasses.dataclass
class PendingSave:
    """One rank's part of a save, from its capture to its commit.

    Attributes:
        number: The step's number.
        metadata: What is stored with it.
        step: Its contents.
        weights: Where the weights lie in those.
        frozen: What it takes from a shared file, if anything.
        shared: The contents of that file, if it has yet to be written.
        late_copy: The tensors that are copied after `save` has returned.
        pause: How long `save` holds up training.
    """

    number: int
    metadata: StepMetadata
    step: CapturedStep
    weights: Weights
    frozen: FrozenIndex | None
    shared: CapturedStep | None
    late_copy: LateCopy | None
    pause: Pause

    @property
    def name(self) -> str:
        return MANAGER.name(self.number, self.step.layout.suffix)


class StepWriter:
    """Owns a manager's job queue and snapshot memory, and on rank 0 its folders.

    Every rank runs the job, even if only rank 0 has something to write. So each can wait for a
    step, or learn that it has failed, without asking the others.
    """

    def __init__(
        self,
        run: Run,
        checkpointer: Checkpointer,
        *,
        background: bool,
        overlap: bool,
        frozen_once: bool,
    ) -> None:
        if overlap and not background:
            raise ValueError("overlap=True needs background=True.")
        self._run = run
        self._checkpointer = checkpointer
        self._ranks = ALONE
        self._disks = [0]  # For each rank, the first one that shares its folder.
        self._node = NodeFolder(run.folder)
        self._background = background
        self._folders = RunWriter(run)
        self._owned = self._folders.owned
        self._overlap = Overlap() if overlap else None
        self._frozen = FrozenParameters(checkpointer, run.folder.store) if frozen_once else None
        self.masks = Masks()
        self.costs = Costs()
        self.queue = JobQueue()
        self._mirror = self._folders.mirror
        self.restart(None)

    def restart(self, frozen: FrozenIndex | None) -> None:
        """Go on from a restored step. `frozen` is its index, if it came from the first folder."""
        self._has_claimed = False
        self._has_nan = False
        self._folders.restart()
        if self._frozen:
            self._frozen.index = frozen

    def join(self, ranks: Ranks, state: State, *, may_split_up: bool) -> bool:
        """Write with these ranks from now on, unless each turns out to have a run of its own."""
        if ranks is self._ranks or ranks.size == 1:
            self._ranks = ranks
            return True
        self.queue.wait()
        disks = find_disks(self._run.folder, ranks)
        if any(disks) and self._mirror is None:
            has_shards = ranks.any(any(map(is_sharded, state.weights())))
            if may_split_up and len(set(disks)) == ranks.size and not has_shards:
                return False
            raise OSError(
                f"Rank {max(disks)} has another folder than {self._run.folder.store} of rank 0, so "
                "nothing could restore the step. Give all ranks a folder that they share. With a "
                "disk on each node, pass mirror=, a place that all of them reach."
            )
        if self._mirror:
            self._mirror.uploaders.connect(ranks)
        self._ranks = ranks
        self._disks = disks
        return True

    def capture(
        self, number: int, metadata: StepMetadata, state: State, lone_rank: int | None, pause: Pause
    ) -> PendingSave:
        """Pickle the state on every rank. No tensor is copied yet."""
        ranks = self._ranks
        if self._frozen:
            self.queue.wait()
        contents = self._checkpointer.collect(ranks, state)
        frozen = shared = None
        if self._frozen:
            frozen, shared = self._frozen.take_out(ranks, self._disks, state, contents)
        step = self._checkpointer.capture(
            ranks, state, contents, disks=self._disks, lone_rank=lone_rank
        )
        weights = Weights(state, contents, step.captures)
        late_copy = self._overlap.prepare(state) if self._overlap else None
        return PendingSave(number, metadata, step, weights, frozen, shared, late_copy, pause)

    def claim(self, save: PendingSave, position: int | None, *, drops_entries: bool) -> None:
        """On rank 0: own the folder, and see that it has no later step for `restore` to prefer."""
        if not (self._has_claimed and self._background):
            self._run.folder.wait_for_writes()  # Another manager may have been saving here.
        if not self._has_claimed:
            if self._mirror:
                self._mirror.begin(save.number, position)
            self._owned.open(save.number, position)
            self._owned.set_aside_abandoned(save.metadata.went_back_to)
            if drops_entries and save.number == position:
                self._owned.copy_aside(position)
            self._has_claimed = True
        if self._mirror and self._mirror.refusal:
            raise self._mirror.refusal

    def write(self, save: PendingSave) -> None:
        """Write now, or take a snapshot and queue the write."""
        if not self._background:
            self._write(save, self._ranks)
            return
        count = len(save.step.captures)
        live = []
        for part in filter(None, (save.step, save.shared)):
            live += part.captures
            part.captures = []  # The job must not keep live tensors.
        queue_snapshot(
            live,
            functools.partial(self._write_snapshot, save, count, self._ranks.in_background),
            self._run.folder.store.child(save.name),
            self.queue,
            postponed=save.late_copy,
            ranks=self._ranks,
        )
        if save.shared:
            self.release_memory()  # The later snapshots are much smaller.

    def mirror_what_is_missing(self, listing: Listing, ranks: Ranks) -> None:
        """Copy what a killed run has not, unless this process has saved since."""
        if self._mirror:
            self._mirror.uploaders.connect(ranks)
        with self._with_uploaders(ranks):
            ranks.first(self._request_what_is_missing, listing)

    def _request_what_is_missing(self, listing: Listing) -> None:
        if self._mirror is None or self._run.mirror is None or self._mirror.is_writer:
            return
        steps = listing.steps(in_mirror=False)
        newest = max(steps)
        mirrored = {n: step for n, step in listing.steps(in_mirror=True).items() if n == newest}
        own = self._run.folder.metadata(steps[newest])
        if own and not own.is_same_save(self._run.mirror.all_metadata(mirrored).get(newest)):
            self._mirror.request(steps, self._run.folder.describe(steps))

    def release_memory(self) -> None:
        snapshot.pools.pop(self.queue, None)

    def finish(self, ranks: Ranks) -> None:
        """After the last save: finish the mirror, and give up the folders.

        If `ranks` is this process alone, the others may never make the call.
        """
        ranks = ranks.in_background if self._mirror else ranks  # The copy may take any time.
        try:
            with self._with_uploaders(ranks):
                ranks.first(self._folders.finish)
            self._prune_other_disks(ranks)
        finally:
            self._owned.ownership.release()

    def close(self) -> None:
        self.release_memory()
        if self._mirror:
            self._mirror.uploaders.close()
        self._node.ownership.release()
        if self._overlap:
            self._overlap.close()

    def _write_snapshot(
        self, save: PendingSave, count: int, ranks: Ranks, copies: list[Capture]
    ) -> None:
        """The first `count` copies are the step's, and the rest are the shared file's."""
        step = dataclasses.replace(save.step, captures=copies[:count])
        shared = save.shared and dataclasses.replace(save.shared, captures=copies[count:])
        self._write(dataclasses.replace(save, step=step, shared=shared), ranks)

    def _write(self, save: PendingSave, ranks: Ranks) -> None:
        """Check, write, commit and prune."""
        began = time.monotonic()
        checks = ranks.each(lambda: (self._check(save), _size_outside_the_commit(save)))
        has_nan = any(each for each, _ in checks)
        frozen_file = save.frozen.file if save.frozen else ""
        metadata = dataclasses.replace(save.metadata, nan_weights=has_nan, frozen=frozen_file)
        if save.shared:
            self._store(frozen_file, save.shared, ranks)
            self._owned.frozen_files.add(frozen_file)
        save.step.records[RECORD] = metadata.encode()
        if save.frozen:
            save.step.records |= save.frozen.as_records()
        self._store(save.name, save.step, ranks)
        seconds = time.monotonic() - began
        if self._frozen:
            self._frozen.index = save.frozen
        with self._with_uploaders(ranks):
            warning, size = ranks.first(self._prune, save, metadata)
        self._prune_other_disks(ranks)
        if warning:
            self._run.warn(warning)
        self._has_nan = has_nan
        size += sum(each for _, each in checks)
        self.costs.add_save(size, seconds)
        if ranks.rank == 0:
            log_save(
                save.number, self._run.folder.store.child(save.name), size, save.pause, seconds
            )

    def _with_uploaders(self, ranks: Ranks) -> contextlib.AbstractContextManager[None]:
        if self._mirror is None or ranks.size == 1:
            return contextlib.nullcontext()
        return self._mirror.with_all_ranks(is_first=ranks.rank == 0)

    def _prune_other_disks(self, ranks: Ranks) -> None:
        if any(self._disks) and ranks.size > 1:
            kept = ranks.first(saves_in, self._run.folder)
            ranks.together(lambda: self._node.prune(kept) if self._keeps_a_node() else None)

    def _keeps_a_node(self) -> bool:
        return self._ranks.rank > 0 and self._ranks.rank in self._disks

    def _check(self, save: PendingSave) -> bool:
        """Raise if the save must not be written. Tell whether this rank's weights have NaN."""
        if save.late_copy:
            save.late_copy.finish()
        if self._ranks.rank == 0:
            self._owned.confirm(save.number)
        elif self._keeps_a_node():
            self._node.confirm()
        return save.weights.have_nan(save.step.captures, self.masks)

    def _store(self, name: str, step: CapturedStep, ranks: Ranks) -> None:
        index = step.layout(self._run.folder.store.child(name)).write(step, ranks)
        ranks.first(self._commit, name, step, index)

    def _commit(self, name: str, step: CapturedStep, index: Any) -> None:
        if index is not None:  # A writer that has taken over since deletes such shards.
            self._owned.ownership.require()
        step.layout(self._run.folder.store.child(name)).commit(step, index)

    def _prune(self, save: PendingSave, metadata: StepMetadata) -> tuple[str, int]:
        """Apply retention. Return any warning about NaN, and the size of the step's commit."""
        self._owned.add(save.number, save.name, metadata)
        size = self._owned.steps[save.number].size
        if save.shared:
            self._owned.soundness.note(metadata.frozen)
        elif metadata.frozen:
            self._check_shared(metadata.frozen)
        self._folders.prune()
        is_news = metadata.nan_weights and not self._has_nan
        return self._folders.nan_warning(save.number) if is_news else "", size

    def _check_shared(self, name: str) -> None:
        error = self._owned.soundness.damage_in_shared(name)
        if error and self._frozen:
            self._frozen.is_damaged = True
            self._run.warn(f"The next save writes the frozen parameters again: {error}")


def _size_outside_the_commit(save: PendingSave) -> int:
    captures = [*save.step.captures[1:], *(save.shared.captures if save.shared else ())]
    return sum(len(each.pickled) + sum(blob.nbytes for blob in each.blobs) for each in captures)
