"""Read the shards of a state, with the planner of `torch.distributed.checkpoint`."""

import collections
import functools
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import empty as empty_dtensor

from ckptio._base.trees import KeyPath, children
from ckptio._io.load import load_source
from ckptio._state.entries import State
from ckptio._state.placement import Placement
from ckptio._state.plan import Saved
from ckptio._state.wrappers import unwrapped
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import map_tensors, tensor_name


def fill(
    skeleton: dict[str, Any],
    state: State,
    items: list[Item],
    step: ShardedLayout,
    saved: Saved,
) -> dict[str, Any]:
    """Return the entries that `state` asks for, each tensor sharded like the live one.

    This reads on its own rank only, and changes nothing in `state`.
    """
    chunks = collections.defaultdict(list)
    for item in items:
        if item.offsets is not None and item.sizes is not None:
            box = ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
            chunks[item.name].append(box)
    wanted = _entries_needed(state, saved)
    live_tensors = _LiveTensors(state)
    parts = set(state.parts_kept_as_loaded(skeleton))
    targets = {}
    described = {}
    kept = set()

    def allocate(path: KeyPath, meta: torch.Tensor) -> torch.Tensor:
        if meta.is_meta and path[0] in wanted:
            name = tensor_name(path)
            properties = TensorProperties(dtype=meta.dtype)
            described[name] = TensorStorageMetadata(properties, meta.shape, chunks[name])
            is_kept = bool(parts & {path[:1], path[:2]})
            targets[name] = _empty_like(meta, live_tensors.find(path, meta), on_host=not is_kept)
            if is_kept and not isinstance(targets[name], DTensor):
                kept.add(name)
        return meta

    map_tensors(skeleton, allocate)
    _read_into(targets, Metadata(dict(described)), items, step, kept, saved.placement)
    return dict(map_tensors(skeleton, lambda path, meta: targets.get(tensor_name(path), meta)))


def _entries_needed(state: State, saved: Saved) -> set[object]:
    """Return the names of the state's entries, and of those that store an object for them."""
    names: set[object] = {each.path[0] for each in state}
    aliases = {(path[0], note["of"][0]) for path, note in saved.notes.items() if "of" in note}
    while more := {first for name, first in aliases if name in names} - names:
        names |= more
    return names


def _read_into(
    targets: dict[str, torch.Tensor],
    metadata: Metadata,
    items: list[Item],
    step: ShardedLayout,
    kept: set[str],
    placement: Placement,
) -> None:
    """Fill the targets. Those in `kept` are replaced by a tensor on the device that was saved."""
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(targets, metadata)
    requests = collections.defaultdict(list)
    for request in planner.create_local_plan().items:
        index = request.storage_index
        requests[index.fqn, tuple(index.offset or ())].append(request)
    needed = [item for item in items if (item.name, tuple(item.offsets or ())) in requests]
    for item, source in step.read_items(needed):
        chunk = load_source(source, placement.to_device if item.name in kept else placement.to_host)
        for request in requests[item.name, tuple(item.offsets or ())]:
            target = planner.resolve_tensor(request).detach()
            is_whole = chunk.shape == target.shape == _local(targets[item.name]).shape
            # A copy would dequantize a subclass.
            if is_whole and (type(chunk) is not torch.Tensor or item.name in kept):
                targets[item.name] = _placed_like(chunk, targets[item.name])
                continue
            corners = zip(request.storage_offsets, request.lengths, strict=True)
            part = chunk[tuple(slice(start, start + length) for start, length in corners)]
            target.copy_(part)
            placement.note_copy(chunk, target)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _placed_like(local: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    if not isinstance(model, DTensor):
        return local
    mesh = model.device_mesh
    placements = model.placements
    return DTensor.from_local(local, mesh, placements, shape=model.shape, stride=model.stride())


class _LiveTensors:
    """Finds the live tensor whose device and sharding a saved one should take."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._peek = functools.cache(lambda handler: handler.peek())
        self._trained = functools.cache(lambda handler: children(handler.trained()))
        self._unwrapped: dict[int, dict[Any, Any]] = {}

    def find(self, path: KeyPath, meta: torch.Tensor) -> Any:
        handler = self._state.handler_of(path)
        if handler is None:
            return None
        keys = path[len(handler.path) :]
        live = self._peek(handler)
        for key in keys:
            live = self._child(live, key)
        if live is None and len(keys) > 1 and keys[0] == "state" and meta.ndim:
            return self._trained(handler).get(keys[1])  # A fresh optimizer has no state.
        return live

    def _child(self, node: Any, key: Any) -> Any:
        inner = children(node)
        if key in inner or not inner:
            return inner.get(key)
        if id(node) not in self._unwrapped:
            self._unwrapped[id(node)] = {unwrapped(k): value for k, value in inner.items()}
        return self._unwrapped[id(node)].get(unwrapped(key))


def _empty_like(meta: torch.Tensor, live: Any, *, on_host: bool) -> torch.Tensor:
    """Return a tensor that is sharded like `live`. On the host, it takes no memory on a GPU."""
    if not isinstance(live, DTensor):
        return torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
    if live.shape == meta.shape:
        device = "cpu" if on_host else live.device
        return torch.empty_like(live, dtype=meta.dtype, device=device, requires_grad=False)
    mesh = live.device_mesh
    placements = [Replicate()] * mesh.ndim
    return empty_dtensor(meta.shape, dtype=meta.dtype, device_mesh=mesh, placements=placements)
