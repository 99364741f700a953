"""`Team`: which ranks make each of a manager's calls together."""

import collections
import hashlib
import math
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ckptio._base import meetings
from ckptio._base.meetings import Meetings, Turnout, meetings_of
from ckptio._base.ranks import ALONE, Ranks, is_distributed
from ckptio._step.ranks_record import Seat
from ckptio._storage.store import Store

_MOST_TRIES = 10  # For a call that comes at every step, and that only some ranks make.


class Team:
    """A given process group, or else all ranks of the job once they have turned out to take part.

    Without a group, `if rank == 0: manager.save(...)` is as legal as a save on every rank. So the
    ranks meet at each kind of call, until all have come to one. After a save, that goes for all
    calls but `restore`.

    Args:
        place: What makes it one run: its mirror, or else its folder.

    Attributes:
        savers: The ranks that have saved together, or this one alone.
    """

    def __init__(self, group: Any, place: Store, warn: Callable[[str], None]) -> None:
        self.is_given = group is not None
        self.savers = Ranks(group) if self.is_given else ALONE
        self._warn = warn
        self._place = hashlib.sha256(os.fsencode(place.identity().rstrip("/"))).hexdigest()
        self._world: Ranks | None = None
        self._joint_calls: set[str] = set()
        self._tries = collections.Counter[str]()
        self._is_independent = False
        self._meetings()

    def for_call(self, call: str) -> Ranks:
        """Return the ranks of a call that a loop repeats, such as `should_save`."""
        if self.is_given or self.savers is not ALONE:
            return self.savers
        if call not in self._joint_calls and self._tries[call] < _MOST_TRIES:
            self._tries[call] += 1
            if self._meet(call, None, math.inf) is Turnout.ALL:
                self._joint_calls.add(call)
        return self._everyone() if call in self._joint_calls else ALONE

    def for_save(self, step: int) -> Ranks | None:
        """Return None if this rank has missed the save."""
        if self.is_given or self.savers is not ALONE:
            return self.savers
        turnout = self._meet("save", step, math.inf)
        if turnout is Turnout.LATE:
            self._warn_of_lateness(f"saved step {step} without this rank's part")
            return None
        if turnout is Turnout.ALL:
            self.savers = self._everyone()
        return self.savers

    def for_restore(self, step: int | None) -> tuple[Ranks, Seat]:
        """Each restore has its own meeting, as rank 0 alone may load the best step at the end."""
        if self.is_given:
            return self.savers, Seat(self.savers.rank, self.savers.size)
        found = self._meetings()
        if found is None:
            return ALONE, Seat(0, 1)
        longest = meetings.PATIENCE_SECONDS * (6 if step is None else 1)
        turnout = self._meet("restore", step, longest)
        if turnout is Turnout.LATE:
            self._warn_of_lateness("restored without this rank, perhaps another step")
        is_shared = found.is_announced(self._place)
        seat = Seat(dist.get_rank(), dist.get_world_size(), shares_the_folder=is_shared)
        return self._everyone() if turnout is Turnout.ALL else ALONE, seat

    def split_up(self) -> None:
        """The ranks' folders have only their name in common, so each is a run of its own."""
        self.savers = ALONE
        self._is_independent = True

    def lone_rank(self) -> int | None:
        """Return this process's rank in a job whose other ranks don't save with it."""
        is_lone = self.savers is ALONE and self._meetings() is not None
        return dist.get_rank() if is_lone else None

    def disconnect(self) -> None:
        for ranks in filter(None, (self.savers, self._world)):
            ranks.disconnect()

    def _meet(self, call: str, occasion: object, longest: float) -> Turnout:
        found = self._meetings()
        if found is None or self._is_independent:
            return Turnout.SOME
        return found.meet(self._place, call, occasion, longest)

    def _meetings(self) -> Meetings | None:
        if self.is_given or not is_distributed() or dist.get_world_size() == 1:
            return None
        if found := meetings_of(dist.group.WORLD):
            found.announce(self._place)
        return found

    def _everyone(self) -> Ranks:
        self._world = self._world or Ranks(dist.group.WORLD)
        return self._world

    def _warn_of_lateness(self, fact: str) -> None:
        self._warn(
            f"Rank 0 has waited for the other ranks, and then {fact}. With "
            "process_group=torch.distributed.group.WORLD, it waits for as long as they take."
        )
