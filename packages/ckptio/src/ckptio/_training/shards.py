"""Write and read the shards of a state, with the planners of `torch.distributed.checkpoint`."""

import collections
import dataclasses
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import empty as empty_dtensor
from torch.utils.data import DataLoader

from ckptio._base import torch_compat
from ckptio._format.pickles.keys import KeyPath, children
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.writer import Archive
from ckptio._io.load import load_source
from ckptio._storage.source import Source
from ckptio._storage.store import Store, Write
from ckptio._training.ranks import Ranks
from ckptio._training.restore.wrappers import unwrapped
from ckptio._training.skeleton import Item, map_tensors, tensor_name

ReadItems: TypeAlias = Callable[[list[Item]], Iterable[tuple[Item, Source]]]


def write(
    entries: dict[str, Any], folder: Store, prefix: str, ranks: Ranks
) -> tuple[bytes, list[Item]]:
    """Have each rank write its shard file. Return torch's pickled metadata, and the items."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*in a single process")
            writer = _Writer(folder, prefix)
            metadata = dcp.save(entries, storage_writer=writer, process_group=ranks.group)
    except dcp.CheckpointException as failure:  # It is a BaseException, which callers would miss.
        rank, (error, _) = min(failure.failures.items())
        raise error from RuntimeError(f"The error below was raised on rank {rank}.")
    return pickle.dumps(metadata), list(_items_in(metadata))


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


def fill(
    skeleton: dict[str, Any], state: Mapping[str, Any], items: list[Item], read: ReadItems
) -> dict[str, Any]:
    """Return the entries that `state` asks for, each tensor sharded like the live one.

    This reads on its own rank only, and changes nothing in `state`.
    """
    chunks = collections.defaultdict(list)
    for item in items:
        if item.offsets is not None and item.sizes is not None:
            box = ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
            chunks[item.name].append(box)
    live_tensors, targets, described = _LiveTensors(state), {}, {}

    def allocate(path: KeyPath, meta: torch.Tensor) -> torch.Tensor:
        if meta.is_meta and path[0] in state:
            name = tensor_name(path)
            properties = TensorProperties(dtype=meta.dtype)
            described[name] = TensorStorageMetadata(properties, meta.shape, chunks[name])
            targets[name] = _empty_like(meta, live_tensors.find(path, meta))
        return meta

    map_tensors(skeleton, allocate)
    _read_into(targets, Metadata(dict(described)), items, read)
    filled: dict[str, Any] = map_tensors(
        skeleton, lambda path, t: targets.get(tensor_name(path), t)
    )
    return filled


def _read_into(
    targets: dict[str, torch.Tensor], metadata: Metadata, items: list[Item], read: ReadItems
) -> None:
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(targets, metadata)
    requests = collections.defaultdict(list)
    for request in planner.create_local_plan().items:
        index = request.storage_index
        requests[index.fqn, tuple(index.offset or ())].append(request)
    needed = [item for item in items if (item.name, tuple(item.offsets or ())) in requests]
    for item, source in read(needed):
        chunk = load_source(source, "cpu")
        for request in requests[item.name, tuple(item.offsets or ())]:
            target = planner.resolve_tensor(request).detach()
            is_whole = chunk.shape == target.shape == _local(targets[item.name]).shape
            if is_whole and type(chunk) is not torch.Tensor:  # A copy would dequantize it.
                targets[item.name] = _placed_like(chunk, targets[item.name])
                continue
            corners = zip(request.storage_offsets, request.lengths, strict=True)
            part = chunk[tuple(slice(start, start + length) for start, length in corners)]
            target.copy_(part)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _placed_like(local: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    if not isinstance(model, DTensor):
        return local
    mesh, placements = model.device_mesh, model.placements
    return DTensor.from_local(local, mesh, placements, shape=model.shape, stride=model.stride())


class _LiveTensors:
    """Finds the live tensor whose device and sharding a saved one should take."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._parameters: dict[Any, list[torch.Tensor]] = {}
        self._live: dict[Any, Any] = {}
        self._unwrapped: dict[int, dict[Any, Any]] = {}

    def find(self, path: KeyPath, meta: torch.Tensor) -> Any:
        name: Any = path[0]
        owner = self._state[name]
        if name not in self._live:
            # A loader's state_dict would start its workers, and holds nothing that is sharded.
            has_state = hasattr(owner, "state_dict") and not isinstance(owner, DataLoader)
            self._live[name] = owner.state_dict() if has_state else owner
            if isinstance(owner, torch.optim.Optimizer):
                self._parameters[name] = [
                    p for group in owner.param_groups for p in group["params"]
                ]
        live = self._live[name]
        for step in path[1:]:
            live = self._child(live, step)
        if live is None and name in self._parameters and path[1] == "state" and meta.ndim:
            return children(self._parameters[name]).get(path[2])  # A fresh optimizer has no state.
        return live

    def _child(self, node: Any, key: Any) -> Any:
        if key in (inner := children(node)) or not inner:
            return inner.get(key)
        if id(node) not in self._unwrapped:
            self._unwrapped[id(node)] = {unwrapped(k): value for k, value in inner.items()}
        return self._unwrapped[id(node)].get(unwrapped(key))


def _empty_like(meta: torch.Tensor, live: Any) -> torch.Tensor:
    if not isinstance(live, DTensor):
        return torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
    if live.shape == meta.shape:
        return torch.empty_like(live, dtype=meta.dtype, requires_grad=False)
    mesh = live.device_mesh
    placements = [Replicate()] * mesh.ndim
    return empty_dtensor(meta.shape, dtype=meta.dtype, device_mesh=mesh, placements=placements)


class _Writer(dcp.StorageWriter):
    def __init__(self, folder: Store, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix

    def reset(self, checkpoint_id: Any = None) -> None:
        """There is nothing to reset: a writer serves one save."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """There is nothing to set up: writing a file creates its folder."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False  # torch must never choose this writer from a path.

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return [
            dataclasses.replace(plan, storage_data=f"{self._prefix}-{rank}.distcp")
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        parts, results, size = [], [], 0
        for item in plan.items:
            part = _serialized(planner.resolve_data(item))
            length = part.size if isinstance(part, Archive) else len(part)
            place = torch_compat.shard_place(plan.storage_data, size, length)
            parts.append(part)
            results.append(WriteResult(item.index, length, place))
            size += length

        def produce(write: Write) -> None:
            for part in parts:
                part.write_to(write) if isinstance(part, Archive) else write([part])

        if parts:
            self._folder.child(plan.storage_data).put(size, produce)
        done = torch.futures.Future[list[WriteResult]]()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {each.index: each.storage_data for rank in results for each in rank}


def _serialized(data: Any) -> Archive | bytes:
    if not isinstance(data, torch.Tensor):
        return bytes(data.getbuffer())
    # Saving a view saves its whole storage, so clone a shard that is a small part of one.
    is_small_view = data.untyped_storage().nbytes() > 1.1 * data.nbytes
    return Archive(capture(data.detach().clone() if is_small_view else data.detach()), {})
