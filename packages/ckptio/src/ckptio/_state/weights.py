"""Find a state's weights among its captures, so that a job can check the snapshot for NaN."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from ckptio._base import memory
from ckptio._base.memory import Capture, DeviceBytes
from ckptio._base.staging import as_lists
from ckptio._base.torch_compat import has_flat_storage
from ckptio._base.trees import children
from ckptio._state.entries import State, is_hidden
from ckptio._state.tensors import innermost, storage_of, tensors_in

_Span: TypeAlias = tuple[int, int, int, torch.dtype]  # A blob, a range of its bytes, and a dtype.

_REAL_DTYPES = {
    **{each: each for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


class Masks:
    """The parameters that hold minus infinity on purpose, since they did from the start.

    Attributes:
        known: Their ids, or None until a restore or the first save has shown them.
    """

    def __init__(self) -> None:
        self.known: set[int] | None = None

    @torch.no_grad()
    def learn(self, parameters: Iterable[torch.Tensor]) -> None:
        real = {id(each): innermost(each) for each in parameters if _is_readable(innermost(each))}
        smallest = as_lists([each.amin().view(1) for each in real.values()])
        self.known = {
            key for key, (value,) in zip(real, smallest, strict=True) if value == -math.inf
        }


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
        if blobs:
            self._spans = _spans((p for each in state for p in each.trained()), numbers)
        if blobs and not self._spans:
            every = state.weights()
            self._spans = _spans((p for p in every if isinstance(p, torch.nn.Parameter)), numbers)
        if blobs and not self._spans:
            listed = {
                name: node for name, node in children(contents).items() if not is_hidden(name)
            }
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
        if not (self._are_parameters and found):
            return False
        unbounded = {key for key, (smallest, _) in found if smallest == -math.inf}
        if masks.known is None:
            masks.known = unbounded
        return any(largest == math.inf for _, (_, largest) in found) or not unbounded <= masks.known


def _is_readable(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not has_flat_storage(tensor):
        return False
    return tensor.dtype in _REAL_DTYPES.values() and tensor.numel() > 0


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
