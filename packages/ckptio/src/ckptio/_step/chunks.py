"""The part of a tensor that this rank has, and the other ranks that have the same part."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptio._base import dist_compat, torch_compat
from ckptio._state.tensors import is_sharded


class Chunk(NamedTuple):
    """A block of a tensor, which starts at `offsets`."""

    offsets: tuple[int, ...]
    tensor: torch.Tensor


class Spread(NamedTuple):
    """How a sharded tensor lies on the ranks, by their numbers in the whole job.

    Attributes:
        ranks: Those that have a part of it.
        replicas: For each part, the ranks that have it.
        is_partial: Whether the ranks have summands, and so no two have the same part.
    """

    ranks: tuple[int, ...]
    replicas: list[list[int]]
    is_partial: bool = False


class Sharding:
    """Answers for the tensors of one call. Most of them are sharded alike, so it remembers."""

    def __init__(self) -> None:
        self._corners: dict[Hashable, tuple[int, ...]] = {}
        self._spreads: dict[Hashable, Spread] = {}

    def chunks_of(self, tensor: Any) -> list[Chunk]:
        """Return the blocks that are not empty, detached."""
        if not is_sharded(tensor):
            found = [Chunk((0,) * tensor.ndim, tensor)]
        elif dist_compat.is_sharded_tensor(tensor):
            shards = tensor.local_shards()
            found = [Chunk(tuple(each.metadata.shard_offsets), each.tensor) for each in shards]
        else:
            key = tensor.shape, tensor.device_mesh, tensor.placements
            if key not in self._corners:
                self._corners[key] = dist_compat.local_corner(tensor)
            found = [Chunk(self._corners[key], dist_compat.local_part(tensor))]
        return [Chunk(offsets, part.detach()) for offsets, part in found if part.numel()]

    def spread_of(self, tensor: Any) -> Spread:
        if dist_compat.is_sharded_tensor(tensor):
            ranks = dist.get_process_group_ranks(dist_compat.group_of(tensor))
            return Spread(tuple(sorted(ranks)), [[rank] for rank in ranks])
        key = tensor.device_mesh, tensor.placements
        if key not in self._spreads:
            self._spreads[key] = _spread_over(*key)
        return self._spreads[key]


def form_of(tensor: Any) -> str:
    """Describe how a DTensor is sharded, in words that hold on any number of ranks."""
    return f"{tensor.device_mesh.mesh_dim_names} {tensor.placements}"


def cut_out(tensor: torch.Tensor) -> torch.Tensor:
    """Saving a view saves its whole storage, so cut out a tensor that is a small part of one."""
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor or tensor.untyped_storage().nbytes() <= 1.1 * tensor.nbytes:
        return tensor
    if not (tensor.is_contiguous() and torch_compat.is_plain(tensor)):
        return tensor.to("cpu", copy=True)
    start = int(tensor.storage_offset()) * tensor.element_size()
    part = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(part, 0, tensor.shape, tensor.stride())


def _spread_over(mesh: Any, placements: Any) -> Spread:
    grid = mesh.mesh
    copied = [dim for dim, each in enumerate(placements) if each.is_replicate()]
    divided = [dim for dim in range(grid.ndim) if dim not in copied]
    parts = torch.Size(grid.shape[dim] for dim in divided).numel()
    return Spread(
        tuple(sorted(grid.flatten().tolist())),
        grid.permute(*divided, *copied).reshape(parts, -1).tolist(),
        is_partial=any(each.is_partial() for each in placements),
    )
