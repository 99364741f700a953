"""`ChunkReader`: copy the items of a sharded step into the tensors that they are parts of."""

import collections
from typing import Any

import torch

from ckptio._base import dist_compat
from ckptio._base.errors import damaged
from ckptio._format.pickles.lifting import PlainTensor, lone_tensor
from ckptio._format.pickles.unpickling import read_pickle, unpickle
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._state.placement import Placement
from ckptio._state.tensors import is_sharded
from ckptio._step.chunks import Chunk, Sharding
from ckptio._step.contents.leaves import dense_of
from ckptio._step.contents.ranges import Records, reading_pool
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.twins import empty_like
from ckptio._storage.source import Source


class ChunkReader:
    """Copies the stored chunks into the targets that they overlap.

    Attributes:
        targets: The tensors, by their stored names.
        to_check: The placeholder and the live twin of each tensor whose chunks are only checked.
    """

    def __init__(self, placement: Placement, *, is_checked: bool = False) -> None:
        self.targets: dict[str, torch.Tensor] = {}
        self.to_check: dict[str, tuple[torch.Tensor, Any]] = {}
        self.sharding = Sharding()
        self._placement = placement
        self._is_checked = is_checked
        self._chunks: dict[str, list[Chunk]] = {}
        self._kept: set[str] = set()  # These return to the device that they were saved from.
        self._filled = collections.Counter[str]()

    def add(self, name: str, target: torch.Tensor, *, is_kept: bool) -> None:
        self.targets[name] = target
        self.to_check.pop(name, None)
        self._chunks[name] = self.sharding.chunks_of(target)
        if is_kept and not is_sharded(target):
            self._kept.add(name)

    def add_to_check(self, name: str, meta: torch.Tensor, live: Any) -> None:
        if name not in self.targets:
            self.to_check[name] = meta, live
            self._chunks[name] = self.sharding.chunks_of(live)

    def read(self, step: ShardedLayout, items: list[Item]) -> None:
        with reading_pool() as self._pool:
            step.read_each(filter(self._needs, items), self._take)
        for name, chunks in self._chunks.items():
            if self._filled[name] < sum(each.tensor.numel() for each in chunks):
                raise damaged(str(step.store), f"the chunks of {name} don't add up to it")

    def _needs(self, item: Item) -> bool:
        return any(overlap_of(item, chunk) is not None for chunk in self._chunks.get(item.name, ()))

    def _take(self, item: Item, source: Source) -> None:
        with open_archive(source) as archive:
            tensor = None if item.name in self._kept else lone_tensor(read_pickle(archive))
            if item.name in self.to_check and not self._can_wait(item.name, tensor):
                meta, live = self.to_check[item.name]
                self.add(item.name, empty_like(meta, live, on_host=True), is_kept=False)
            if tensor is None:
                self._load(item, archive)
            else:
                self._stream(item, tensor, archive)

    def _can_wait(self, name: str, tensor: PlainTensor | None) -> bool:
        """An optimizer may keep on the host the state of a parameter that is not there."""
        is_for_new_state = isinstance(self.to_check[name][1], torch.nn.Parameter)
        return tensor is not None and not (is_for_new_state and tensor.location == "cpu")

    def _stream(self, item: Item, tensor: PlainTensor, archive: Reader) -> None:
        dense = dense_of(tensor)
        if list(dense.shape) != item.sizes or not dense.is_inside_its_storage():
            raise damaged(archive.name, "it has another shape than the folder's index says")
        records = Records(archive, self._pool)
        regions = [
            Chunk(tuple(each.start for each in overlap[0]), chunk.tensor[overlap[1]])
            for chunk in self._chunks[item.name]
            if (overlap := overlap_of(item, chunk)) is not None
        ]
        for region in () if item.name in self.to_check else regions:
            records.fill(dense, region)
        if not self._is_checked:
            archive.check(archive.unread)
            for region in regions:
                self._placement.to_host(region.tensor.untyped_storage(), tensor.location)
        self._filled[item.name] += sum(each.tensor.numel() for each in regions)

    def _load(self, item: Item, archive: Reader) -> None:
        placement = self._placement
        is_kept = item.name in self._kept
        stored = unpickle(archive, placement.to_device if is_kept else placement.to_host)
        archive.check_expected()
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
            region = chunk.tensor[overlap[1]]
            region.copy_(stored[overlap[0]])
            placement.note_copy(stored, region)
            self._filled[item.name] += region.numel()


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
