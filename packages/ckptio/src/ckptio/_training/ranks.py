"""Run a function on every rank of a process group, so that all succeed or all raise."""

import os
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from ckptio._base import torch_compat
from ckptio._base.errors import CorruptCheckpointError

_T = TypeVar("_T")

_POLL_SECONDS = 0.01


class Ranks:
    """The processes of `group`, or this process alone if that is None.

    Attributes:
        group: The process group.
        rank: This process's rank in it.
        size: The number of processes.
    """

    def __init__(self, group: Any) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a group that this process is in, such as "
                f"torch.distributed.group.WORLD; got {group!r}."
            )
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def each(self, work: Callable[[], _T]) -> list[_T]:
        """Run `work` on all ranks and return their results. If one raises, all raise."""
        if self.size == 1:
            return [work()]
        own_error = None
        outcome: tuple[Any, Exception | None]
        try:
            outcome = work(), None
        except Exception as error:
            own_error, outcome = error, (None, _portable(error))
        outcomes = [outcome] * self.size
        dist.all_gather_object(outcomes, outcome, self.group)
        errors = {rank: error for rank, (_, error) in enumerate(outcomes) if error is not None}
        if not errors:
            return [cast(_T, result) for result, _ in outcomes]
        # Raise other errors before corruption, because `restore` skips corrupt steps.
        failed_rank = min(errors, key=lambda rank: isinstance(errors[rank], CorruptCheckpointError))
        if failed_rank == self.rank and own_error is not None:
            raise own_error
        raise errors[failed_rank] from RuntimeError(
            f"The error below was raised on rank {failed_rank}."
        )

    def first(self, work: Callable[[], _T]) -> _T:
        """Run `work` on rank 0, and return its result, or raise its exception, on all."""
        return self.each(work if self.rank == 0 else lambda: cast(_T, None))[0]


class JobCounter:
    """Lets any rank wait for rank 0's background jobs, without a collective call.

    Every rank calls `expect` for a job, and rank 0 calls `announce` once the job has ended.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._key = ranks, ""
        self._expected = self._seen = 0

    def expect(self) -> None:
        if not self._key:
            self._store = torch_compat.store_of(self._ranks.group)
            self._key = self._ranks.first(lambda: f"ckptio/{os.urandom(8).hex()}")
        self._expected += 1

    def announce(self) -> None:
        self._store.add(self._key, 1)

    def skip(self) -> None:
        """Note that all jobs have ended. The group may be destroyed after this."""
        self._seen = self._expected

    def wait(self) -> None:
        if self._seen >= self._expected or self._ranks.rank == 0:
            return
        store = self._store
        deadline = time.monotonic() + store.timeout.total_seconds()
        # Poll, because a blocking wait would lock the store against torch's own threads.
        while store.add(self._key, 0) < self._expected:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank 0 has not finished its save within {store.timeout}.")
            time.sleep(_POLL_SECONDS)
        self.skip()


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error
