"""Read the tensors of a sharded step into new ones, each sharded like the live one."""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from ckptio._base import dist_compat
from ckptio._base.errors import MismatchError, damaged, printable
from ckptio._base.trees import KeyPath, label
from ckptio._io.load import load_source
from ckptio._state.entries import State
from ckptio._state.placement import Placement
from ckptio._state.plan import Saved
from ckptio._state.tensors import is_sharded
from ckptio._step.chunks import Chunk, Sharding
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import is_placeholder, map_tensors
from ckptio._step.twins import LiveTensors, empty_like
from ckptio._step.views import Origin
from ckptio._storage.source import Source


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
    reader = _Reader(saved.placement)
    stored = {item.name for item in items}
    names = {}

    def allocate(path: KeyPath, meta: torch.Tensor) -> torch.Tensor:
        origin = origins.get(id(meta))
        if origin and path[0] in wanted and (origin.name in stored or not meta.numel()):
            live = live_tensors.find(path, meta)
            if origin.ranks and is_sharded(live):
                _require_same_ranks(path, origin, reader.sharding.spread_of(live).ranks)
            is_kept = bool(parts & {path[:1], path[:2]})
            reader.add(origin.name, empty_like(meta, live, on_host=not is_kept), is_kept=is_kept)
            names[path] = origin.name
        return meta

    def replace(path: KeyPath, meta: torch.Tensor) -> torch.Tensor:
        return reader.targets[names[path]] if is_placeholder(meta) and path in names else meta

    map_tensors(saved.entries, allocate)
    step.read_each(filter(reader.needs, items), reader.take)
    reader.require_all(saved.name)
    saved.entries = dict(map_tensors(saved.entries, replace))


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


class _Reader:
    """Copies the stored chunks into the targets that they overlap.

    Attributes:
        targets: The tensors, by their stored names.
    """

    def __init__(self, placement: Placement) -> None:
        self.targets: dict[str, torch.Tensor] = {}
        self.sharding = Sharding()
        self._placement = placement
        self._chunks: dict[str, list[Chunk]] = {}
        self._kept: set[str] = set()  # These return to the device that they were saved from.
        self._filled = collections.Counter[str]()

    def add(self, name: str, target: torch.Tensor, *, is_kept: bool) -> None:
        self.targets[name] = target
        self._chunks[name] = self.sharding.chunks_of(target)
        if is_kept and not is_sharded(target):
            self._kept.add(name)

    def needs(self, item: Item) -> bool:
        return any(overlap_of(item, chunk) is not None for chunk in self._chunks.get(item.name, ()))

    def take(self, item: Item, source: Source) -> None:
        placement = self._placement
        is_kept = item.name in self._kept
        stored = load_source(source, placement.to_device if is_kept else placement.to_host)
        for chunk in self._chunks[item.name]:
            overlap = overlap_of(item, chunk)
            if overlap is None:
                continue
            is_whole = stored.shape == chunk.tensor.shape and item.offsets == list(chunk.offsets)
            target = self.targets[item.name]
            # A copy would dequantize a subclass.
            is_adopted = is_kept or type(stored) is not torch.Tensor
            if is_whole and is_adopted and not dist_compat.is_sharded_tensor(target):
                self.targets[item.name] = _placed_like(stored, target)
                self._filled[item.name] += stored.numel()
                continue
            region = chunk.tensor.detach()[overlap[1]]
            region.copy_(stored[overlap[0]])
            placement.note_copy(stored, region)
            self._filled[item.name] += region.numel()

    def require_all(self, file: str) -> None:
        for name, chunks in self._chunks.items():
            if self._filled[name] < sum(each.tensor.numel() for each in chunks):
                raise damaged(file, f"the chunks of {name} don't add up to it")


def overlap_of(item: Item, chunk: Chunk) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Return what they have in common, as an index into the item and one into the chunk."""
    if item.offsets is None or item.sizes is None:
        return None
    in_item = []
    in_chunk = []
    boxes = zip(item.offsets, item.sizes, chunk.offsets, chunk.tensor.shape, strict=True)
    for offset, size, own_offset, own_size in boxes:
        start = max(offset, own_offset)
        end = min(offset + size, own_offset + own_size)
        if start >= end:
            return None
        in_item.append(slice(start - offset, end - offset))
        in_chunk.append(slice(start - own_offset, end - own_offset))
    return tuple(in_item), tuple(in_chunk)


def _placed_like(local: torch.Tensor, model: Any) -> torch.Tensor:
    if not is_sharded(model):
        return local
    form = {"shape": model.shape, "stride": model.stride()}
    placed: torch.Tensor = model.from_local(local, model.device_mesh, model.placements, **form)
    return placed
