"""`ShardPlan`: what one rank writes into a sharded folder, and how it writes it."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ckptio._base import dist_compat
from ckptio._base.crc import crc32
from ckptio._base.errors import printable
from ckptio._base.memory import Capture
from ckptio._base.staging import DeviceReader
from ckptio._base.trees import KeyPath, label
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.writer import Archive
from ckptio._state.tensors import is_sharded
from ckptio._step import shard_index
from ckptio._step.census import Census
from ckptio._step.chunks import cut_out
from ckptio._step.shard_index import Item
from ckptio._step.skeleton import tensor_name
from ckptio._storage.store import Store, Write


class Written(NamedTuple):
    """What a rank has written.

    Attributes:
        items: The items that the step lists.
        spares: Copies of other ranks' items, for the ranks on this disk.
        wholes: The dtype and shape of the items' tensors, by their names.
    """

    items: list[Item]
    spares: list[Item]
    wholes: dict[str, tuple[torch.dtype, tuple[int, ...]]]


class ShardPlan:
    """Its `add_` methods return captures, which `write` later takes in the same order.

    Of the ranks that hold a chunk, its name picks the writer. With a disk on each node, one holder
    on each other disk writes a spare copy, so that a restore finds all that it needs at home.

    Args:
        disks: For each rank, the first rank that shares its disk. It is empty if all share one.

    Attributes:
        variants: This rank's tensors that have several values: the name of its own, its dtype and
            shape, and for a sharded one the ranks that share it.
    """

    def __init__(self, token: str, rank: int, disks: Sequence[int]) -> None:
        self.token = token
        self.rank = rank
        self.disks = disks if any(disks) else ()
        self.variants: dict[KeyPath, tuple[str, str, list[int], list[int]]] = {}
        self._planned: list[tuple[Item, bool]] = []  # With whether it is a spare.
        self._wholes: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        self._paths: dict[str, Any] = {}  # On rank 0, what torch needs to nest the names again.

    def add_tensors(self, census: Census) -> list[Capture]:
        captures = []
        paths: dict[str, KeyPath] = {}
        for path, tensor in census.tensors.items():
            fact = census.facts[path]
            name = fact.variant or tensor_name(path)
            if paths.setdefault(name, path) != path:
                clash = f"{label(paths[name])} and {label(path)} would both be stored as {name}"
                raise ValueError(printable(f"{clash}. Rename one of them."))
            if fact.variant:
                ranks = census.sharding.spread_of(tensor).ranks if is_sharded(tensor) else ()
                self.variants[path] = name, str(tensor.dtype), list(tensor.shape), list(ranks)
            writer = _pick(fact.holders, name)
            if writer == self.rank or self._writes_a_spare(fact.holders, name, writer):
                self._wholes[name] = tensor.dtype, tuple(tensor.shape)
                for offsets, chunk in census.sharding.chunks_of(tensor):
                    item = Item(name, list(offsets), list(chunk.shape), "", 0, 0)
                    self._planned.append((item, writer != self.rank))
                    captures.append(capture(cut_out(chunk)))
        return captures

    def add_archive(self, name: str, captured: Capture) -> list[Capture]:
        self._planned.append((Item(name, None, None, "", 0, 0), False))
        return [captured]

    def add_values(self, skeleton: dict[str, Any]) -> list[Capture]:
        """Store each plain value by itself too, as `torch.distributed.checkpoint` reads them."""
        import torch.distributed.checkpoint as dcp  # That takes a second.

        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(skeleton)
        self._paths = dict(planner.mappings)
        values = {n: v for n, v in planner.state_dict.items() if not isinstance(v, torch.Tensor)}
        return [each for n, value in values.items() for each in self.add_archive(n, capture(value))]

    def write(self, captures: list[Capture], folder: Store) -> Written:
        found: list[list[Item]] = []
        for as_spare in False, True:
            pairs = zip(self._planned, captures, strict=True)
            parts = [(item, each) for (item, is_spare), each in pairs if is_spare == as_spare]
            name = shard_index.shard_name(self.token, self.rank, is_spare=as_spare)
            found.append(_write_file(parts, folder, name) if parts else [])
        return Written(found[0], found[1], self._wholes)

    def torch_metadata(self, written: list[Written]) -> bytes:
        from torch.distributed.checkpoint import metadata as dcp

        described: dict[str, Any] = {
            name: dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), [])
            for each in written
            for name, (dtype, shape) in each.wholes.items()
        }
        places = {}
        for item in (item for each in written for item in each.items):
            if item.offsets is not None and item.sizes is not None:
                box = dcp.ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
                described[item.name].chunks.append(box)
            elif item.name in self._paths:
                described[item.name] = dcp.BytesStorageMetadata()
            place = dist_compat.shard_place(item.file, item.start, item.length)
            places[dcp.MetadataIndex(item.name, item.offsets)] = place
        return pickle.dumps(dcp.Metadata(described, self._paths, places))

    def _writes_a_spare(self, holders: Sequence[int], name: str, writer: int) -> bool:
        disks = self.disks
        if not disks or disks[writer] == disks[self.rank]:
            return False
        return (
            _pick([each for each in holders if disks[each] == disks[self.rank]], name) == self.rank
        )


def _pick(ranks: Sequence[int], name: str) -> int:
    return ranks[crc32(name.encode(errors="replace")) % len(ranks)]


def _write_file(parts: list[tuple[Item, Capture]], folder: Store, name: str) -> list[Item]:
    archives = [Archive(each, {}) for _, each in parts]
    items = []
    size = 0
    for (item, _), archive in zip(parts, archives, strict=True):
        items.append(item._replace(file=name, start=size, length=archive.size))
        size += archive.size

    def produce(write: Write) -> None:
        reader = DeviceReader(blob for _, each in parts for blob in each.blobs)
        for archive in archives:
            archive.write_to(write, reader)

    folder.child(name).put(size, produce)
    return items
