"""Read from a GPU with few syncs, and through bounded host memory."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ckptio._base.memory import Blob, DeviceBytes, synchronize, view_of

STAGING_BYTES = 16 << 20


class Staging:
    """A bounded host buffer between files and GPUs; pinned, so that copies run at bus speed."""

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        with torch.cuda.device(device if is_gpu else -1):  # Or it would make a context on GPU 0.
            self.tensor = torch.empty(
                STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_gpu
            )
        self.view = view_of(self.tensor.untyped_storage(), STAGING_BYTES)


class DeviceReader:
    """Brings those of the blobs that are on a device to the host, a bufferful for each sync."""

    def __init__(self, blobs: Iterable[Blob]) -> None:
        self._blobs = [each for each in blobs if isinstance(each, DeviceBytes) and each.nbytes]
        self._bufferfuls = self._copy_ahead()
        self._ready: collections.deque[memoryview] = collections.deque()

    def read(
        self, blob: DeviceBytes, before_reuse: Callable[[], None] = lambda: None
    ) -> Iterator[memoryview]:
        """Yield the bytes of the next blob. Earlier pieces are valid until `before_reuse` ends."""
        left = blob.nbytes
        while left:
            if not self._ready:
                before_reuse()
                self._ready.extend(next(self._bufferfuls))
            piece = self._ready.popleft()
            left -= len(piece)
            yield piece

    def _copy_ahead(self) -> Iterator[list[memoryview]]:
        devices = {each.storage.device for each in self._blobs}
        staging = Staging(self._blobs[0].storage.device)
        pieces: list[memoryview] = []
        used = 0
        synchronize(devices)
        for blob in self._blobs:
            for part in blob.as_tensor().split(STAGING_BYTES):
                if used + len(part) > STAGING_BYTES:
                    synchronize(devices)
                    yield pieces
                    pieces = []
                    used = 0
                span = slice(used, used + len(part))
                staging.tensor[span].copy_(part, non_blocking=part.is_cuda)
                pieces.append(staging.view[span])
                used = span.stop
        synchronize(devices)
        yield pieces


def as_lists(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    """Return the values of small, flat tensors, with one sync for each device and dtype."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    values = {key: iter(torch.cat(group).tolist()) for key, group in groups.items()}
    return [[next(values[each.device, each.dtype]) for _ in range(len(each))] for each in tensors]
