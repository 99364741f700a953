"""Find a state's weights among its captures, so that a job can check the snapshot for NaN."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from ckptio._base import memory
from ckptio._base.memory import Capture, DeviceBytes
from ckptio._base.staging import as_lists
from ckptio._base.trees import children
from ckptio._state.entries import State, is_hidden
from ckptio._state.tensors import innermost, storage_of, storages_in, tensors_in
from ckptio._state.values.memory import is_ordinary

_Span: TypeAlias = tuple[int, int, int, torch.dtype]  # A blob, a range of its bytes, and a dtype.

_REAL_DTYPES = {
    **{each: each for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


class Masks:
    """Tells the parameters that hold minus infinity on purpose: they did when they were first seen.

    Those that are seen for the first time in a save count too, as an added layer's do.
    """

    def __init__(self) -> None:
        self._is_mask: dict[int, bool] = {}  # By the parameter's id.

    @torch.no_grad()
    def learn(self, parameters: Iterable[torch.Tensor], *, are_sound: bool = True) -> None:
        real = {id(each): innermost(each) for each in parameters if _is_readable(innermost(each))}
        smallest = as_lists([each.amin().view(1) for each in real.values()])
        for key, (value,) in zip(real, smallest, strict=True):
            self._is_mask[key] = are_sound and value == -math.inf

    @torch.no_grad()
    def finds_nan(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Check live parameters, or this rank's shards of them."""
        real = {id(each): innermost(each) for each in parameters if _is_readable(innermost(each))}
        extremes = as_lists([torch.stack(each.aminmax()) for each in real.values()])
        return any(
            not (largest < math.inf and self.allow(key, smallest))
            for key, (smallest, largest) in zip(real, extremes, strict=True)
        )

    def allow(self, key: int, smallest: float) -> bool:
        is_unbounded = smallest == -math.inf
        return self._is_mask.setdefault(key, is_unbounded) or not is_unbounded


class Weights:
    """The saved parameters of a state's optimizers; or else of its modules; or else all tensors.

    Buffers and plain values are left out, since they may hold NaN or infinity on purpose. For the
    same reason, infinity counts only in a parameter, and minus infinity only if that is no mask.
    """

    def __init__(self, state: State, contents: Any, captures: Sequence[Capture]) -> None:
        blobs = [blob for each in captures for blob in each.blobs]
        numbers = {memory.storage_address(blob): number for number, blob in enumerate(blobs)}
        self._spans: dict[_Span, int] = {}  # With the tensor's id.
        self._are_parameters = True
        if not blobs:
            return
        listed = {name: node for name, node in children(contents).items() if not is_hidden(name)}
        for parameters in _parameters_in_turn(state):
            self._spans = _spans(parameters, numbers)
            # Another rank may write all of them.
            if self._spans or not storages_in(parameters).isdisjoint(storages_in(listed)):
                return
        tensors = (each for each in tensors_in(listed) if id(each) not in state.values.arrays)
        self._spans = _spans(tensors, numbers)
        self._are_parameters = False

    def have_nan(self, captures: Sequence[Capture], masks: Masks) -> bool:
        """Read the weights in the same captures, or in a snapshot of them."""
        blobs = [blob for each in captures for blob in each.blobs]
        extremes = []
        for number, start, end, dtype in self._spans:
            blob = blobs[number]
            if isinstance(blob, DeviceBytes):
                data = blob.as_tensor()
            else:
                data = torch.frombuffer(blob, dtype=torch.uint8)
            extremes.append(torch.stack(data[start:end].view(dtype).aminmax()))  # NaN if any is.
        found = list(zip(self._spans.values(), as_lists(extremes), strict=True))
        if any(math.isnan(largest) for _, (_, largest) in found):
            return True
        return self._are_parameters and any(
            largest == math.inf or not masks.allow(key, smallest)
            for key, (smallest, largest) in found
        )


def _parameters_in_turn(state: State) -> Iterator[list[torch.Tensor]]:
    yield [parameter for each in state for parameter in each.trained()]
    yield [each for each in state.weights() if isinstance(each, torch.nn.Parameter)]


def _is_readable(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) and tensor.dtype in _REAL_DTYPES.values() and tensor.numel() > 0


def _spans(tensors: Iterable[torch.Tensor], numbers: dict[int, int]) -> dict[_Span, int]:
    """Locate those of the tensors that lie in a blob, given each blob's number by its address."""
    spans = {}
    for outer in tensors:
        tensor = innermost(outer)
        storage = storage_of(tensor)
        if tensor.dtype not in _REAL_DTYPES or not isinstance(storage, torch.UntypedStorage):
            continue
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.nbytes:
            address = tensor.data_ptr()
            base = address if address in numbers else storage.data_ptr()  # A shard may be cut out.
            if base and base in numbers:
                start = address - base
                dtype = _REAL_DTYPES[tensor.dtype]
                spans[numbers[base], start, start + tensor.nbytes, dtype] = id(outer)
    return spans
