"""`StepWriter`: write a state as a step, now or in a background job on every rank."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ckptio._base.memory import Capture
from ckptio._io import snapshot
from ckptio._io.jobs import JobQueue
from ckptio._io.save import queue_snapshot
from ckptio._manager.folder import step_name
from ckptio._manager.metadata import RECORD, StepMetadata
from ckptio._manager.mirror import Mirror
from ckptio._manager.owned import OwnedFolder
from ckptio._manager.retention import Retention, last_good
from ckptio._manager.run import Run
from ckptio._training.distributed_state import Collected, DistributedState
from ckptio._training.frozen import Division, FrozenParameters
from ckptio._training.frozen_index import FrozenIndex
from ckptio._training.layout import Layout
from ckptio._training.overlap import Overlap
from ckptio._training.ranks import Ranks


class StepWriter:
    """Owns a manager's job queue and snapshot memory, and on rank 0 its folders.

    Every rank runs the job, even if only rank 0 has something to write. So each can wait for a
    step, or learn that it has failed, without asking the others.
    """

    def __init__(
        self,
        run: Run,
        retention: Retention,
        distributed: DistributedState,
        warn: Callable[[str], None],
        *,
        background: bool,
        overlap: bool,
        frozen_once: bool,
    ) -> None:
        if overlap and not background:
            raise ValueError("overlap=True needs background=True.")
        folder, *second = run.folders
        self.queue, self._background, self._warn = JobQueue(), background, warn
        self._distributed, self._ranks = distributed, distributed.ranks
        self._owned = OwnedFolder(folder, retention)
        self.mirror = Mirror(folder, second[0], retention, warn) if second else None
        self._overlap = Overlap() if overlap else None
        self._frozen = FrozenParameters(distributed, folder.store) if frozen_once else None
        self.restart(None)

    def restart(self, frozen: FrozenIndex | None) -> None:
        """Go on from a restored step. `frozen` is its index, if it came from the first folder."""
        self._has_begun = self._has_committed = False
        self._nan_in: list[str] = []
        if self._frozen:
            self._frozen.index = frozen

    def collect(self, state: Mapping[str, Any]) -> Division:
        if self._frozen is None:
            return Division(self._distributed.collect(state))
        self.queue.wait()
        return self._frozen.divide(state)

    def prepare(self, step: int, position: int | None, metadata: StepMetadata) -> None:
        """On rank 0: own the folder, and see that it has no later step for `restore` to prefer."""
        if not (self._has_begun and self._background):
            self._owned.folder.wait_for_writes()  # Another manager may have been saving here.
        if not self._has_begun:
            if self.mirror:
                self.mirror.begin(step, position)
            self._owned.open(step, position)
            self._owned.set_aside_abandoned(metadata.went_back_to)
            self._has_begun = True
        if self.mirror and self.mirror.refusal:
            raise self.mirror.refusal

    def write(
        self, number: int, metadata: StepMetadata, division: Division, state: Mapping[str, Any]
    ) -> None:
        """Write what was collected from `state`."""
        ranks = self._ranks.in_background if self._background else self._ranks
        late = self._overlap.prepare(state) if self._overlap else None
        step, index, shared = division
        live, count = [*step.captures, *(shared.captures if shared else ())], len(step.captures)
        step, shared = step._replace(captures=[]), shared and shared._replace(captures=[])
        name = step_name(number, step.layout.suffix)

        def write(captures: list[Capture]) -> None:
            def check() -> bool:
                if late:
                    late.finish()
                if ranks.rank == 0:
                    self._owned.confirm(number)
                return step.weights.have_nan(captures[:count])

            has_nan, frozen = any(ranks.each(check)), index.file if index else ""
            final = dataclasses.replace(metadata, nan_weights=has_nan, frozen=frozen)
            if shared:
                self._store(frozen, shared, captures[count:], {}, ranks)
                self._owned.frozen_files.add(frozen)
            records = {RECORD: final.encode(), **(index.as_records() if index else {})}
            self._store(name, step, captures[:count], records, ranks)
            if self._frozen:
                self._frozen.index = index
            if warning := ranks.first(lambda: self._after_commit(number, name, final)):
                self._warn(warning)
            self._nan_in = final.nan_in

        if not self._background:
            write(live)
            return
        file, together = self._owned.folder.store.child(name), self._ranks.each
        is_newly_nan = not set(metadata.nan_in) <= set(self._nan_in)
        queue_snapshot(live, write, file, self.queue, postponed=late, together=together)
        if shared:
            self.release_memory()  # The later snapshots are much smaller.
        if is_newly_nan:
            self.queue.wait()  # So that this save can warn.

    def release_memory(self) -> None:
        snapshot.pools.pop(self.queue, None)

    def finish(self) -> None:
        """On rank 0, after the last save: finish the mirror, and give up the folders."""
        try:
            if self.mirror:
                self._tidy()  # A late score may have made another step the best.
                self.mirror.close()
        finally:
            self._tidy()
            self._owned.ownership.release()

    def close(self) -> None:
        self.release_memory()
        self._ranks.disconnect()
        if self._overlap:
            self._overlap.close()

    def _store(
        self,
        name: str,
        collected: Collected,
        captures: list[Capture],
        records: Mapping[str, bytes],
        ranks: Ranks,
    ) -> None:
        layout: Layout = self._owned.folder.layout(name)
        manifest = layout.write(captures[1:], collected.plan, ranks)

        def commit() -> None:
            if manifest is not None:  # A writer that has taken over since deletes such shards.
                self._owned.ownership.require()
            layout.commit(captures[0], {**collected.records, **records}, manifest)

        ranks.first(commit)

    def _after_commit(self, number: int, name: str, metadata: StepMetadata) -> str:
        """Apply retention, and return the warning that is due if more has gone NaN."""
        self._owned.add(number, name, metadata)
        self._has_committed = True
        self._prune()
        if set(metadata.nan_in) <= set(self._nan_in):
            return ""
        good = last_good(self._owned.describe())
        way_out = "No good step is left." if good is None else f"The last good step, {good}, stays."
        return f"Step {number} has NaN in its {' and '.join(metadata.nan_in)}. {way_out}"

    def _prune(self) -> None:
        owned, mirror = self._owned, self.mirror
        owned.prune((lambda kept: mirror.offer(owned.steps, kept)) if mirror else None)

    def _tidy(self) -> None:
        """Delete the steps that were in use at the last save. This is only housekeeping."""
        with contextlib.suppress(OSError):
            if self._has_committed:
                self._prune()
                self._owned.folder.control.remove_if_empty()
