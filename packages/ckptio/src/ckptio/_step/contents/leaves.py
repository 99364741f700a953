"""Walk a tree of stand-ins down to its tensors and plain values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ckptio._base.trees import KeyPath
from ckptio._format.pickles.inert import Call, Global, StorageRef
from ckptio._format.pickles.keys import children
from ckptio._format.pickles.lifting import PlainTensor

_DENSE = ("torch._utils._rebuild_tensor", *(f"torch._utils._rebuild_tensor_v{n}" for n in (2, 3)))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"


@dataclass(frozen=True)
class Dense:
    """A tensor that is a view of one storage. A bare storage counts as a flat one."""

    storage: StorageRef
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0
    stride: tuple[int, ...] = (1,)
    flags: tuple[str, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """How many elements of the storage lie between its first and its last, inclusive."""
        steps = zip(self.shape, self.stride, strict=True)
        return 1 + sum((size - 1) * step for size, step in steps) if all(self.shape) else 0

    def is_contiguous(self) -> bool:
        dims = enumerate(zip(self.shape, self.stride, strict=True))
        return all(n == 1 or step == math.prod(self.shape[dim + 1 :]) for dim, (n, step) in dims)

    def is_inside_its_storage(self) -> bool:
        if len(self.shape) != len(self.stride) or min([self.offset, *self.shape, *self.stride]) < 0:
            return False
        end = (self.offset + self.span) * self.dtype.itemsize
        return not self.span or end <= self.storage.claim.nbytes

    def part(self, corner: Sequence[int], shape: Sequence[int]) -> "Dense":
        """Return the block of this `shape` that starts at `corner`."""
        skipped = sum(start * step for start, step in zip(corner, self.stride, strict=True))
        return replace(self, shape=tuple(shape), offset=self.offset + skipped)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return the tensor, given its storage's bytes."""
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        tensor.set_(storage, self.offset, self.shape, self.stride)
        tensor = tensor.conj().resolve_conj() if "conj" in self.flags else tensor
        return -tensor if "neg" in self.flags else tensor


@dataclass(frozen=True)
class Node:
    """A place in the tree: a `tensor`, or else a value or container that `text` describes."""

    path: KeyPath
    text: str = ""
    tensor: Dense | None = None
    is_container: bool = False

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))


def walk(tree: Any) -> Iterator[Node]:
    """Yield every place, parents first. A shared container is entered only once."""
    entered: dict[int, tuple[Node, Any]] = {}
    stack: list[tuple[KeyPath, Any]] = [((), tree)]
    while stack:
        path, value = stack.pop()
        if tensor := as_dense(value):
            yield Node(path, tensor=tensor)
        elif not (parts := _parts(value)):
            yield Node(path, _text(value))
        elif id(value) in entered:
            yield Node(path, f"the same as {entered[id(value)][0].name or 'the whole'}")
        else:
            node = Node(path, _label(value), is_container=True)
            entered[id(value)] = node, value
            yield node
            stack += [((*path, _key(key)), part) for key, part in reversed(parts.items())]


def as_dense(value: Any) -> Dense | None:
    if isinstance(value, StorageRef):  # The integers of a quantized tensor, most often.
        dtype = value.claim.dtype
        numel = value.claim.numel
        is_quantized = str(dtype).startswith("torch.q")
        return (
            Dense(value, torch.uint8, (value.claim.nbytes,))
            if is_quantized
            else Dense(value, dtype, (numel,))
        )
    if not isinstance(value, Call) or not isinstance(value.function, Global):
        return None
    function = repr(value.function)
    args = value.args
    try:
        if function in _PARAMETERS:
            return as_dense(args[0])
        if function == _SUBCLASS:
            return as_dense(Call(args[0], args[2]))
        if function not in _DENSE:
            return None
        storage, offset, shape, stride = args[:4]
        if not isinstance(storage, StorageRef):
            return None
        dtype = getattr(torch, args[6].name) if function.endswith("v3") else storage.claim.dtype
        flags = tuple(args[-1]) if type(args[-1]) is dict else ()
        geometry = tuple(map(int, shape)), int(offset), tuple(map(int, stride))
    except (AttributeError, IndexError, TypeError, ValueError):
        return None  # torch did not write this, so show it as a plain call.
    return Dense(storage, dtype, *geometry, flags) if isinstance(dtype, torch.dtype) else None


def dense_of(tensor: PlainTensor) -> Dense:
    storage = StorageRef((), tensor.claim)
    return Dense(storage, tensor.dtype, tensor.shape, tensor.offset, tensor.stride)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Call):
        args = {f"({index})": arg for index, arg in enumerate(value.args)}
        state = value.state if isinstance(value.state, dict) else {"(state)": value.state}
        rest = {**(state if value.state is not None else {}), **children(value)}
        return {} if not rest and _is_flat(value.args) else args | rest
    return {} if isinstance(value, (list, tuple)) and _is_flat(value) else dict(children(value))


def _is_flat(values: Any) -> bool:
    return not any(isinstance(each, (Call, StorageRef, dict, list, tuple)) for each in values)


def _label(value: Any) -> str:
    if not isinstance(value, Call):
        return type(value).__name__
    return f"<{value.function!r}>" if isinstance(value.function, Global) else "<object>"


def _text(value: Any) -> str:
    if isinstance(value, Call):
        return _label(value) + (f"({', '.join(map(repr, value.args))})" if value.args else "")
    if isinstance(value, (set, frozenset)):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    return "{}" if isinstance(value, dict) else repr(value)


def _key(key: Any) -> Any:
    return _text(key) if isinstance(key, Call) else key
