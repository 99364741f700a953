"""Find out whether all ranks make a call, without hanging if only some of them do.

A rank that skips a call leaves no trace, so those that have come can only wait for a while. They
meet in the process group's store, and leave it with the same answer.
"""

import enum
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ckptio._base import dist_compat

PATIENCE_SECONDS = 10.0  # For ranks that have given no sign of coming.
_WITH_COMPANY = 6  # How many times as long to wait once a second rank has come.
_ALL = b"all"


class Turnout(enum.Enum):
    ALL = "All ranks have come."
    SOME = "A rank has stayed away."
    LATE = "All ranks have come, but rank 0 had gone on by then."


class Meetings:
    """The meetings of one process group. Get it from `meetings_of`.

    Under torchrun the store outlives an attempt. So every key starts with a random name that rank
    0 has drawn, and a rank ignores a name under which an earlier process has had its rank.
    """

    def __init__(self, group: Any) -> None:
        self._rank = dist.get_rank(group)
        self._size = dist.get_world_size(group)
        self._store: Any = dist.PrefixStore("ckptio/meetings", dist_compat.store_of(group))
        self._name = os.urandom(8).hex()
        self._latest: dict[str, tuple[object, int]] = {}  # Each topic's occasion, and its count.
        self._attended: set[tuple[str, str]] = set()
        self._missed: set[str] = set()
        if self._rank == 0:
            self._store.set("scope", self._name)

    def announce(self, place: str) -> None:
        """Let the others know that rank 0 uses this place."""
        if self._rank == 0:
            self._store.set(f"{self._name}/{place}", "")

    def is_announced(self, place: str) -> bool:
        scope = self._scope()
        return bool(scope and self._store.check([f"{scope}/{place}"]))

    def meet(self, place: str, call: str, occasion: object, longest: float) -> Turnout:
        """Wait for the others to make the same call. One that is expected gets `longest`."""
        topic = f"{place}/{call}"
        last, count = self._latest.get(topic, (None, 0))
        count = count + 1 if last == occasion else 1
        self._latest[topic] = occasion, count
        key = f"{topic}/{occasion}/{count}"
        longest = min(longest, self._store.timeout.total_seconds() / 2)
        scope = ""
        turnout = Turnout.SOME
        for waited in pauses():
            if (current := self._scope()) != scope:
                scope = current
                self._arrive(scope, topic, key)
            is_over = waited >= self._patience(scope, place, topic, longest)
            if found := self._look(f"{scope}/{key}", is_over=is_over) if scope else None:
                turnout = found
            if found or is_over:
                break
        if turnout is not Turnout.ALL:
            self._missed.add(topic)
        return turnout

    def _scope(self) -> str:
        if not self._store.check(["scope"]):
            return ""
        scope: str = self._store.get("scope").decode()
        holder = self._store.compare_set(f"{scope}/rank/{self._rank}", "", self._name)
        return scope if holder.decode() == self._name else ""

    def _arrive(self, scope: str, topic: str, key: str) -> None:
        if (scope, topic) not in self._attended:
            self._attended.add((scope, topic))
            self._store.add(f"{scope}/{topic}/callers", 1)
        self._store.add(f"{scope}/{key}/count", 1)

    def _patience(self, scope: str, place: str, topic: str, longest: float) -> float:
        callers = self._store.add(f"{scope}/{topic}/callers", 0) if scope else 1
        if callers == self._size:
            return longest
        if topic in self._missed:
            return 0
        is_waiting_for_first = self._rank and not self._store.check([f"{scope}/{topic}/first"])
        if self._rank == 0:
            self._store.set(f"{scope}/{topic}/first", "")
        elif is_waiting_for_first and self.is_announced(place):
            return longest  # Rank 0 often has more to do, such as an evaluation.
        return min(PATIENCE_SECONDS * (_WITH_COMPANY if callers > 1 else 1), longest)

    def _look(self, key: str, *, is_over: bool) -> Turnout | None:
        """Only rank 0 declares that all have come. Any rank may call the meeting off."""
        store = self._store
        are_all_here = store.add(f"{key}/count", 0) == self._size
        if are_all_here and self._rank == 0:
            store.compare_set(f"{key}/result", "", _ALL.decode())
        elif is_over:
            store.compare_set(f"{key}/result", "", f"off by {self._rank}")
        if not store.check([f"{key}/result"]):
            return None
        result = store.get(f"{key}/result")
        if result == _ALL:
            return Turnout.ALL
        if self._rank and are_all_here and result == b"off by 0":
            return Turnout.LATE
        return Turnout.SOME if is_over or are_all_here or self._rank == 0 else None


_meetings: weakref.WeakKeyDictionary[Any, Meetings] = weakref.WeakKeyDictionary()


def meetings_of(group: Any) -> Meetings | None:
    """Return None in a process that a rank has forked, which is no rank itself."""
    if _inherited and _inherited[0]() is dist.group.WORLD:
        return None
    if group not in _meetings:
        _meetings[group] = Meetings(group)
    return _meetings[group]


def pauses() -> Iterator[float]:
    """Yield the seconds since the first item, with growing pauses between the items."""
    began = time.monotonic()
    while True:
        yield time.monotonic() - began
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.2))


_inherited: list[weakref.ref[Any]] = []


def _note_inherited_group() -> None:
    if dist.is_available() and dist.is_initialized():
        _inherited[:] = [weakref.ref(dist.group.WORLD)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_group)
