"""Gather many pieces of memory into few large writes, copying only what lives on a device."""

import functools

import torch

from ckptio._base import memory
from ckptio._base.crc import crc32
from ckptio._base.memory import DeviceBytes
from ckptio._storage.store import Piece, Write

# Batches end on multiples of this in the file, so no page is written again during its writeback.
BATCH_BYTES = 8 << 20
_IMAGE_BATCH_BYTES = 64 << 20


class Batches:
    """A stream of pieces on their way to `write`."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._pieces: list[Piece] = []
        self._room = BATCH_BYTES
        self._staged = 0
        self._synchronized: set[torch.device] = set()

    def add(self, piece: Piece) -> None:
        while len(piece) >= self._room:
            view = memoryview(piece)
            self._pieces.append(view[: self._room])
            piece = view[self._room :]
            self._room = BATCH_BYTES
            self.flush()
        self._pieces.append(piece)
        self._room -= len(piece)

    def flush(self) -> None:
        pieces = self._pieces
        self._pieces = []
        self._write(pieces)

    def add_from_device(self, blob: DeviceBytes) -> int:
        """Add bytes that are not in host memory, and return their CRC."""
        storage, nbytes = blob
        if not memory.is_staged(storage.device):
            view = memory.view_of(storage.cpu(), nbytes)
            self.add(view)
            self.flush()
            return crc32(view)
        if storage.device not in self._synchronized:
            memory.synchronize(storage.device)
            self._synchronized.add(storage.device)
        crc = 0
        for part in memory.as_tensor(storage)[:nbytes].split(memory.STAGING_BYTES):
            view = self._stage(part)
            crc = crc32(view, crc)
            self.add(view)
        return crc

    @functools.cached_property
    def _staging(self) -> memory.Staging:
        return memory.Staging()

    def _stage(self, part: torch.Tensor) -> memoryview:
        if self._staged + len(part) > memory.STAGING_BYTES:
            self.flush()  # Waiting pieces point into the buffer.
            self._staged = 0
        span = slice(self._staged, self._staged + len(part))
        self._staging.tensor[span].copy_(part)
        self._staged = span.stop
        return self._staging.view[span]


class ImageBatches(Batches):
    """Completes a file's image around the blobs that it already has, and writes from there."""

    def __init__(self, write: Write, image: memoryview) -> None:
        super().__init__(write)
        self._image = image
        self._written = 0
        self._end = 0

    def add(self, piece: Piece) -> None:
        if self._end + len(piece) > len(self._image):  # The last records and the index lie past it.
            self._write_image(self._end)
            self._image = self._image[: self._end]
            super().add(piece)
            return
        start = self._end
        self._end = self._end + len(piece)
        if getattr(piece, "obj", None) is not self._image.obj:
            self._image[start : self._end] = piece
        self._write_image(self._end - self._end % _IMAGE_BATCH_BYTES)

    def flush(self) -> None:
        self._write_image(self._end)
        super().flush()

    def _write_image(self, end: int) -> None:
        while (start := self._written) < end:
            self._written = min(end, start + _IMAGE_BATCH_BYTES)
            self._write([self._image[start : self._written]])
