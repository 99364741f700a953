"""Run a function on every rank of a process group, so that all succeed or all raise."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from ckptio._base.errors import CorruptCheckpointError

_T = TypeVar("_T")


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


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error
