"""Checksums of live values. A tensor's is computed on its own device, from all of its bytes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckptio._base import memory
from ckptio._base.crc import crc32
from ckptio._base.memory import Blob, DeviceBytes
from ckptio._base.threads import Task, ThreadPool, usable_cores
from ckptio._format.pickles.pickling import capture

_HOST_PIECE_BYTES = 16 << 20
_DEVICE_PIECE_WORDS = 4 << 20
_MAX_THREADS = 8


def checksum(value: object) -> int:
    return checksums([value])[0]


def checksums(values: Sequence[Any]) -> list[int]:
    """Return a checksum of what a save would store for each value, or for this rank's shard."""
    captures = [capture(each.to_local() if hasattr(each, "to_local") else each) for each in values]
    blobs = {_identity(blob): blob for each in captures for blob in each.blobs}
    factors = functools.cache(_factors)
    with ThreadPool(min(usable_cores(), _MAX_THREADS) - 1) as pool:
        tasks: dict[object, list[Task[int]]] = {}
        for key, blob in blobs.items():
            if isinstance(blob, DeviceBytes):
                memory.synchronize(blob.storage.device)
                tasks[key] = [Task(functools.partial(_on_device, blob, factors))]
            else:
                starts = range(0, len(blob), _HOST_PIECE_BYTES)
                tasks[key] = [pool.submit(crc32, blob[i : i + _HOST_PIECE_BYTES]) for i in starts]
        for pieces in tasks.values():  # Take part, and don't wait while there is work left.
            for task in pieces:
                task.run()
        sums = {key: [task.result() for task in pieces] for key, pieces in tasks.items()}
    return [
        crc32(each.pickled + repr([sums[_identity(blob)] for blob in each.blobs]).encode())
        for each in captures
    ]


def _identity(blob: Blob) -> object:
    """Tied tensors share their memory, which is read only once."""
    return memory.storage_address(blob), blob.nbytes


def _on_device(blob: DeviceBytes, factors_on: Callable[[torch.device], torch.Tensor]) -> int:
    """Add up the words, each times a random odd number, modulo 2**64. Only the sums are copied."""
    data = blob.as_tensor()
    factors = factors_on(data.device)
    words = data if blob.nbytes % 4 or not blob.nbytes else data.view(torch.int32)
    sums = [(piece * factors[: len(piece)]).sum() for piece in words.split(len(factors))]
    return crc32(repr(torch.stack(sums).tolist()).encode())


def _factors(device: torch.device) -> torch.Tensor:
    return _host_factors().to(device)


@functools.cache
def _host_factors() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    size = (_DEVICE_PIECE_WORDS,)
    return torch.randint(1 << 62, size, generator=generator, device="cpu") * 2 + 1
