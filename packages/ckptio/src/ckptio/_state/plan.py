"""What a restore has read, and the `Plan` for putting one entry of it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ckptio._base.trees import KeyPath
from ckptio._state.deferred import Backlog, can_stream
from ckptio._state.placement import Placement

_SHOWN = 3


class Parameter(NamedTuple):
    """One parameter of an optimizer, as it is recorded. The name starts with its entry's.

    In a sharded step, the optimizer's state calls it by its `key`.
    """

    name: str | None
    shape: list[int] | None
    dtype: str
    key: str | int | None = None


@dataclass
class Saved:
    """What one rank has read from a checkpoint.

    Attributes:
        name: What messages call the checkpoint.
        entries: The saved value of each entry.
        placement: The devices that their tensors were saved from.
        parameters: For each optimizer that has such a record, its parameters.
        backlogs: For each file, the tensors that are still in it, and not yet checked.
        notes: What the nodes of the entries were before they became tensors and plain data.
        originals: The objects that the file itself held for some of those nodes, as pickles.
        is_own: Whether the per-rank entries are this rank's, and not rank 0's.
        pieced_together: The entries that several ranks had saved, if there are now others.
        elsewhere: The entries that other ranks restore.
        problems: Why some saved values can't be given to this rank, by their object's path.
        left_out: The paths of the objects of which nothing is restored for that reason.
        advice: What else a message about a mismatch should suggest.
    """

    name: str
    entries: dict[str, Any]
    placement: Placement
    parameters: dict[str, list[Parameter]] = field(default_factory=dict)
    backlogs: list[Backlog] = field(default_factory=list)
    notes: dict[KeyPath, dict[str, Any]] = field(default_factory=dict)
    originals: dict[KeyPath, Any] = field(default_factory=dict)
    is_own: bool = True
    pieced_together: set[Any] = field(default_factory=set)
    elsewhere: set[Any] = field(default_factory=set)
    problems: dict[KeyPath, str] = field(default_factory=dict)
    left_out: set[KeyPath] = field(default_factory=set)
    advice: str = ""

    def first_place(self, path: KeyPath) -> KeyPath:
        """Return where the object at `path` is stored, which differs if that is an alias."""
        place: KeyPath = ()
        for key in path:
            place = (*place, key)
            note = self.notes.get(place)
            if note and note.get("kind") == "alias":
                place = note["of"]
        return place

    @torch.no_grad()
    def fill(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Take pairs of a live and a saved tensor, and give each live one the saved values."""
        for (live, _), source in zip(pairs, self.read_into(pairs), strict=True):
            live.copy_(source)

    def read_into(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        """Take pairs of a live and a saved tensor, and return what to copy into each live one.

        That is the live one itself if it could be filled straight from the file.
        """
        filled = set()
        for backlog in self.backlogs:
            own: list[Any] = [pair for pair in pairs if backlog.has(pair[1]) and can_stream(*pair)]
            with torch.no_grad():
                backlog.fill(own)
            filled |= set(map(id, own))
        return [pair[0] if id(pair) in filled else pair[1] for pair in pairs]


class Plan(NamedTuple):
    """The result of comparing one live entry with the saved one.

    Attributes:
        apply: Loads the parts that fit.
        mismatches: Describes each part that does not fit.
        casts: Names each tensor that fits, but was saved in another dtype.
        adopted: The deferred tensors that the entry keeps, and that replace none of its own. They
            are read as they are checked.
        warning: What the caller should be told at once.
        stands_in_for: The paths of entries that it restores, though only one side lists them.
        hollow: The live tensors on the meta device, which need memory before `apply`.
        is_empty: Whether nothing of the entry fits.
    """

    apply: Callable[[], object]
    mismatches: Sequence[str] = ()
    casts: Sequence[str] = ()
    adopted: Sequence[torch.Tensor] = ()
    warning: str = ""
    stands_in_for: Sequence[KeyPath] = ()
    hollow: Sequence[torch.Tensor] = ()
    is_empty: bool = False


def refused(reason: str) -> Plan:
    """Return the plan for an entry of which nothing fits."""
    return Plan(lambda: None, [reason], is_empty=True)


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def first_few(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + more
