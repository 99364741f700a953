"""The tensors that DDP keeps the same on its ranks, so that a save need not read them to know."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ckptio._base import dist_compat
from ckptio._state.checksums import tensor_checksums
from ckptio._state.ddp import wrappers
from ckptio._state.entries import State

Span: TypeAlias = tuple[int, int]  # An address, and a number of elements.

_SAMPLES = 16
_PLAIN = torch.Tensor, torch.nn.Parameter


def declared(state: State) -> dict[Span | None, Hashable]:
    """Return a tag for each one's span. Ranks that give a tensor one tag have the same values.

    They are the parameters that DDP has, and the optimizers' state for those. Local steps under
    `no_sync`, or an optimizer that divides its state, make them differ. So the tag has a checksum
    of a few values of each.
    """
    tags: dict[Span | None, Hashable] = {}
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


def broadcast_buffers() -> set[Span | None]:
    """Return the spans of the buffers that DDP overwrites with rank 0's."""
    return {
        span_of(each)
        for ddp in wrappers.by_first_parameter().values()
        if dist_compat.broadcasts_buffers(ddp)
        for name, each in ddp.module.named_buffers()
        if name not in ddp.parameters_to_ignore
    } - {None}


def span_of(value: Any) -> Span | None:
    """Return where a plain tensor's values lie, or None for anything else."""
    is_plain = type(value) in _PLAIN and value.layout is torch.strided
    return (value.data_ptr(), value.numel()) if is_plain and value.data_ptr() else None


@torch.no_grad()
def _tagged(values: Iterable[Any], ranks: tuple[int, ...]) -> dict[Span | None, Hashable]:
    samples = collections.defaultdict(list)
    spans = []
    for tensor in values:
        span = span_of(tensor)
        if span and (tensor.is_contiguous() or 0 not in tensor.stride()):
            size = tensor.numel()
            count = min(size, _SAMPLES)
            sample = tensor.as_strided((count,), (max(size - 1, 0) // max(count - 1, 1),))
            samples[tensor.device, tensor.dtype].append(sample)
            spans.append(span)
    joined = [torch.cat(each).cpu() for each in samples.values()]
    return dict.fromkeys(spans, (ranks, *tensor_checksums(joined)))
