"""`StepWriter`: write a collected state as a step, now or in a background job on every rank."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptio._base.memory import Capture
from ckptio._io import snapshot
from ckptio._io.jobs import JobQueue
from ckptio._io.save import queue_snapshot
from ckptio._training.distributed_state import Collected
from ckptio._training.layout import Layout
from ckptio._training.overlap import Overlap
from ckptio._training.ranks import Ranks


class StepWriter:
    """Owns a manager's job queue and snapshot memory.

    Every rank runs the job, even if only rank 0 has something to write. So each can wait for a
    step, or learn that it has failed, without asking the others.
    """

    def __init__(self, ranks: Ranks, *, background: bool, overlap: bool) -> None:
        if overlap and not background:
            raise ValueError("overlap=True needs background=True.")
        self.queue, self._ranks, self._background = JobQueue(), ranks, background
        self._overlap = Overlap() if overlap else None

    def write(
        self,
        step: Layout,
        collected: Collected,
        state: Mapping[str, Any],
        after_commit: Callable[[], None],
    ) -> None:
        """Write what was collected from `state`. Rank 0 then calls `after_commit`."""
        _, live, plan, records = collected
        ranks = self._ranks.in_background if self._background else self._ranks
        late = self._overlap.prepare(state) if self._overlap else None

        def write(captures: list[Capture]) -> None:
            if late:
                ranks.each(late.finish)
            manifest = step.write(captures[1:], plan, ranks)

            def commit() -> None:
                step.commit(captures[0], records, manifest)
                after_commit()

            ranks.first(commit)

        if self._background:
            together = self._ranks.each
            queue_snapshot(live, write, step.store, self.queue, postponed=late, together=together)
        else:
            write(live)

    def release_memory(self) -> None:
        snapshot.pools.pop(self.queue, None)

    def close(self) -> None:
        self.release_memory()
        self._ranks.disconnect()
        if self._overlap:
            self._overlap.close()
