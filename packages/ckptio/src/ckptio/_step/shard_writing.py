"""Write the shards of a state, with the planner of `torch.distributed.checkpoint`."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from ckptio._base import torch_compat
from ckptio._base.memory import Capture
from ckptio._base.ranks import Ranks
from ckptio._base.staging import DeviceReader
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.writer import Archive
from ckptio._step.shard_index import Item
from ckptio._storage.store import Store, Write


def capture_shards(entries: dict[str, Any]) -> tuple[list[Capture], dcp.SavePlan]:
    """Return torch's plan for this rank, and a capture of each item in it."""
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(entries)
    plan = planner.create_local_plan()
    return [_captured(planner.resolve_data(item)) for item in plan.items], plan


def write(
    shards: list[Capture], plan: dcp.SavePlan, folder: Store, prefix: str, ranks: Ranks
) -> tuple[bytes, list[Item]] | None:
    """Have each rank write its shard file. On rank 0, return torch's metadata and the items."""
    by_index = {item.index: each for item, each in zip(plan.items, shards, strict=True)}
    on_first_rank: list[Metadata] = []

    def assign(plans: list[dcp.SavePlan]) -> list[tuple[str, list[dcp.WriteItem]]]:
        """Give each item that several ranks hold to only one of them."""
        plans, metadata = dcp.DefaultSavePlanner().create_global_plan(plans)
        on_first_rank.append(metadata)
        return [(f"{prefix}-{rank}.distcp", each.items) for rank, each in enumerate(plans)]

    def write_file() -> dict[MetadataIndex, object]:
        parts = []
        places = {}
        size = 0
        for item in items:
            each = by_index[item.index]
            part = each.pickled if item.tensor_data is None else Archive(each, {})
            parts.append(part)
            length = part.size if isinstance(part, Archive) else len(part)
            places[item.index] = torch_compat.shard_place(name, size, length)
            size += length

        def produce(write: Write) -> None:
            reader = DeviceReader(blob for item in items for blob in by_index[item.index].blobs)
            for part in parts:
                if isinstance(part, Archive):
                    part.write_to(write, reader)
                else:
                    write([part])

        if parts:
            folder.child(name).put(size, produce)
        return places

    def note_places(places: list[dict[MetadataIndex, object]]) -> list[None]:
        on_first_rank[0].storage_data = {k: v for each in places for k, v in each.items()}
        return [None] * ranks.size

    name, items = ranks.exchange(lambda: plan, assign)
    ranks.exchange(write_file, note_places)
    return next(((pickle.dumps(each), list(_items_in(each))) for each in on_first_rank), None)


def _items_in(metadata: Metadata) -> Iterator[Item]:
    sizes = {
        (name, chunk.offsets): list(chunk.sizes)
        for name, description in metadata.state_dict_metadata.items()
        for chunk in getattr(description, "chunks", [])
    }
    for index, place in metadata.storage_data.items():
        box = sizes.get((index.fqn, index.offset))
        offsets = None if box is None else list(index.offset)
        yield Item(index.fqn, offsets, box, place.relative_path, place.offset, place.length)


def _captured(data: Any) -> Capture:
    if not isinstance(data, torch.Tensor):  # torch has serialized this value.
        return Capture(bytes(data.getbuffer()), [])
    tensor = data.detach()
    # Saving a view saves its whole storage, so cut out a shard that is a small part of one.
    if type(tensor) is torch.Tensor and tensor.untyped_storage().nbytes() > 1.1 * tensor.nbytes:
        if not (tensor.is_contiguous() and torch_compat.is_plain(tensor)):
            return capture(tensor.to("cpu", copy=True))
        start = int(tensor.storage_offset()) * tensor.element_size()
        part = tensor.untyped_storage()[start : start + tensor.nbytes]
        tensor = tensor.new_empty(0).set_(part, 0, tensor.shape, tensor.stride())
    return capture(tensor)
