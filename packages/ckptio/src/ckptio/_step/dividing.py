"""Divide a state among the ranks that save it, so that each value is written once, by a holder.

The step is one file if rank 0 has all weights and the others have little of their own. That little
goes through rank 0. In every other case it is a folder, and each rank writes a file.
"""

import functools
import io
import json
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ckptio._base.memory import Capture
from ckptio._base.ranks import Ranks
from ckptio._base.trees import MISSING, KeyPath, at, with_node
from ckptio._format.pickles.pickling import capture
from ckptio._io.save import ArchiveWriter
from ckptio._state.entries import NOTES, SETTINGS, State, is_hidden
from ckptio._state.handlers.optimizers import record_parameters
from ckptio._state.plan import Parameter
from ckptio._state.tensors import innermost, is_sharded, tensors_in
from ckptio._step import pieces
from ckptio._step.census import Census
from ckptio._step.chunks import cut_out, form_of
from ckptio._step.layout import CapturedStep, FileLayout, StateLayout
from ckptio._step.ranks_record import RANKS, STORED, RanksRecord, rank_record
from ckptio._step.reading import HIDDEN_RECORD, PARAMETERS_RECORD
from ckptio._step.shard_writing import ShardPlan
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import skeleton_of
from ckptio._storage.streams import Stream

_MOST_BYTES_THROUGH_FIRST = 4 << 20  # For each rank.


class _Summary(NamedTuple):
    """What decides between a file and a folder, from one rank."""

    fits_in_a_file: bool
    parameters: dict[str, list[Parameter]]
    uneven: list[Any]


class _Decision(NamedTuple):
    is_file: bool
    token: str


class _Addition(NamedTuple):
    """The skeleton of entries that no rank before this one has in the same form.

    Attributes:
        divisible: The paths of the objects in it whose keys may be joined with other ranks'.
        forms: As in `RanksRecord`.
    """

    entries: dict[Any, Any]
    notes: dict[KeyPath, Any]
    divisible: list[KeyPath]
    forms: dict[KeyPath, str]


