"""How far a loader has come, and the checksums that tell whether it came the same way again."""

import dataclasses
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from ckptio._loader.reachable import attributes

_MOST_ELEMENTS = 256
_MOST_DEPTH = 6


@dataclasses.dataclass
class Progress:
    """What a loader saves. The field names are part of the stored format.

    Attributes:
        seed: The seed of the global generators.
        own_seeds: The seed of each generator that the sampler or an iterable dataset holds.
        epoch: How many epochs have ended.
        position: How many batches of this epoch were handed out, since `offset`.
        offset: How many samples of this epoch were handed out with another number of ranks.
        checksum: The checksum of this epoch's first indices, once they are drawn.
        sampler_has_memory: Whether an epoch changed the sampler, as an in-place shuffle does.
        streams: For an iterable dataset, each worker's `Cursor` as a dict.
        previous_stream: The last cursor of the epoch before, if it was read without workers.
    """

    seed: int
    own_seeds: dict[str, int]
    epoch: int = 0
    position: int = 0
    offset: int = 0
    checksum: int | None = None
    sampler_has_memory: bool = False
    streams: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    previous_stream: dict[str, Any] | None = None

    def copy(self) -> "Progress":
        return dataclasses.replace(self, streams=list(self.streams))

    def start(self, epoch: int) -> None:
        self.epoch, self.position, self.offset = epoch, 0, 0
        self.checksum, self.streams = None, []


def checksum(value: object, previous: int = 0) -> int:
    """Extend a checksum by a batch or by indices. It samples large arrays, to stay cheap."""
    return zlib.crc32(ascii(_summary(value, _MOST_DEPTH)).encode(), previous)


def _summary(value: Any, depth: int) -> object:
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        return None
    if hasattr(type(value), "reshape") and hasattr(value, "tolist"):  # A tensor or a NumPy array.
        sample = _sample(value.reshape(-1)).tolist()
        return _summary(sample, depth) if str(value.dtype) == "object" else sample
    if isinstance(value, (str, bytes)):
        return _sample(value)
    if isinstance(value, numbers.Number):
        return value
    if not depth:
        return None
    if not isinstance(value, (list, tuple)):
        value = list((value if isinstance(value, Mapping) else attributes(value)).values())
    return [_summary(item, depth - 1) for item in _sample(value)]


def _sample(sequence: Any) -> Any:
    # An odd step seldom keeps to one column of a batch, which may hold only padding.
    return sequence[:: len(sequence) // _MOST_ELEMENTS | 1]
