"""Find out which ranks hold each tensor of a state, and whether they have the same value for it.

A tensor has a tag if something declares who shares it: a DTensor's mesh, or DDP. If all ranks that
have a name give it the same tag, that settles it. Otherwise they compare checksums.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ckptio._base.errors import printable
from ckptio._base.ranks import Ranks
from ckptio._base.trees import KeyPath, label
from ckptio._state.checksums import checksums, tensor_checksums
from ckptio._state.ddp import replicas
from ckptio._state.entries import NOTES, Role, State
from ckptio._state.tensors import is_sharded
from ckptio._step.chunks import Sharding, cut_out
from ckptio._step.skeleton import is_taken_out, map_tensors, tensor_name, variant_name

Holders: TypeAlias = tuple[int, ...]


class _Mesh(NamedTuple):
    """The tag of a sharded tensor."""

    ranks: Holders


class _Listing(NamedTuple):
    """What a rank has: each tensor's path and tag, and a checksum of the rest of each entry."""

    tensors: tuple[tuple[KeyPath, Hashable], ...]
    entries: tuple[tuple[Any, int], ...]


class _Answer(NamedTuple):
    """For each tensor of a listing, the ranks that have its name and whether their tags differ."""

    tensors: list[tuple[Holders, bool]]
    uneven: dict[Any, bool]  # The entries whose skeletons differ, and whether this one is new.
    settles_all: bool


class _Detail(NamedTuple):
    """A tensor that some ranks lack, or that they have to compare."""

    role: Role
    tag: Hashable
    corners: tuple[tuple[int, ...], ...]
    checksum: Hashable  # None if no comparison is needed.


class Fact(NamedTuple):
    """What is known of one of this rank's tensors.

    Attributes:
        holders: The ranks that have the same values as this one.
        variant: If the ranks have several values, the name of this rank's.
        is_uneven: Whether some rank lacks it, or has another value.
    """

    holders: Holders
    variant: str = ""
    is_uneven: bool = False


class _Verdict(NamedTuple):
    facts: dict[KeyPath, Fact]
    has_uneven_weights: bool
    conflicts: list[KeyPath]  # Only rank 0 gets them.