class Divider:
    """One rank's side of one save.

    Args:
        contents: What is saved for each entry.
        own_names: The entries that each rank saves whole, without any comparison.
        pickle: Captures entries, given the number of their first storage.
    """

    def __init__(
        self,
        ranks: Ranks,
        state: State,
        contents: dict[Any, Any],
        own_names: Collection[Any],
        pickle: Callable[[dict[Any, Any], int], Capture],
    ) -> None:
        self._ranks = ranks
        self._state = state
        self._contents = contents
        self._own_names = own_names
        self._pickle = pickle
        self._parameters: dict[str, list[Parameter]] = {}  # On rank 0, those of all ranks.
        self._record = RanksRecord(ranks.size)

    def as_one_file(self, lone_rank: int | None) -> CapturedStep:
        """Capture the state of a single process."""
        self._parameters = record_parameters(self._state)
        record = {} if lone_rank is None else {RANKS: vars(RanksRecord(lone_rank=lone_rank))}
        return self._first_part(FileLayout, self._contents | record)

    def divide(self, layout: type[StateLayout] | None, disks: Sequence[int]) -> CapturedStep:
        """All ranks call it. `disks` has, for each rank, the first rank on the same disk."""
        ranks = self._ranks
        per_rank = self._state.per_rank() | set(self._own_names)
        census = Census(ranks, self._state, lambda: self._common, per_rank)
        may_be_file = layout is not ShardedLayout and not any(disks)
        decision = ranks.exchange(lambda: self._summary(census, may_be_file), self._decide)
        self._record.conflicts = census.conflicts
        if decision.is_file:
            return self._as_file(census)
        return self._as_folder(census, ShardPlan(decision.token, ranks.rank, disks))

    @functools.cached_property
    def _common(self) -> dict[Any, Any]:
        """The entries that the ranks compare, with keys that mean the same on all."""
        entries = self._entries(self._contents.keys() - {SETTINGS, *self._own_names})
        for handler in self._state:
            node = at(entries, handler.path)
            if node is not MISSING and not self._has_notes_inside(handler.path):
                entries = with_node(entries, handler.path, handler.by_name(node, self._state))
        return entries

    def _has_notes_inside(self, path: KeyPath) -> bool:
        """Notes go by their paths, so the keys on those have to stay."""
        inner = (*path, "state")
        return any(each[: len(inner)] == inner for each in self._contents.get(NOTES, ()))

    def _entries(self, names: Collection[Any], source: Any = None) -> dict[Any, Any]:
        """Return those entries of the contents, or of another `source`, with their notes."""
        source = self._contents if source is None else source
        found = {name: node for name, node in source.items() if name in names and name != NOTES}
        notes = {path: n for path, n in self._contents.get(NOTES, {}).items() if path[0] in found}
        return found | {NOTES: notes} if notes else found

    def _summary(self, census: Census, may_be_file: bool) -> _Summary:
        own = [tensor for path, tensor in census.tensors.items() if census.facts[path].is_uneven]
        fits = may_be_file and not census.has_uneven_weights
        fits = fits and not any(map(is_sharded, census.tensors.values()))
        if fits and self._ranks.rank:
            tensors = tensors_in([own, self._entries(self._own_names)])
            size = sum(innermost(each).numel() * each.element_size() for each in tensors)
            fits = size <= _MOST_BYTES_THROUGH_FIRST
        uneven = {*census.uneven, *(p[0] for p, fact in census.facts.items() if fact.is_uneven)}
        return _Summary(fits, record_parameters(self._state.without(self._own_names)), list(uneven))

    def _decide(self, summaries: list[_Summary]) -> list[_Decision]:
        first = summaries[0].parameters
        is_file = all(each.fits_in_a_file and each.parameters == first for each in summaries)
        self._parameters = _joined([each.parameters for each in summaries])
        self._record.uneven = list({name: None for each in summaries for name in each.uneven})
        return [_Decision(is_file, os.urandom(8).hex())] * len(summaries)

    def _as_file(self, census: Census) -> CapturedStep:
        steps = []

        def capture_part() -> bytes:
            if self._ranks.rank == 0:
                contents = self._contents | {RANKS: vars(self._record)}
                steps.append(self._first_part(FileLayout, contents))
                return b""
            steps.append(CapturedStep(FileLayout, [capture({})]))
            uneven = (path for path, fact in census.facts.items() if fact.is_uneven)
            stored = {path: cut_out(census.tensors[path]) for path in uneven}
            own = self._own_part(self._entries(census.uneven), stored)
            file = io.BytesIO()
            if own:
                ArchiveWriter(Stream(file))(self._pickle(own, 0))
            return file.getvalue()

        def add_records(files: list[bytes]) -> list[None]:
            steps[0].records |= {rank_record(rank): f for rank, f in enumerate(files) if f}
            return [None] * len(files)

        self._ranks.exchange(capture_part, add_records)
        return steps[0]

    def _as_folder(self, census: Census, plan: ShardPlan) -> CapturedStep:
        step = CapturedStep(ShardedLayout, [capture({})], plan)

        def capture_part() -> _Addition:
            step.captures += plan.add_tensors(census)
            own = self._own_part(self._entries(census.uneven, self._common), plan.variants)
            if own:
                step.captures += plan.add_archive(rank_record(plan.rank), self._pickle(own, 0))
            return self._addition(census, census.new if self._ranks.rank else self._common)

        def add_skeleton(additions: list[_Addition]) -> list[None]:
            whole = _put_together(additions)
            self._record.forms = {p: form for each in additions for p, form in each.forms.items()}
            extras = self._entries([SETTINGS]) | {RANKS: vars(self._record)}
            first = self._first_part(ShardedLayout, whole | extras)
            step.captures[0] = first.captures[0]
            step.records = first.records
            step.captures += plan.add_values({n: v for n, v in whole.items() if not is_hidden(n)})
            return [None] * len(additions)

        self._ranks.exchange(capture_part, add_skeleton)
        return step

    def _own_part(self, uneven: dict[Any, Any], stored: dict[KeyPath, Any]) -> dict[Any, Any]:
        """Return all that this rank has and rank 0's part does not say."""
        own = self._entries({SETTINGS, *self._own_names})
        notes = uneven.pop(NOTES, {}) | own.pop(NOTES, {})
        extras = {name: each for name, each in ((NOTES, notes), (STORED, stored)) if each}
        return skeleton_of(uneven) | own | extras

    def _addition(self, census: Census, names: Collection[Any]) -> _Addition:
        entries = self._entries(names, self._common)
        notes = entries.pop(NOTES, {})
        nodes = ((each, at(entries, each.path)) for each in self._state)
        divisible = [each.path for each, node in nodes if each.is_divisible(node)]
        with_twins = {each for each in self._state if each.fills_in_place or each.trained()}
        forms = {
            path: form_of(tensor)
            for path, tensor in census.tensors.items()
            if path[0] in entries and hasattr(tensor, "placements")
            if self._state.handler_of(path) not in with_twins
        }
        return _Addition(skeleton_of(entries), notes, divisible, forms)

    def _first_part(self, layout: type[StateLayout], contents: dict[Any, Any]) -> CapturedStep:
        """Pickle the user's entries. The hidden ones go into a record, which torch ignores."""
        archive = self._pickle({n: node for n, node in contents.items() if not is_hidden(n)}, 0)
        records = {}
        if hidden := {name: node for name, node in contents.items() if is_hidden(name)}:
            rest = self._pickle(hidden, len(archive.blobs))
            records[HIDDEN_RECORD] = rest.pickled
            archive = Capture(archive.pickled, archive.blobs + rest.blobs)
        if self._parameters:
            fields = 3 if layout is FileLayout else 4  # A file has no keys.
            rows = {name: [row[:fields] for row in each] for name, each in self._parameters.items()}
            records[PARAMETERS_RECORD] = json.dumps(rows).encode()
        return CapturedStep(layout, [archive], records=records)


