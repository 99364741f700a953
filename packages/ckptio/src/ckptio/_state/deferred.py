"""`Deferred`: a saved tensor that stays in its file until it is copied into a live one."""

import math
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

import torch

from ckptio._base import dist_compat, torch_compat
from ckptio._base.trees import rebuild

# The smallest tensors are read at once, up to this many bytes in all. That spares a second read.
READ_AT_ONCE_BYTES = 32 << 20
# A smaller tensor is not worth the time and the memory that deferring takes.
LEAST_DEFERRED_BYTES = 16 << 10

# What a deferred tensor can tell without its values.
_DESCRIPTIONS = {
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "nbytes",
    "element_size",
    "__len__",
    "dtype",
    "is_floating_point",
    "is_complex",
    "requires_grad",
    "layout",
    "stride",
    "storage_offset",
    "is_contiguous",
    "is_nested",
    "is_quantized",
    "is_sparse",
    "device",
    "is_cpu",
    "is_cuda",
    "is_meta",
}


class Stored(Protocol):
    """Where a deferred tensor's values are.

    Attributes:
        twin: The live tensor that it is meant for. With none, it is read just as it was saved.
    """

    twin: Any = None

    def storage(self) -> torch.UntypedStorage:
        """Return what it shares with its aliases. That may be on the meta device."""

    def copy_into(self, target: torch.Tensor) -> None:
        """Fill a tensor of its shape, or this rank's shard of one."""

    def read(self) -> torch.Tensor:
        """Return a tensor with its values, sharded like the twin."""


class Deferred(torch.Tensor):
    """`live.copy_(deferred)` and `deferred.to(device)` stream it. Any other use `settle`s it."""

    stored: Stored
    shards: torch.Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if name in _DESCRIPTIONS:
            with torch_compat.plain_dispatch():
                return func(*args, **kwargs)
        if name == "copy_" and len(args) > 1 and can_stream(args[0], args[1]):
            args[1].stored.copy_into(args[0])
            return args[0]
        if name == "to" and class_of(args[0]) is torch.Tensor and "memory_format" not in kwargs:
            return _converted(*args, **kwargs)
        both = args, kwargs
        args, kwargs = rebuild(both, both, lambda path, node, twin: settle(node))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from inside another subclass. torch holds the tensor here, so it can't settle."""
        both = args, kwargs or {}
        args, kwargs = rebuild(
            both, both, lambda _, n, twin: n.stored.read() if type(n) is cls else n
        )
        return func(*args, **kwargs)


class Backlog:
    """The deferred tensors of one file or folder. Call `check`, then `fill`, then `finish`."""

    def __init__(self) -> None:
        self._tensors: dict[int, Deferred] = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def add(self, like: torch.Tensor, stored: Stored) -> Deferred:
        """Return a new one with the shape, the strides and the dtype of a meta tensor."""
        tensor: Deferred = torch_compat.without_storage(Deferred, like)
        tensor.stored = stored
        self._tensors[id(tensor)] = tensor
        return tensor

    def has(self, tensor: object) -> bool:
        return type(tensor) is Deferred and id(tensor) in self._tensors

    def waiting(self) -> list[Deferred]:
        return list(filter(self.has, self._tensors.values()))

    def keep_only(self, tensors: Iterable[Deferred]) -> None:
        self._tensors = {id(each): each for each in tensors}

    def drop_unused(self) -> None:
        """Forget the tensors that nothing else holds."""
        references = list(map(weakref.ref, self.waiting()))  # torch can't swap while these exist.
        self._tensors.clear()
        self.keep_only(tensor for each in references if (tensor := each()) is not None)

    def settle_all(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give those of the tensors that it has their values."""
        for tensor in filter(self.has, tensors):
            settle(tensor)

    def check(self) -> None:
        """Raise if anything that this rank will read is damaged."""

    def fill(self, pairs: Sequence[tuple[torch.Tensor, Deferred]]) -> None:
        """Copy each deferred tensor into the live one that it is paired with."""
        for live, saved in pairs:
            saved.stored.copy_into(live)

    def finish(self) -> None:
        """Settle each tensor that an object has kept. Drop all other references first."""
        self.drop_unused()
        self.settle_all(self.waiting())
        self._tensors.clear()


def settle(tensor: Any) -> Any:
    """Turn a deferred tensor into a plain one, in place. A sharded one can only be returned."""
    if type(tensor) is not Deferred:
        return tensor
    if tensor.shards is not None:
        return tensor.shards
    with torch.inference_mode(False):  # Training must be able to change what is read.
        values = tensor.stored.read()
    if type(values) is not torch.Tensor:
        tensor.shards = values
        return values
    torch.utils.swap_tensors(tensor, values)
    return tensor


def class_of(value: Any) -> type:
    """Return the class that a value has once it is settled or detached."""
    if type(value) is Deferred:
        return type(value.stored.twin) if hasattr(value.stored.twin, "placements") else torch.Tensor
    return torch.Tensor if type(value) is torch.nn.Parameter else type(value)


def is_fillable(live: Any) -> bool:
    """Tell a plain tensor, or a DTensor of one, from those that have a layout of their own."""
    if not torch.is_tensor(live) or torch.nn.parameter.is_lazy(live):
        return False
    local = dist_compat.local_part(live) if hasattr(live, "placements") else live
    if class_of(local) is not torch.Tensor or type(local) is Deferred:
        return False
    return local.layout is torch.strided and not (local.is_quantized or local.is_nested)


def can_stream(live: Any, saved: Any) -> bool:
    return type(saved) is Deferred and is_fillable(live) and live.shape == saved.shape


def least_deferred(sizes: Collection[int]) -> float:
    """Return the size from which on tensors are deferred, if there are these."""
    total = 0
    for size in sorted(sizes):
        total += size
        if total > READ_AT_ONCE_BYTES and size >= LEAST_DEFERRED_BYTES:
            return size
    return math.inf


def _converted(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not Deferred:  # It only names the dtype and the device.
        return tensor.to(*map(settle, args), **kwargs)
    probe = torch.empty(0, dtype=tensor.dtype, device="cpu")
    converted = probe.to(*args, **kwargs)
    if converted is probe:
        return tensor
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    new = torch.empty_like(like, dtype=converted.dtype, device=converted.device)
    tensor.stored.copy_into(new)
    return new
