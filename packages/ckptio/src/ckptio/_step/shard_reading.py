"""Read the tensors of a sharded step, each sharded like the live one.

A large one that will be copied into a live tensor is only checked now, and deferred.
"""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from ckptio._base.errors import MismatchError, printable
from ckptio._base.trees import KeyPath, label
from ckptio._state.deferred import is_fillable, least_deferred
from ckptio._state.entries import State
from ckptio._state.plan import Saved
from ckptio._state.tensors import is_sharded
from ckptio._step.chunk_reading import ChunkReader
from ckptio._step.deferred_shards import DeferredShards
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import is_placeholder, map_tensors
from ckptio._step.twins import LiveTensors, empty_like
from ckptio._step.views import Origin


def fill(
    saved: Saved,
    origins: Mapping[int, Origin],
    state: State,
    live_tensors: LiveTensors,
    step: ShardedLayout,
    items: list[Item],
) -> None:
    """Put a tensor in place of each placeholder in the entries that `state` asks for.

    This reads on its own rank only, and changes nothing in `state`.
    """
    wanted = entries_needed(state, saved)
    parts = set(state.parts_kept_as_loaded(saved.entries))
    reader = ChunkReader(saved.placement)
    backlog = DeferredShards(step, items, saved)
    sizes = collections.Counter[str]()
    for item in items:
        sizes[item.name] += item.length
    least = least_deferred(sizes.values())
    names = {}

    def allocate(path: KeyPath, meta: torch.Tensor) -> torch.Tensor:
        origin = origins.get(id(meta))
        if not (origin and path[0] in wanted and (origin.name in sizes or not meta.numel())):
            return meta
        live = live_tensors.find(path, meta)
        if origin.ranks and is_sharded(live):
            _require_same_ranks(path, origin, reader.sharding.spread_of(live).ranks)
        is_kept = bool(parts & {path[:1], path[:2]})
        can_wait = sizes[origin.name] >= least and state.can_defer(path) and not is_kept
        if can_wait and _can_take(live, meta):
            reader.add_to_check(origin.name, meta, live)
        else:
            reader.add(origin.name, empty_like(meta, live, on_host=not is_kept), is_kept=is_kept)
        names[path] = origin.name
        return meta

    def replace(path: KeyPath, meta: torch.Tensor) -> torch.Tensor:
        if not (is_placeholder(meta) and path in names):
            return meta
        name = names[path]
        if name not in reader.targets:
            reader.targets[name] = backlog.defer(name, *reader.to_check[name])
        return reader.targets[name]

    map_tensors(saved.entries, allocate)
    reader.read(step, items)
    saved.entries = dict(map_tensors(saved.entries, replace))
    if backlog:
        saved.backlogs.append(backlog)


def entries_needed(state: State, saved: Saved) -> set[Any]:
    """Return the names of the state's entries, and of those that store an object for them."""
    names: set[Any] = {each.path[0] for each in state}
    aliases = {(path[0], note["of"][0]) for path, note in saved.notes.items() if "of" in note}
    while more := {first for name, first in aliases if name in names} - names:
        names |= more
    return names


def _require_same_ranks(path: KeyPath, origin: Origin, ranks: tuple[int, ...]) -> None:
    if list(ranks) != origin.ranks:
        raise MismatchError(
            printable(
                f"{label(path)} had several values, one of them on the ranks {origin.ranks}, and "
                f"is now on {list(ranks)}. Nothing was changed. Resume with the saved run's mesh."
            )
        )


def _can_take(live: Any, meta: torch.Tensor) -> bool:
    """A parameter stands for an optimizer's new state, which on the host is best read at once."""
    if not (is_fillable(live) and live.shape == meta.shape and not live.is_meta):
        return False
    return not (isinstance(live, torch.nn.Parameter) and live.is_cpu)
