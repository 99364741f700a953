"""Sharded state, on the planners of `torch.distributed.checkpoint`.

Beside the shards stands a skeleton: the state with a meta tensor for each tensor. torch loads only
into tensors that exist; from the skeleton even a fresh optimizer's can be made.
"""

import collections
import copy
import dataclasses
import pickle
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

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
from ckptio._format.zip.batches import Write
from ckptio._format.zip.writer import Archive
from ckptio._io.load import load_source
from ckptio._storage import files
from ckptio._storage.location import Url
from ckptio._training import sharded_layout
from ckptio._training.ranks import Ranks
from ckptio._training.sharded_layout import Item


def skeleton_of(contents: Mapping[str, Any], own_names: Collection[str]) -> dict[str, Any]:
    """Return `contents` without the bytes of what the ranks share."""

    def hollow(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
        is_own = path[0] in own_names
        return tensor if is_own else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    skeleton: dict[str, Any] = _map_tensors(dict(contents), hollow)
    return skeleton


def names_in(shared: dict[str, Any]) -> list[str]:
    """Return torch's name for each tensor."""
    names = []

    def note(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
        names.append(_name(path))
        return tensor

    _map_tensors(shared, note)
    return names


def write(
    folder: str | Url,
    shared: dict[str, Any],
    skeleton: dict[str, Any],
    extras: Mapping[str, bytes],
    ranks: Ranks,
) -> None:
    """Have each rank write its shards, and rank 0 commit them once all have."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*in a single process")
            writer = _Writer(folder, skeleton, extras)
            dcp.save(shared, storage_writer=writer, process_group=ranks.group)
    except dcp.CheckpointException as failure:  # It is no Exception, so callers would miss it.
        rank, (error, _) = min(failure.failures.items())
        raise error from RuntimeError(f"The error below was raised on rank {rank}.")


def fill(
    folder: str | Url, skeleton: dict[str, Any], items: list[Item], state: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the entries that `state` asks for, each tensor sharded as its live twin is.

    This reads on its own rank only, and changes nothing in `state`.
    """
    chunks = collections.defaultdict(list)
    for item in items:
        if item.offsets is not None and item.sizes is not None:
            box = ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
            chunks[item.name].append(box)
    twins, targets, described = _Twins(state), {}, {}

    def allocate(path: KeyPath, hollow: torch.Tensor) -> torch.Tensor:
        if not hollow.is_meta or path[0] not in state:
            return hollow
        name = _name(path)
        properties = TensorProperties(dtype=hollow.dtype)
        described[name] = TensorStorageMetadata(properties, hollow.shape, chunks[name])
        targets[name] = _empty_like(hollow, twins.find(path, hollow))
        return targets[name]

    filled: dict[str, Any] = _map_tensors(skeleton, allocate)
    _read_into(targets, Metadata(dict(described)), folder, items)
    return filled


def _read_into(
    targets: dict[str, torch.Tensor], metadata: Metadata, folder: str | Url, items: list[Item]
) -> None:
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(targets, metadata)
    requests = collections.defaultdict(list)
    for request in planner.create_local_plan().items:
        index = request.storage_index
        requests[index.fqn, tuple(index.offset or ())].append(request)
    needed = [item for item in items if (item.name, tuple(item.offsets or ())) in requests]
    for item, source in sharded_layout.read_items(folder, needed):
        chunk = load_source(source, "cpu")
        for request in requests[item.name, tuple(item.offsets or ())]:
            corners = zip(request.storage_offsets, request.lengths, strict=True)
            part = chunk[tuple(slice(start, start + length) for start, length in corners)]
            planner.resolve_tensor(request).detach().copy_(part)


class _Twins:
    """Finds the live tensor whose device and sharding a saved one should take."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._parameters: dict[Any, list[torch.Tensor]] = {}
        self._live: dict[Any, Any] = {}

    def find(self, path: KeyPath, hollow: torch.Tensor) -> Any:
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
        twin = self._live[name]
        for step in path[1:]:
            twin = children(twin).get(step)
        if twin is None and name in self._parameters and path[1] == "state" and hollow.ndim:
            return children(self._parameters[name]).get(path[2])  # A fresh optimizer has no state.
        return twin


def _empty_like(hollow: torch.Tensor, twin: Any) -> torch.Tensor:
    if not isinstance(twin, DTensor):
        return torch.empty(hollow.shape, dtype=hollow.dtype, device="cpu")
    if twin.shape == hollow.shape:
        return torch.empty_like(twin, dtype=hollow.dtype, requires_grad=False)
    mesh = twin.device_mesh
    placements = [Replicate()] * mesh.ndim
    return empty_dtensor(hollow.shape, dtype=hollow.dtype, device_mesh=mesh, placements=placements)


def _name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _map_tensors(
    node: Any, replace: Callable[[KeyPath, torch.Tensor], torch.Tensor], path: KeyPath = ()
) -> Any:
    """Copy dicts and lists with their tensors replaced. torch looks inside nothing else."""
    if isinstance(node, torch.Tensor):
        return replace(path, node)
    if not isinstance(node, (dict, list)):
        return node
    result = copy.copy(node)
    for key, value in children(node).items():
        result[key] = _map_tensors(value, replace, (*path, key))
    return result


class _Writer(dcp.StorageWriter):
    def __init__(self, folder: str | Url, skeleton: object, extras: Mapping[str, bytes]) -> None:
        self._folder, self._skeleton, self._extras = folder, skeleton, extras

    def reset(self, checkpoint_id: Any = None) -> None:
        """There is nothing to reset: a writer serves one save."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """There is nothing to set up: writing a file creates its folder."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False  # It is never chosen by a path.

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        names = sharded_layout.new_shard_names(len(plans))
        return [
            dataclasses.replace(plan, storage_data=name)
            for plan, name in zip(plans, names, strict=True)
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
            files.put(files.child(self._folder, plan.storage_data), size, produce)
        done = torch.futures.Future[list[WriteResult]]()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {each.index: each.storage_data for rank in results for each in rank}
        sizes = {
            (name, chunk.offsets): list(chunk.sizes)
            for name, description in metadata.state_dict_metadata.items()
            for chunk in getattr(description, "chunks", [])
        }
        items = []
        for index, place in metadata.storage_data.items():
            box = sizes.get((index.fqn, index.offset))
            offsets = None if box is None else list(index.offset)
            where = place.relative_path, place.offset, place.length
            items.append(Item(index.fqn, offsets, box, *where))
        pickled = pickle.dumps(metadata)
        sharded_layout.commit(self._folder, pickled, items, capture(self._skeleton), self._extras)


def _serialized(data: Any) -> Archive | bytes:
    if not isinstance(data, torch.Tensor):
        return bytes(data.getbuffer())
    # A shard that is a view of much more would take all of that along.
    is_small_view = data.untyped_storage().nbytes() > 1.1 * data.nbytes
    return Archive(capture(data.detach().clone() if is_small_view else data.detach()), {})
