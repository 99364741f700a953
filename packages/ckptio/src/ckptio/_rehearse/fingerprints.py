"""Reduce tensors and other values to checksums, in bounded memory."""

import ctypes
import math
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptio._base.crc import crc32
from ckptio._base.generators import get_state
from ckptio._rehearse.records import Kind, Value, Values
from ckptio._state.handlers import resolve
from ckptio._state.rng import is_generator
from ckptio._state.witness import facts

_CHUNK = 1 << 20  # The elements that are copied at a time.
_SAMPLE = 1 << 16  # The elements or characters that are read of a variable.
_NAMED_ITEMS = {dict: 10_000, list: 100}  # A longer container gets one checksum for all its items.
_SCALARS = (int, float, complex, str, bytes, type(None), range, torch.dtype, torch.device)


def of_state(state: Mapping[str, Any]) -> Values:
    """Fingerprint all that a manager saves of `state`, to the last bit."""
    values = {}
    for entry in resolve(state).random_state_last():
        owner = str(entry.name)
        for name, value in _leaves(owner, entry.comparable(), frozenset(), is_entry=True):
            kind = Kind.GENERATOR if entry.is_random_state else value.kind
            values[name] = Value(value.digest, value.text, kind, owner=owner)
    return values


def of_weights(state: Mapping[str, Any]) -> int | None:
    weights = resolve(state).weights()
    return _whole(weights).digest if weights else None


def of_global_generators() -> Values:
    digests = facts.random_state().items()
    return {name: Value(digest, kind=Kind.GENERATOR) for name, digest in digests}


def of_leaf(value: Any, *, sampled: bool) -> Value | None:
    """Fingerprint a scalar, tensor, array or generator; return None for anything else."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, _SCALARS):
        is_text = isinstance(value, (str, bytes))
        text = repr(value[:_SAMPLE] if sampled and is_text else value)  # type: ignore[index]
        kind = Kind.INTEGER if isinstance(value, int) else Kind.OTHER
        return Value(_checksum(text), text if len(text) <= 40 else "", kind)
    if isinstance(value, torch.Tensor) or (numpy and isinstance(value, numpy.ndarray)):
        return _of_array(value, sampled)
    if is_generator(value):
        return Value(_whole(get_state(value)).digest, kind=Kind.GENERATOR)
    return None


def of_length(container: Any) -> Value:
    return Value(len(container), f"of length {len(container)}")


def subscript(key: object, position: int) -> str:
    """Name an item by its key, or by its position if the key may hold an address."""
    return f"[{key!r:.80}]" if isinstance(key, (str, int, float, tuple)) else f"[{position}]"


def _leaves(
    name: str, value: Any, parents: frozenset[int], *, is_entry: bool = False
) -> Iterator[tuple[str, Value]]:
    if leaf := of_leaf(value, sampled=False):
        yield name, leaf
    elif isinstance(value, (set, frozenset)):
        yield name, Value(sum(_whole(item).digest for item in value))
    elif id(value) not in parents:
        parts = _parts(name, value, parents | {id(value)}, is_entry)
        limit = _NAMED_ITEMS[dict if isinstance(value, Mapping) else list]
        is_long = isinstance(value, (Mapping, list, tuple, deque)) and len(value) > limit
        yield from [(name, _folded(parts))] if is_long else parts


def _parts(
    name: str, value: Any, parents: frozenset[int], is_entry: bool
) -> Iterator[tuple[str, Value]]:
    if isinstance(value, (Mapping, list, tuple, deque)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for position, (key, item) in enumerate(items):
            suffix = f".{key}" if is_entry and isinstance(key, str) else subscript(key, position)
            yield from _leaves(name + suffix, item, parents)
        yield name, of_length(value)
    elif getattr(value, "__dict__", None) and not isinstance(value, type):
        yield from _leaves(name, vars(value), parents, is_entry=True)
    else:
        yield name, Value(crc32(pickle.dumps(value)))


def _whole(value: object) -> Value:
    return _folded(_leaves("", value, frozenset()))


def _folded(parts: Iterator[tuple[str, Value]]) -> Value:
    digest = 0
    kind = Kind.OTHER
    for name, part in parts:
        digest = _checksum(f"{name}={part.digest}", digest)
        kind = Kind.TENSOR if part.kind is Kind.TENSOR else kind
    return Value(digest, kind=kind)


def _of_array(array: Any, sampled: bool) -> Value:
    digest = _checksum(str(array.dtype))
    text = ""
    for dense in _dense_parts(array) if isinstance(array, torch.Tensor) else [array]:
        digest = _checksum(str(tuple(dense.shape)), digest)
        for chunk in _chunks(_thinned(dense) if sampled else dense):
            digest = crc32(_bytes_of(chunk), digest)
        if dense.ndim == array.ndim == 0:
            text = f"{dense.item()!r:.40}"
    return Value(digest, text, Kind.TENSOR)


def _dense_parts(tensor: Any) -> list[torch.Tensor]:
    """Return the ordinary tensors that hold a tensor's values."""
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as a DTensor.
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [p for each in inner if isinstance(each, torch.Tensor) for p in _dense_parts(each)]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    tensor = tensor.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.int_repr() if tensor.is_quantized else tensor]


def _thinned(array: Any) -> Any:
    """Return a view of evenly spaced elements."""
    while math.prod(shape := tuple(array.shape)) > _SAMPLE:
        array = array[(slice(None),) * shape.index(max(shape)) + (slice(None, None, 2),)]
    return array


def _chunks(array: Any) -> Iterator[Any]:
    size = math.prod(array.shape)
    if size <= _CHUNK:
        yield array
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        rows = max(1, _CHUNK * len(array) // size)
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _bytes_of(array: Any) -> bytes:
    if not isinstance(array, torch.Tensor):
        return ascii(array.tolist()).encode() if array.dtype.hasobject else bytes(array.tobytes())
    array = array.cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(array.data_ptr(), array.nbytes)


def _checksum(text: str, start: int = 0) -> int:
    return crc32(text.encode(errors="backslashreplace"), start)