class Census:
    """One rank's side of the comparison. All ranks create it together.

    Args:
        entries: Returns what is compared, which may have notes.
        per_rank: The entries in which any rank's value will do for a tensor that is no weight.

    Attributes:
        tensors: The tensors in its entries.
        sharding: Describes the sharded ones.
        facts: What is known of each.
        uneven: Its entries that differ between the ranks in more than their tensors' values.
        new: Those of them that no rank before this one has in the same form.
        has_uneven_weights: Whether any rank has weights or an optimizer's state of its own.
        conflicts: On rank 0, the tensors with several values, none of which stands for the others.
    """

    def __init__(
        self,
        ranks: Ranks,
        state: State,
        entries: Callable[[], dict[Any, Any]],
        per_rank: Collection[Any],
    ) -> None:
        self.tensors: dict[KeyPath, torch.Tensor] = {}
        self.sharding = Sharding()
        self._ranks = ranks
        self._state = state
        self._per_rank = per_rank
        self._numbers = {member: rank for rank, member in enumerate(ranks.members)}
        self._tags: dict[KeyPath, Hashable] = {}
        self._holders: dict[KeyPath, Holders] = {}  # For the sharded tensors.

        answer = ranks.exchange(lambda: self._listing(entries()), _answers)
        verdict = _Verdict({}, has_uneven_weights=False, conflicts=[])
        if not answer.settles_all:
            verdict = ranks.exchange(lambda: self._details(answer), _verdicts)
        self.facts = self._facts(answer, verdict)
        self.uneven = list(answer.uneven)
        self.new = [name for name, is_new in answer.uneven.items() if is_new]
        self.has_uneven_weights = verdict.has_uneven_weights
        self.conflicts = verdict.conflicts

    def _listing(self, entries: dict[Any, Any]) -> _Listing:
        notes = collections.defaultdict(list)
        for path, note in entries.get(NOTES, {}).items():
            notes[path[0]].append((path, note))
        rests = {
            name: (map_tensors(node, self._take, (name,)), notes[name])
            for name, node in entries.items()
            if name != NOTES
        }
        declared = replicas.declared(self._state)
        for path, tensor in self.tensors.items():
            if is_sharded(tensor):
                self._tags[path] = self._tag_sharded(path, tensor)
            else:
                self._tags[path] = declared.get(replicas.span_of(tensor))
        sums = checksums(list(rests.values())) if self._ranks.size > 1 else [0] * len(rests)
        return _Listing(tuple(self._tags.items()), tuple(zip(rests, sums, strict=True)))

    def _details(self, answer: _Answer) -> dict[KeyPath, _Detail]:
        asked = {
            path: is_contested
            for path, (holders, is_contested) in zip(self.tensors, answer.tensors, strict=True)
            if is_contested or len(holders) < self._ranks.size
        }
        chunks = {
            path: self.sharding.chunks_of(self.tensors[path]) for path in asked if asked[path]
        }
        found = iter(tensor_checksums([cut_out(c.tensor) for own in chunks.values() for c in own]))
        sums = {
            path: (*self.tensors[path].shape, *(next(found) for _ in own))
            for path, own in chunks.items()
        }
        broadcast = replicas.broadcast_buffers() if asked else set()
        return {
            path: _Detail(
                self._role_of(path, broadcast),
                self._tags[path],
                tuple(chunk.offsets for chunk in chunks.get(path, ())),
                sums.get(path),
            )
            for path in asked
        }

    def _facts(self, answer: _Answer, verdict: _Verdict) -> dict[KeyPath, Fact]:
        found = {}
        for path, (holders, _) in zip(self.tensors, answer.tensors, strict=True):
            is_uneven = len(holders) < self._ranks.size
            fact = verdict.facts.get(path) or Fact(self._holders.get(path, holders))
            found[path] = fact._replace(is_uneven=True) if is_uneven else fact
        return found

    def _take(self, path: KeyPath, tensor: torch.Tensor) -> torch.Tensor | None:
        if not is_taken_out(tensor):
            return tensor
        self.tensors[path] = tensor
        return None

    def _tag_sharded(self, path: KeyPath, tensor: torch.Tensor) -> Hashable:
        spread = self.sharding.spread_of(tensor)
        numbers = self._numbers
        if not all(any(rank in numbers for rank in part) for part in spread.replicas):
            raise ValueError(
                printable(
                    f"{label(path)} is sharded over the ranks {list(spread.ranks)}, and only "
                    f"{list(numbers)} are saving it. Call the manager on all of them, and pass "
                    "process_group= if they come at different times."
                )
            )
        own = self._ranks.members[self._ranks.rank]
        twins = next((part for part in spread.replicas if own in part), [own])
        self._holders[path] = tuple(numbers[rank] for rank in twins if rank in numbers)
        if spread.is_partial:
            return None
        return _Mesh(tuple(numbers[rank] for rank in spread.ranks if rank in numbers))

    def _role_of(self, path: KeyPath, broadcast: Collection[object]) -> Role:
        tensor = self.tensors[path]
        handler = self._state.handler_of(path)
        role = handler.role_of(path[len(handler.path) :], tensor) if handler else Role.OTHER
        is_replaceable = path[0] in self._per_rank or replicas.span_of(tensor) in broadcast
        return Role.STATISTIC if role is Role.OTHER and is_replaceable else role


