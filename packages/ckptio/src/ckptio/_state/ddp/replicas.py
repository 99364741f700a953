"""The tensors that DDP keeps the same on its ranks, so that a save need not read them to know."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from ckptio._base import dist_compat, torch_compat
from ckptio._state.checksums import checksum
from ckptio._state.ddp import wrappers
from ckptio._state.entries import State

_SAMPLES = 16


def declared(state: State) -> dict[int, Hashable]:
    """Return a tag for their storages' ids. Ranks that give a tensor one tag have the same values.

    They are the parameters that DDP has, and the optimizers' state for those. Local steps under
    `no_sync`, or an optimizer that divides its state, make them differ. So the tag has a checksum
    of a few values of each.
    """
    tags: dict[int, Hashable] = {}
    for ddp in wrappers.by_first_parameter().values():
        ignored = ddp.parameters_to_ignore
        parameters = [each for name, each in ddp.module.named_parameters() if name not in ignored]
        ranks = tuple(dist.get_process_group_ranks(ddp.process_group))
        tags |= _tagged(parameters, ranks)
        for optimizer in state.optimizers():
            own = filter(None, map(optimizer.state.get, parameters))
            values = (value for each in own if isinstance(each, dict) for value in each.values())
            tags |= _tagged(values, ranks)
    return tags


def broadcast_buffers() -> set[int]:
    """Return the ids of the storages that DDP overwrites with rank 0's."""
    return {
        id(each.untyped_storage())
        for ddp in wrappers.by_first_parameter().values()
        if dist_compat.broadcasts_buffers(ddp)
        for name, each in ddp.module.named_buffers()
        if name not in ddp.parameters_to_ignore and _is_dense(each)
    }


@torch.no_grad()
def _tagged(values: Iterable[Any], ranks: tuple[int, ...]) -> dict[int, Hashable]:
    samples = collections.defaultdict(list)
    storages = []
    for tensor in filter(_is_dense, values):
        size = tensor.numel()
        storage = tensor.untyped_storage()
        if size and storage.nbytes() >= (tensor.storage_offset() + size) * tensor.element_size():
            count = min(size, _SAMPLES)
            stride = (size - 1) // max(count - 1, 1)
            samples[tensor.device, tensor.dtype].append(tensor.as_strided((count,), (stride,)))
            storages.append(id(storage))
    return dict.fromkeys(
        storages, (ranks, checksum([torch.cat(s).cpu() for s in samples.values()]))
    )


def _is_dense(value: object) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and torch_compat.has_flat_storage(value)
