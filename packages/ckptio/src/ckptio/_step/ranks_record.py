"""What a step records about the ranks that saved it, and whose part a restoring rank takes."""

import dataclasses
from typing import Any, NamedTuple

from ckptio._base.trees import KeyPath
from ckptio._state.entries import HIDDEN

RANKS = f"{HIDDEN}ranks"
# In a rank's own part: the tensors that are stored elsewhere in the step, by their paths.
STORED = f"{HIDDEN}stored"


class Seat(NamedTuple):
    """A restoring process's place among the ranks, whether or not they restore together.

    Attributes:
        shares_the_folder: Whether rank 0 uses the same folder.
    """

    rank: int
    size: int
    shares_the_folder: bool = True


@dataclasses.dataclass
class RanksRecord:
    """A step of a single process has none.

    Attributes:
        count: How many ranks saved it.
        lone_rank: The rank that saved it, if the job's other ranks took no part.
        uneven: The entries that differed between the ranks, apart from the per-rank ones.
        conflicts: The tensors that had several values, none of which stands for the others.
        forms: How the DTensors outside the modules and optimizers were sharded.
    """

    count: int = 1
    lone_rank: int | None = None
    uneven: list[Any] = dataclasses.field(default_factory=list)
    conflicts: list[KeyPath] = dataclasses.field(default_factory=list)
    forms: dict[KeyPath, str] = dataclasses.field(default_factory=dict)

    def part_of(self, seat: Seat) -> int | None:
        """Return the number of the part that this rank has saved, or None if it has saved none."""
        if self.lone_rank is not None:
            return 0 if seat.rank == self.lone_rank or seat.size == 1 else None
        if self.count == 1 and not seat.shares_the_folder:
            return 0
        return seat.rank if seat.rank < self.count else None


def rank_record(rank: int) -> str:
    """Name a rank's own part, as a record of a file or as an item of a folder."""
    return f"{HIDDEN}rank-{rank}.pt"
