"""Gather many pieces of memory into few large writes, copying only what lives on a device."""

from ckptio._base.crc import crc32
from ckptio._base.memory import DeviceBytes
from ckptio._base.staging import DeviceReader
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

    def add_from_device(self, blob: DeviceBytes, reader: DeviceReader) -> int:
        """Add bytes that are not in host memory, and return their CRC."""
        crc = 0
        for piece in reader.read(blob, before_reuse=self.flush):
            crc = crc32(piece, crc)
            self.add(piece)
        return crc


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
        self._end += len(piece)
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
