"""The checksum that tells whether a loader has given the same batches again."""

import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from ckptio._loader.reachable import attributes

_MOST_ELEMENTS = 256
_MOST_DEPTH = 6


def checksum(value: object, *, reads_devices: bool = True) -> int:
    return zlib.crc32(digest(value, reads_devices=reads_devices))


def digest(value: object, *, reads_devices: bool = True) -> bytes:
    """Describe a batch or indices. It samples large arrays, to stay cheap.

    Args:
        value: What to describe. Stored checksums rely on the result, so it must never change.
        reads_devices: Whether to read the tensors on a GPU, which waits for the GPU.
    """
    return ascii(_summary(value, _MOST_DEPTH, reads_devices)).encode()


def _summary(value: Any, depth: int, reads_devices: bool) -> object:
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        return None
    if isinstance(value, torch.Tensor) and not (value.is_cpu or reads_devices):
        return list(value.shape)
    if hasattr(type(value), "reshape") and hasattr(value, "tolist"):  # A tensor or a NumPy array.
        sample = _sample(value.reshape(-1)).tolist()
        has_objects = str(value.dtype) == "object"
        return _summary(sample, depth, reads_devices) if has_objects else sample
    if isinstance(value, (str, bytes)):
        return _sample(value)
    if isinstance(value, numbers.Number):
        return value
    if not depth:
        return None
    if not isinstance(value, (list, tuple)):
        value = list((value if isinstance(value, Mapping) else attributes(value)).values())
    return [_summary(item, depth - 1, reads_devices) for item in _sample(value)]


def _sample(sequence: Any) -> Any:
    # An odd step seldom keeps to one column of a batch, which may hold only padding.
    return sequence[:: len(sequence) // _MOST_ELEMENTS | 1]
