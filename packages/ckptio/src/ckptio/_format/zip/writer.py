"""Lay a capture out as torch's zip archive, and stream it from the tensors' own memory."""

import struct
import sys
from collections.abc import Mapping

from ckptio._base.crc import crc32
from ckptio._base.memory import Blob, Capture
from ckptio._base.staging import DeviceReader
from ckptio._base.threads import ThreadPool
from ckptio._format.zip import spec
from ckptio._format.zip.batches import Batches, ImageBatches
from ckptio._storage.store import Write

_FOLDER = "archive/"
_ALIGNMENT = 64  # So that `torch.load(mmap=True)` gives aligned tensors.
_PADDING_TAG = 0x4246  # "FB", the extra field that torch pads with.
_PADDINGS = [spec.EXTRA.pack(_PADDING_TAG, size) + bytes(size) for size in range(_ALIGNMENT)]
_FLAGS = spec.FLAG_DESCRIPTOR | spec.FLAG_UTF8
_DATE = 0x21  # 1980-01-01, always: equal state gives equal files.
_ZIP64_VERSION = 45
# Below this, handing a CRC to the second thread costs more than computing it.
_THREADED_CRC_BYTES = 128 << 10


class Archive:
    """A checkpoint file that has been laid out, but not yet written.

    There is no `.format_version` record. It would let torch compute offsets from its own writer's
    layout; without it, every torch reads them from the headers. `extras` are further records,
    which torch ignores.

    Attributes:
        size: The exact length of the file.
    """

    def __init__(self, capture: Capture, extras: Mapping[str, bytes]) -> None:
        contents = [
            *_records_of(capture),
            *((name, memoryview(data)) for name, data in extras.items()),
            ("version", memoryview(b"3\n")),
        ]
        self._records = []
        self._image = capture.image
        offset = 0
        index_size = 0
        for short_name, blob in contents:
            name = f"{_FOLDER}{short_name}".encode()
            size = blob.nbytes
            header = _local_header(name, size, offset)
            extra = _zip64_extra(size, offset)
            self._records.append((blob, header, name, extra, offset))
            offset += len(header) + size + _descriptor_format(size).size
            index_size += spec.ENTRY.size + len(name) + len(extra)
        self._end = _end_records(len(contents), index_size, offset)
        self.size = offset + index_size + len(self._end)

    def write_to(self, write: Write, reader: DeviceReader | None = None) -> None:
        """Write the file from its first byte to its last; `write` need not be able to seek.

        Archives that are written in turn can share a `reader` for the blobs of all of them.
        """
        reader = reader or DeviceReader(blob for blob, *_ in self._records)
        batches = Batches(write) if self._image is None else ImageBatches(write, self._image)
        index = []
        with ThreadPool(1) as pool:
            crc_tasks = {
                offset: pool.submit(crc32, blob)
                for blob, _, _, _, offset in self._records
                if blob.nbytes >= _THREADED_CRC_BYTES and isinstance(blob, memoryview)
            }
            for blob, header, name, extra, offset in self._records:
                batches.add(header)
                if isinstance(blob, memoryview):
                    batches.add(blob)
                    crc = crc_tasks[offset].result() if offset in crc_tasks else crc32(blob)
                else:
                    crc = batches.add_from_device(blob, reader)
                size = blob.nbytes
                batches.add(_descriptor_format(size).pack(spec.DESCRIPTOR_MAGIC, crc, size, size))
                index.append(_index_entry(name, extra, crc, size, offset))
        batches.add(b"".join(index))
        batches.add(self._end)
        batches.flush()


def blob_offsets(capture: Capture) -> tuple[list[int], int]:
    """Return where in its archive each blob will start, and where the last one's record ends."""
    offsets = []
    offset = 0
    fixed = spec.LOCAL.size + len(_FOLDER) + spec.EXTRA.size
    for name, blob in _records_of(capture):
        size = blob.nbytes
        offset += fixed + len(name) + (0 if size < spec.MAX32 else len(_zip64_extra(size, 0)))
        offset += -offset % _ALIGNMENT
        offsets.append(offset)
        offset += size + _descriptor_format(size).size
    return offsets[2:], offset


def _records_of(capture: Capture) -> list[tuple[str, Blob]]:
    return [
        (spec.PICKLE_RECORD, memoryview(capture.pickled)),
        (spec.BYTE_ORDER_RECORD, memoryview(sys.byteorder.encode())),
        *((f"{spec.STORAGE_FOLDER}{key}", blob) for key, blob in enumerate(capture.blobs)),
    ]


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    extra = _zip64_extra(size, 0)  # It tells a streaming reader to expect a 64-bit descriptor.
    end = offset + spec.LOCAL.size + len(name) + len(extra) + spec.EXTRA.size
    extra += _PADDINGS[-end % _ALIGNMENT]
    return spec.LOCAL.pack(spec.LOCAL_MAGIC, _FLAGS, _DATE, len(name), len(extra)) + name + extra


def _descriptor_format(size: int) -> struct.Struct:
    return spec.DESCRIPTOR if size < spec.MAX32 else spec.DESCRIPTOR64


def _zip64_extra(size: int, offset: int) -> bytes:
    if size < spec.MAX32 and offset < spec.MAX32:
        return b""
    values = [value for value in (size, size, offset) if value >= spec.MAX32]
    return struct.pack(f"<HH{len(values)}Q", spec.ZIP64_TAG, 8 * len(values), *values)


def _index_entry(name: bytes, extra: bytes, crc: int, size: int, offset: int) -> bytes:
    if extra:
        size = min(size, spec.MAX32)
        offset = min(offset, spec.MAX32)
    fields = _FLAGS, spec.STORED, _DATE, crc, size, size, len(name), len(extra), 0, offset
    return spec.ENTRY.pack(spec.ENTRY_MAGIC, *fields) + name + extra


def _end_records(count: int, size: int, offset: int) -> bytes:
    rest = spec.END64.size - 12
    wide = rest, _ZIP64_VERSION, _ZIP64_VERSION, count, count, size, offset
    count16 = min(count, spec.MAX16)
    narrow = count16, count16, min(size, spec.MAX32), min(offset, spec.MAX32), 0
    return (
        spec.END64.pack(spec.END64_MAGIC, *wide)
        + spec.LOCATOR.pack(spec.LOCATOR_MAGIC, offset + size, 1)
        + spec.END.pack(spec.END_MAGIC, *narrow)
    )
