"""Find the ranks that train some objects together, and average a number over them."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from statecache import _torch_compat


def groups_of(objects: Sequence[Any]) -> list[Any]:
    """Return the process groups over which their tensors are replicated or sharded."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return []
    from torch.distributed.fsdp import FullyShardedDataParallel

    tensors = {id(tensor): tensor for each in objects for tensor in _tensors_of(each)}
    meshes = dict.fromkeys(each.device_mesh for each in tensors.values() if is_sharded(each))
    found = [group for mesh in meshes for group in mesh.get_all_groups()]
    # The objects may be only the module inside a wrapper, which has no reference to that.
    classes = DistributedDataParallel, FullyShardedDataParallel
    for wrapper in (each for each in gc.get_objects() if issubclass(type(each), classes)):
        own = vars(wrapper)
        if "process_group" in own and any(id(each) in tensors for each in wrapper.parameters()):
            found += filter(None, [own["process_group"], _torch_compat.replica_group(wrapper)])
    by_ranks = {tuple(dist.get_process_group_ranks(group)): group for group in found}
    in_order = sorted(by_ranks, key=lambda ranks: (len(ranks), ranks[-1] - ranks[0], ranks))
    return [by_ranks[ranks] for ranks in in_order if len(ranks) > 1]


def mean_over(group: Any, value: float, origin: object) -> float:
    """`origin` is the device that the value came from, if any."""
    # As "cpu:gloo,cuda:nccl". A group that was given no backend may have one only for the GPU.
    kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    device = torch.device("cpu" if "cpu" in kinds else kinds[0])
    if isinstance(origin, torch.device) and origin.type == device.type:
        device = origin  # The current device may be another rank's.
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total, group=group)
    return total.item() / dist.get_world_size(group)


def is_sharded(value: object) -> bool:
    """Tell whether it is a DTensor, without the import."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def sharded_like(saved: Any, live: Any) -> Any:
    """Return this rank's part of a whole tensor, if `live` is sharded. No message is sent."""
    if not (is_sharded(live) and type(saved) is torch.Tensor and saved.shape == live.shape):
        return saved
    from torch.distributed.tensor import DTensor

    whole = DTensor.from_local(saved.to(live.device), live.device_mesh, run_check=False)
    return whole.redistribute(placements=live.placements)


def _tensors_of(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    for group in value.param_groups if isinstance(value, torch.optim.Optimizer) else ():
        yield from group["params"]
