"""Write plain tensors' pickle opcodes directly; the pickler would call Python for each field.

The pickler leaves a marker where each such tensor belongs, and `splice` puts the opcodes there.
They make the same call that `Tensor.__reduce_ex__` asks for.
"""

import functools
import os
import pickle
from collections import Counter, OrderedDict
from typing import Any, TypeAlias

import torch

from ckptio._base import torch_compat

PROTOCOL = 2  # The only one that torch's restricted unpickler reads in full.
# A persistent id that no object's own data holds, and that the pickler does not memoize.
MARKER = int.from_bytes(os.urandom(16), "little")

# How a pickle names a storage: "storage", its class, key, location and number of elements.
StorageId: TypeAlias = tuple[str, type, str, str, int]


def splice(pickled: bytes, tensors: list[tuple[torch.Tensor, StorageId]], first_slot: int) -> bytes:
    """Replace each marker by its tensor. Memo slots from `first_slot` on must be unused."""
    head, *gaps = pickled.split(_integer(MARKER) + pickle.BINPERSID)
    memo = _Memo(first_slot)
    parts = [head]
    uses = Counter(id(tensor) for tensor, _ in tensors)
    for (tensor, storage), gap in zip(tensors, gaps, strict=True):
        if uses[id(tensor)] == 1:
            parts += _call(tensor, storage, memo), gap
        else:
            parts += memo.get(tensor) or _call(tensor, storage, memo) + memo.put(tensor), gap
    return b"".join(parts)


class _Memo:
    """Objects that are written once, and afterwards referred to by their slot."""

    def __init__(self, first_slot: int) -> None:
        self._first_slot = first_slot
        self._gets: dict[int, bytes] = {}

    def get(self, obj: object) -> bytes | None:
        return self._gets.get(id(obj))

    def put(self, obj: object) -> bytes:
        slot = (self._first_slot + len(self._gets)).to_bytes(4, "little")
        self._gets[id(obj)] = pickle.LONG_BINGET + slot
        return pickle.LONG_BINPUT + slot

    def name(self, obj: Any) -> bytes:
        """Refer to a class or a function."""
        return self._gets.get(id(obj)) or (
            pickle.GLOBAL + f"{obj.__module__}\n{obj.__name__}\n".encode() + self.put(obj)
        )


def _call(tensor: torch.Tensor, storage: StorageId, memo: _Memo) -> bytes:
    """`_rebuild_tensor_v2(storage, offset, shape, stride, requires_grad, OrderedDict())`."""
    _, storage_class, key, location, numel = storage
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    rest = _from_the_key(key, location, numel, *geometry, tensor.requires_grad)
    names = memo.name(torch_compat.rebuild_tensor), memo.name(storage_class)
    return b"".join(
        (names[0], _OPEN_ARGUMENTS, names[1], rest, memo.name(OrderedDict), _CLOSE_ARGUMENTS)
    )


# A run saves the same tensors again and again.
@functools.lru_cache(maxsize=4096)
def _from_the_key(key: str, *description: Any) -> bytes:
    return _text(key) + _after_the_key(*description)


@functools.lru_cache(maxsize=1024)
def _after_the_key(
    location: str,
    numel: int,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
) -> bytes:
    storage = _text(location) + _integer(numel) + pickle.TUPLE + pickle.BINPERSID
    flag = pickle.NEWTRUE if requires_grad else pickle.NEWFALSE
    return storage + _integer(offset) + _integers(shape) + _integers(stride) + flag


def _integer(value: int) -> bytes:
    return pickle.dumps(value, PROTOCOL)[2:-1]  # Without PROTO and STOP.


def _integers(values: tuple[int, ...]) -> bytes:
    return pickle.MARK + b"".join(map(_integer, values)) + pickle.TUPLE


def _text(value: str) -> bytes:
    data = value.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


_OPEN_ARGUMENTS = pickle.MARK + pickle.MARK + _text("storage")
_CLOSE_ARGUMENTS = pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.TUPLE + pickle.REDUCE