def _answers(listings: list[_Listing]) -> list[_Answer]:
    """Most ranks have the same listing, so the work is done once for each that differs."""
    kinds = collections.defaultdict(list)
    for rank, listing in enumerate(listings):
        kinds[listing.tensors].append(rank)
    seen = collections.defaultdict(list)
    for number, tensors in enumerate(kinds):
        for path, tag in tensors:
            seen[path].append((number, tag))
    members = list(kinds.values())
    known: dict[Hashable, tuple[Holders, bool]] = {}
    by_path = {}
    for path, found in seen.items():
        key = tuple(found)
        if key not in known:
            known[key] = _settle(path, [(members[number], tag) for number, tag in found])
        by_path[path] = known[key]
    answers = {tensors: [by_path[path] for path, _ in tensors] for tensors in kinds}
    lacking = {path[0] for path, (holders, _) in by_path.items() if len(holders) < len(listings)}
    uneven = _uneven_entries(listings, lacking)
    settles_all = not (lacking or any(is_contested for _, is_contested in known.values()))
    pairs = zip(listings, uneven, strict=True)
    return [_Answer(answers[each.tensors], own, settles_all) for each, own in pairs]


def _settle(path: KeyPath, found: Sequence[tuple[list[int], Hashable]]) -> tuple[Holders, bool]:
    holders = tuple(sorted(rank for ranks, _ in found for rank in ranks))
    tags = {tag for _, tag in found}
    for tag in tags:
        if isinstance(tag, _Mesh) and (missing := sorted(set(tag.ranks) - set(holders))):
            raise ValueError(
                printable(f"{label(path)} is sharded, and the ranks {missing} have not listed it.")
            )
    return holders, len(holders) > 1 and (len(tags) > 1 or None in tags)


def _uneven_entries(listings: list[_Listing], lacking: set[Any]) -> list[dict[Any, bool]]:
    counts = collections.Counter(entry for each in listings for entry in each.entries)
    uneven = lacking | {name for (name, _), count in counts.items() if count < len(listings)}
    forms = set()
    found = []
    for listing in listings:
        own = {}
        for name, checksum in listing.entries:
            if name in uneven:
                paths = tuple(path for path, _ in listing.tensors if path[0] == name)
                own[name] = (name, checksum, paths) not in forms
                forms.add((name, checksum, paths))
        found.append(own)
    return found


def _verdicts(details: list[dict[KeyPath, _Detail]]) -> list[_Verdict]:
    by_path: dict[KeyPath, dict[int, _Detail]] = collections.defaultdict(dict)
    for rank, own in enumerate(details):
        for path, detail in own.items():
            by_path[path][rank] = detail
    facts: list[dict[KeyPath, Fact]] = [{} for _ in details]
    has_uneven_weights = False
    conflicts = []
    for path, holders in by_path.items():
        first = next(iter(holders.values()))
        values = [list(holders)] if first.checksum is None else _by_value(holders)
        is_uneven = len(values) > 1 or len(holders) < len(details)
        has_uneven_weights |= is_uneven and first.role is Role.WEIGHT
        is_conflict = len(values) > 1 and first.role is not Role.STATISTIC
        if is_conflict:
            conflicts.append(path)
        for number, ranks in enumerate([] if first.checksum is None else values):
            variant = variant_name(tensor_name(path), ranks[0]) if number or is_conflict else ""
            by_corners = collections.defaultdict(list)
            for rank in ranks:
                by_corners[holders[rank].corners].append(rank)
            for same in by_corners.values():
                fact = Fact(tuple(same), variant, is_uneven)
                for rank in same:
                    facts[rank][path] = fact
    return [
        _Verdict(own, has_uneven_weights, [] if rank else conflicts)
        for rank, own in enumerate(facts)
    ]


def _by_value(holders: dict[int, _Detail]) -> list[list[int]]:
    """Group the ranks. Those of one mesh have one value, of which each has checked a part."""
    wholes = collections.defaultdict(list)
    for rank, detail in holders.items():
        wholes[detail.tag if isinstance(detail.tag, _Mesh) else rank].append(rank)
    values: dict[Hashable, list[int]] = collections.defaultdict(list)
    for ranks in wholes.values():
        values[frozenset((holders[r].corners, holders[r].checksum) for r in ranks)] += ranks
    return sorted(map(sorted, values.values()))
