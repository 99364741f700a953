"""Checksums of live values. A tensor's is computed on its own device, from all of its bytes."""

import collections
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from ckptio._base import memory
from ckptio._base.crc import crc32
from ckptio._base.memory import Blob, DeviceBytes
from ckptio._base.staging import as_lists
from ckptio._base.threads import Task, ThreadPool, usable_cores
from ckptio._base.torch_compat import is_plain
from ckptio._format.pickles.pickling import capture

_HOST_PIECE_BYTES = 16 << 20
_DEVICE_PIECE_WORDS = 4 << 20
_MAX_THREADS = 8
_SMALL_BYTES = 64 << 10
_GPU = re.compile(rb"X.\0\0\0cuda:[0-9]+", re.DOTALL)  # A storage's location, with its opcode.


def checksum(value: object) -> int:
    return checksums([value])[0]


def checksums(values: Sequence[Any], *, on_any_gpu: bool = False) -> list[int]:
    """Return a checksum of what a save would store for each value, or for this rank's shard."""
    captures = [capture(each.to_local() if hasattr(each, "to_local") else each) for each in values]
    blobs = {_identity(blob): blob for each in captures for blob in each.blobs}
    on_host = {key: blob for key, blob in blobs.items() if isinstance(blob, memoryview)}
    on_device = {key: blob for key, blob in blobs.items() if isinstance(blob, DeviceBytes)}
    sums = _on_host(on_host) | _on_devices(on_device)
    pickles = [_GPU.sub(b"", each.pickled) if on_any_gpu else each.pickled for each in captures]
    return [
        crc32(pickled + repr([sums[_identity(blob)] for blob in each.blobs]).encode())
        for pickled, each in zip(pickles, captures, strict=True)
    ]


def tensor_checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return checksums that are the same on any GPU. Small tensors are read many at a time."""
    small = collections.defaultdict(list)
    others = []
    for number, each in enumerate(tensors):
        if type(each) is torch.Tensor and is_plain(each) and each.nbytes <= _SMALL_BYTES:
            small[each.device, each.dtype].append(number)
        else:
            others.append(number)
    found = dict(zip(others, checksums([tensors[n] for n in others], on_any_gpu=True), strict=True))
    for (_, dtype), numbers in small.items():
        joined = torch.cat([tensors[n].reshape(-1) for n in numbers]).cpu()
        data = memory.view_of(joined.untyped_storage(), joined.nbytes)
        for number in numbers:
            size = tensors[number].nbytes
            found[number] = crc32(bytes(data[:size]) + str(dtype).encode())
            data = data[size:]
    return [found[number] for number in range(len(tensors))]


def _identity(blob: Blob) -> object:
    """Tied tensors share their memory, which is read only once."""
    return memory.storage_address(blob), blob.nbytes


def _on_host(blobs: dict[object, memoryview]) -> dict[object, list[int]]:
    with ThreadPool(min(usable_cores(), _MAX_THREADS) - 1) as pool:
        tasks: dict[object, list[Task[int]]] = {}
        for key, blob in blobs.items():
            starts = range(0, len(blob), _HOST_PIECE_BYTES)
            tasks[key] = [pool.submit(crc32, blob[i : i + _HOST_PIECE_BYTES]) for i in starts]
        for pieces in tasks.values():  # Take part, and don't wait while there is work left.
            for task in pieces:
                task.run()
        return {key: [task.result() for task in pieces] for key, pieces in tasks.items()}


def _on_devices(blobs: dict[object, DeviceBytes]) -> dict[object, list[int]]:
    """Add up the words, each times a random odd number, modulo 2**64. Only the sums are copied."""
    memory.synchronize({blob.storage.device for blob in blobs.values()})
    factors_on = functools.cache(_factors)
    sums = []
    for blob in blobs.values():
        data = blob.as_tensor()
        factors = factors_on(data.device)
        words = data if blob.nbytes % 4 or not blob.nbytes else data.view(torch.int32)
        pieces = words.split(len(factors))
        sums.append(torch.stack([(piece * factors[: len(piece)]).sum() for piece in pieces]))
    values = zip(blobs, as_lists(sums), strict=True)
    return {key: [crc32(repr(each).encode())] for key, each in values}


def _factors(device: torch.device) -> torch.Tensor:
    return _host_factors().to(device)


@functools.cache
def _host_factors() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    size = (_DEVICE_PIECE_WORDS,)
    return torch.randint(1 << 62, size, generator=generator, device="cpu") * 2 + 1
