"""Run a function on every rank of a process group, so that all succeed or all raise."""

import datetime
import functools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist

from ckptio._base import dist_compat
from ckptio._base.errors import CorruptCheckpointError
from ckptio._base.meetings import pauses

_P = ParamSpec("_P")
_T = TypeVar("_T")
_R = TypeVar("_R")

_Outcome = tuple[Any, Exception | None]

_TIMEOUT = datetime.timedelta(minutes=30)  # torch's default for gloo. The user's may be longer.
# A write may take any time, and a dead rank is noticed by its closed connection.
_BACKGROUND_TIMEOUT = datetime.timedelta(days=1)
_FIRST_PART_BYTES = 16 << 10


class Ranks:
    """The processes of `group`, or this process alone if that is None.

    Messages go over a gloo group of this object's own, which the first message creates. So they
    never wait for a GPU, and never come between the training group's collectives.

    Attributes:
        rank: This process's rank in it.
        size: The number of processes.
    """

    def __init__(self, group: Any, timeout: datetime.timedelta = _TIMEOUT) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a group that this process is in, such as "
                f"torch.distributed.group.WORLD; got {group!r}."
            )
        self._timeout = timeout
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self._store = dist_compat.store_of(group) if self.size > 1 else None
        self._members = [] if group is None else dist.get_process_group_ranks(group)

    @property
    def members(self) -> list[int]:
        """Each process's rank in the whole job."""
        return self._members or [dist.get_rank() if is_distributed() else 0]

    def together(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `work` on all ranks, and return this rank's result. If one raises, all raise."""
        if self.size == 1:
            return work(*args, **kwargs)
        outcome = _attempt(lambda: work(*args, **kwargs))
        if self.any(outcome[1] is not None):
            self._send_around((None, outcome[1]), list)
        return cast(_T, outcome[0])

    def each(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> list[_T]:
        """As `together`, but return the results of all ranks."""
        return self.exchange(lambda: work(*args, **kwargs), lambda results: [results] * self.size)

    def first(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `work` on rank 0, and return its result, or raise its exception, on all."""
        result = self.exchange(
            lambda: None if self.rank else work(*args, **kwargs),
            lambda results: results[:1] * self.size,
        )
        return cast(_T, result)

    def broadcast(self, work: Callable[[], _T]) -> _T:
        """As `first`, for a large result. The ranks pass it on, so rank 0 sends few copies."""
        if self.size == 1:
            return work()
        data = bytearray()

        def pack() -> int:
            data.extend(pickle.dumps(work()))
            return len(data)

        data.extend(bytes(self.first(pack) - len(data)))
        self._group.broadcast([torch.frombuffer(data, dtype=torch.uint8)]).wait()
        return cast(_T, pickle.loads(data))

    def exchange(self, work: Callable[[], _T], reply: Callable[[list[_T]], Sequence[_R]]) -> _R:
        """Run `work` on all ranks. On rank 0, `reply` turns their results into one for each."""
        if self.size == 1:
            return reply([work()])[0]
        return self._send_around(_attempt(work), reply)

    def _send_around(self, own: _Outcome, reply: Callable[[list[Any]], Sequence[_R]]) -> _R:
        if self.rank:
            self._send(_pickled(own), 0)
            result, failed_rank = self._receive(0)
        else:
            answers = _answers([own, *map(self._receive, range(1, self.size))], reply)
            for rank, answer in enumerate(answers[1:], 1):
                self._send(_pickled(answer), rank)
            result, failed_rank = answers[0]
        if failed_rank is None:
            return cast(_R, result)
        if failed_rank == self.rank:
            raise own[1] or result
        raise result from RuntimeError(f"The error below was raised on rank {failed_rank}.")

    def any(self, flag: bool) -> bool:
        """Tell whether `flag` is set on any rank. This is cheap enough for every step."""
        return bool(self.add_up([int(flag)])[0])

    def add_up(self, counts: list[int]) -> list[int]:
        """Return the sum of each count over all ranks."""
        if self.size == 1:
            return counts
        sums = torch.tensor(counts, device="cpu")
        self._group.allreduce([sums]).wait()
        return sums.tolist()

    @functools.cached_property
    def in_background(self) -> "Ranks":
        """The same ranks with a group of their own, for a job queue. All ask for it together."""
        return self.on_a_new_line()

    def on_a_new_line(self) -> "Ranks":
        other = Ranks(None, _BACKGROUND_TIMEOUT)
        other.rank = self.rank
        other.size = self.size
        other._store = self._store
        other._members = self._members
        other.any(False)  # Connect now, so that the groups are made in the same order on all ranks.
        return other

    def disconnect(self) -> None:
        for name in "_group", "in_background":
            vars(self).pop(name, None)

    @functools.cached_property
    def _group(self) -> Any:
        # Not `new_group`, which ranks outside the user's group would have to call too.
        store: Any = self._store
        timeout = max(self._timeout, store.timeout)
        try:
            name = self._agree_on_a_name(dist.PrefixStore("ckptio/lines", store))
            keys = dist.PrefixStore(f"ckptio/{name}", store)
            return dist.ProcessGroupGloo(keys, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "The ranks could not connect over gloo. Check that all of them make this call, and "
                "set GLOO_SOCKET_IFNAME to the network interface that joins their machines."
            ) from error

    def _agree_on_a_name(self, store: Any) -> str:
        """Under torchrun the store outlives an attempt, so no key in it is taken to be new."""
        own = os.urandom(8).hex()
        if self.rank:
            store.set(f"asks/{self.rank}", own)
            name: str = store.get(f"answer/{own}").decode()
            store.add(f"{name}/told", 1)
            return name
        asks = [f"asks/{rank}" for rank in range(1, self.size)]
        answered: set[bytes] = set()
        for waited in pauses():
            if store.add(f"{own}/told", 0) == len(asks):
                break
            if waited > store.timeout.total_seconds():
                raise RuntimeError("A rank has not come.")
            for question in set(store.multi_get(asks)) - answered:
                store.set(f"answer/{question.decode()}", own)
                answered.add(question)
        return own

    def _send(self, data: bytes, rank: int) -> None:
        """Each part costs a wake-up, so the first has the size and all of a short message."""
        whole = bytearray(len(data).to_bytes(8, "little") + data).ljust(_FIRST_PART_BYTES)
        tensor = torch.frombuffer(whole, dtype=torch.uint8)
        for part in tensor[:_FIRST_PART_BYTES], tensor[_FIRST_PART_BYTES:]:
            if len(part):
                self._group.send([part], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        first = self._receive_part(_FIRST_PART_BYTES, rank)
        rest = 8 + int.from_bytes(first[:8], "little") - _FIRST_PART_BYTES
        return pickle.loads(first[8:] + (self._receive_part(rest, rank) if rest > 0 else b""))

    def _receive_part(self, size: int, rank: int) -> bytearray:
        data = bytearray(size)
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return data


ALONE = Ranks(None)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _attempt(work: Callable[[], object]) -> _Outcome:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _answers(
    outcomes: list[_Outcome], reply: Callable[[list[Any]], Sequence[Any]]
) -> list[tuple[Any, int | None]]:
    """Return each rank's reply and None, or else one error and the rank that has raised it."""
    errors = {rank: error for rank, (_, error) in enumerate(outcomes) if error is not None}
    if not errors:
        replies, error = _attempt(lambda: reply([result for result, _ in outcomes]))
        if error is None:
            return [(each, None) for each in replies]
        errors = {0: error}
    # Raise other errors before corruption, because `restore` skips corrupt steps.
    rank = min(errors, key=lambda rank: isinstance(errors[rank], CorruptCheckpointError))
    return [(errors[rank], rank)] * len(outcomes)


def _pickled(message: tuple[Any, Any]) -> bytes:
    return pickle.dumps([portable(x) if isinstance(x, Exception) else x for x in message])


def portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error
