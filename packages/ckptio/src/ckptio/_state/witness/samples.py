"""A few elements of each parameter and gradient. They stay on their device until `on_host`."""

import collections
import functools
import itertools
from collections.abc import Sequence

import torch

from ckptio._base import memory
from ckptio._state.tensors import innermost

_MOST_ELEMENTS = 2048  # Of all parameters together.
_MOST_OF_EACH = 32


class Sampler:
    """Picks a run of elements from inside each tensor, or of very many from evenly spaced ones.

    Attributes:
        parameters: Those that it samples, in the order of the samples.
        ids: Their ids, which stay after `release`.
        counts: How many elements it takes from each.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._given_ids = list(map(id, parameters))
        usable = [each for each in parameters if _is_usable(innermost(each))]
        usable = usable[:: -(-len(usable) // _MOST_ELEMENTS) or 1]
        by_device = collections.defaultdict(list)
        for each in usable:
            by_device[each.device].append(each)
        self.parameters = list(itertools.chain(*by_device.values()))
        self.ids = list(map(id, self.parameters))
        most = min(_MOST_OF_EACH, _MOST_ELEMENTS // max(len(usable), 1))
        sizes = [innermost(each).numel() for each in self.parameters]
        self.counts = [min(size, most) for size in sizes]
        self._forms = [
            (size, (count,), (size - count) // 3)
            for size, count in zip(sizes, self.counts, strict=True)
        ]
        self._ends = list(itertools.accumulate(map(len, by_device.values())))
        self._addresses: list[int] = []
        self._views: list[torch.Tensor] = []

    def is_of(self, parameters: Sequence[torch.Tensor]) -> bool:
        return self._given_ids == list(map(id, parameters))

    def weights(self) -> "Sample":
        """Making the views takes most of the time, so they are kept while the memory stays."""
        addresses = [innermost(each).data_ptr() for each in self.parameters]
        if addresses != self._addresses:
            self._addresses = addresses
            self._views = self._views_of(self.parameters)
        return self._sample(self._views)

    def gradients(self) -> "Sample":
        return self._sample(self._views_of([each.grad for each in self.parameters]))

    def release(self) -> None:
        self.parameters = []
        self._views = []

    def _views_of(self, tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        """Take one tensor for each parameter. One that is missing or unusual counts as zeros."""
        views = []
        for tensor, parameter, form in zip(tensors, self.parameters, self._forms, strict=True):
            size, shape, start = form
            local = None if tensor is None else innermost(tensor)
            if local is not None and _is_dense(local) and local.numel() == size:
                views.append(local.as_strided(shape, (1,), local.storage_offset() + start))
            else:
                views.append(torch.zeros(shape, device=parameter.device))
        return views

    def _sample(self, views: list[torch.Tensor]) -> "Sample":
        spans = itertools.pairwise([0, *self._ends])
        return Sample([torch.cat(views[start:end]) for start, end in spans])


class Sample:
    """One tensor on each device, which that device's current stream has yet to fill."""

    def __init__(self, parts: list[torch.Tensor]) -> None:
        self._parts = parts
        streams = (torch.cuda.current_stream(each.device) for each in parts if each.is_cuda)
        self._events = [each.record_event() for each in streams]

    @property
    def is_on_host(self) -> bool:
        return not self._events

    @functools.cached_property
    def on_host(self) -> torch.Tensor:
        """This waits for the GPUs, so the training thread must not read it unless `is_on_host`."""
        for event in self._events:
            event.synchronize()
        parts = [torch.zeros(0, dtype=torch.float64, device="cpu")]
        for each in self._parts:
            with memory.side_stream(each.device):
                part = each.cpu()
            parts.append(part.real + part.imag if part.is_complex() else part)
        return torch.cat(parts)


def _is_usable(tensor: torch.Tensor) -> bool:
    """A background thread must be able to read the device, and `cat` to promote the dtype."""
    is_wide = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
    return (
        (tensor.is_cpu or tensor.is_cuda) and is_wide and _is_dense(tensor) and tensor.numel() > 0
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether its elements fill one range of memory."""
    if tensor.layout is not torch.strided:
        return False
    if tensor.is_contiguous():
        return True
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in steps) + 1 == tensor.numel()