def _joined(records: list[dict[str, list[Parameter]]]) -> dict[str, list[Parameter]]:
    """Join the ranks' records by the parameters' keys. What they disagree on is left out."""
    joined: dict[str, dict[object, Parameter]] = {}
    for number, record in enumerate(records):
        for name, rows in record.items() if number == 0 or record != records[number - 1] else ():
            known = joined.setdefault(name, {})
            for row in rows:
                if known.setdefault(row.key, row) != row:
                    known[row.key] = known[row.key]._replace(shape=None)
    return {name: list(rows.values()) for name, rows in joined.items()}


def _put_together(additions: list[_Addition]) -> dict[Any, Any]:
    """Return rank 0's skeleton, with the entries and the keys that only other ranks have."""
    whole: dict[Any, Any] = {}
    notes: dict[KeyPath, Any] = {}
    for addition in additions:
        added: set[KeyPath] = {(name,) for name in addition.entries.keys() - whole.keys()}
        whole |= {name: node for name, node in addition.entries.items() if name not in whole}
        for path in addition.divisible:
            node = at(whole, path)
            other = at(addition.entries, path)
            if node is not other and pieces.are_alike(node, other):
                known = pieces.pieces_of(node)
                new = {
                    key: each for key, each in pieces.pieces_of(other).items() if key not in known
                }
                added |= {(*path, *pieces.path_of(node, key)) for key in new}
                whole = with_node(whole, path, pieces.with_pieces(node, other, known | new))
        notes |= pieces.notes_below(addition.notes, added)
    return whole | {NOTES: notes} if notes else whole
