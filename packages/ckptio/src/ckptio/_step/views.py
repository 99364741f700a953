"""Put together what one rank restores: its own part, and the keys that it has taken over.

Ranks may have divided a model in another way than the run that saved it, as when a pipeline is cut
anew. A saved key goes to each rank that has it now. If none has, it stays with a rank that reports
it, so that nothing is dropped in silence.
"""

import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from ckptio._base.ranks import Ranks
from ckptio._base.trees import MISSING, KeyPath, at, children, with_node
from ckptio._state.entries import NOTES, Handler, State
from ckptio._state.plan import Saved, first_few
from ckptio._state.wrappers import unwrapped
from ckptio._step import pieces
from ckptio._step.ranks_record import STORED, RanksRecord
from ckptio._step.skeleton import is_placeholder, map_tensors, meta, tensor_name


class Origin(NamedTuple):
    """Where a placeholder's values are stored.

    Attributes:
        is_own: Whether the tensor has several values, and this is the one that the rank had.
        ranks: The ranks over which such a value was sharded.
    """

    name: str
    is_own: bool = False
    ranks: list[int] | None = None


class Wants(NamedTuple):
    """The keys of the live objects, by their paths. The empty path has the names of the entries.

    Attributes:
        own: This rank's.
        of_any: Those of all ranks that restore together.
        peeks: What each object has now.
    """

    own: dict[KeyPath, set[Any]]
    of_any: dict[KeyPath, set[Any]]
    peeks: dict[Handler, Any]


def wants_of(
    ranks: Ranks, state: State, handlers: Collection[Handler], own_names: Collection[Any]
) -> Wants:
    """All ranks call it, before they read: a module's `state_dict` may be collective."""
    own: dict[KeyPath, set[Any]] = {(): set(state.mapping)}
    peeks: dict[Handler, Any] = {}

    def look() -> dict[KeyPath, set[Any]]:
        for each in handlers:
            with contextlib.suppress(Exception):  # Some have no state before their first use.
                peeks[each] = each.peek()
                node = each.by_name(peeks[each], state)
                if each.path[0] not in own_names and each.is_divisible(node):
                    own[each.path] = set(map(unwrapped, pieces.pieces_of(node)))
        return own

    def join(of_each: list[dict[KeyPath, set[Any]]]) -> list[dict[KeyPath, set[Any]]]:
        joined: dict[KeyPath, set[Any]] = {}
        for path, keys in (item for each in of_each for item in each.items()):
            joined.setdefault(path, set()).update(keys)
        return [joined] * len(of_each)

    return Wants(own, ranks.exchange(look, join), peeks)


class View:
    """Turns `saved`, which holds rank 0's part of a step, into what this rank restores.

    Attributes:
        origins: For a sharded step, where each placeholder's values are, by its `id`.
        given_away: The entry and key of each item that only other ranks restore.
    """

    def __init__(self, saved: Saved, *, is_sharded: bool) -> None:
        self.origins: dict[int, Origin] = {}
        self.given_away: set[KeyPath] = set()
        self._saved = saved
        self._is_sharded = is_sharded
        self._placeholders: list[torch.Tensor] = []  # So that their ids stay theirs.
        self._whole = dict(map_tensors(saved.entries, self._place)) if is_sharded else saved.entries
        self._notes = saved.notes
        saved.entries = dict(self._whole)

    def take_own(self, own: dict[Any, Any]) -> None:
        """Put a rank's own entries and tensors in place of the first rank's."""
        saved = self._saved
        notes = own.pop(NOTES, {})
        stored = own.pop(STORED, {})
        saved.notes = {path: n for path, n in saved.notes.items() if path[0] not in own} | notes
        saved.entries |= map_tensors(own, self._place if self._is_sharded else self._first_ranks)
        for path, value in stored.items():
            saved.entries = with_node(saved.entries, path, self._variant(value))

    def share_out(self, wants: Wants, *, has_same_ranks: bool) -> None:
        saved = self._saved
        saved.elsewhere = wants.of_any[()] - wants.own[()]
        for path, keys in wants.own.items():
            place = saved.first_place(path)
            node = at(saved.entries, place)
            other = at(self._whole, place)
            if not (path and pieces.are_alike(node, other)):
                continue
            own = pieces.pieces_of(node)
            every = pieces.pieces_of(other) | own
            fallen_to_it = own if has_same_ranks else every
            kept = {
                key: each
                for key, each in every.items()
                if unwrapped(key) in keys
                or (key in fallen_to_it and unwrapped(key) not in wants.of_any[path])
            }
            if kept.keys() != own.keys():
                saved.entries = with_node(
                    saved.entries, place, pieces.with_pieces(node, other, kept)
                )
                borrowed = {
                    (*place, *pieces.path_of(node, key)) for key in kept.keys() - own.keys()
                }
                saved.notes = saved.notes | pieces.notes_below(self._notes, borrowed)
                self.given_away |= {(*place, key) for key in every.keys() - kept.keys()}

    def refuse_conflicts(self, record: RanksRecord, state: State, *, has_same_ranks: bool) -> None:
        """Leave out each tensor with several values, unless this rank goes on with its own."""
        saved = self._saved
        refused: dict[Handler, list[KeyPath]] = {}
        for path in record.conflicts:
            node = at(saved.entries, path)
            handler = state.handler_of(path)
            origin = self.origins.get(id(node))
            is_own = has_same_ranks and (origin is None or origin.is_own)
            if handler and node is not MISSING and not is_own:
                refused.setdefault(handler, []).append(path)
        for handler, paths in refused.items():
            names = first_few([tensor_name(each[len(handler.path) :] or each) for each in paths])
            saved.problems[handler.path] = (
                f"{names} had different values on the {record.count} ranks that saved it, and "
                "nothing tells which of them this rank should get. Resume with the same ranks"
            )
            self._leave_out(handler, paths)

    def _leave_out(self, handler: Handler, paths: list[KeyPath]) -> None:
        saved = self._saved
        node = at(saved.entries, handler.path)
        if handler.fills_in_place and handler.is_divisible(node):
            keys = {path[len(handler.path)] for path in paths}
            rest = {key: each for key, each in children(node).items() if key not in keys}
            saved.entries = with_node(
                saved.entries, handler.path, pieces.with_pieces(node, node, rest)
            )
        else:
            saved.left_out.add(handler.path)

    def _place(self, path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
        return self._note(tensor, Origin(tensor_name(path))) if is_placeholder(tensor) else tensor

    def _first_ranks(self, path: KeyPath, tensor: torch.Tensor) -> Any:
        shared = at(self._whole, path) if is_placeholder(tensor) else None
        return shared if isinstance(shared, torch.Tensor) else tensor

    def _variant(self, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        name, dtype, shape, ranks = value
        placeholder = meta(shape, getattr(torch, dtype.removeprefix("torch.")))
        return self._note(placeholder, Origin(name, is_own=True, ranks=ranks))

    def _note(self, placeholder: torch.Tensor, origin: Origin) -> torch.Tensor:
        self._placeholders.append(placeholder)
        self.origins[id(placeholder)] = origin
        return placeholder
