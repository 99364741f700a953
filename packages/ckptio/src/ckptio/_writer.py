"""Lay a capture out as torch's zip archive, and stream it from the tensors' own memory."""

import struct
import sys
from collections.abc import Mapping

from ckptio import _crc, _zip
from ckptio._batches import Batches, Write
from ckptio._pickling import Capture, DeviceBytes
from ckptio._threads import Helpers

_ALIGNMENT = 64  # So that `torch.load(mmap=True)` gives aligned tensors.
_PADDING_TAG = 0x4246  # "FB", the extra field that torch pads with.
_PADDINGS = [_zip.EXTRA.pack(_PADDING_TAG, size) + bytes(size) for size in range(_ALIGNMENT)]
_FLAGS = _zip.FLAG_DESCRIPTOR | _zip.FLAG_UTF8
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
        contents: list[tuple[str, memoryview | DeviceBytes]] = [
            (_zip.PICKLE_RECORD, memoryview(capture.pickled)),
            (_zip.BYTE_ORDER_RECORD, memoryview(sys.byteorder.encode())),
            *((f"{_zip.STORAGE_FOLDER}{key}", blob) for key, blob in enumerate(capture.blobs)),
            *((name, memoryview(data)) for name, data in extras.items()),
            ("version", memoryview(b"3\n")),
        ]
        self._records = []
        offset = index_size = 0
        for short_name, blob in contents:
            name, size = f"archive/{short_name}".encode(), blob.nbytes
            header = _local_header(name, size, offset)
            extra = _zip64_extra(size, offset)
            self._records.append((blob, header, name, extra, offset))
            offset += len(header) + size + _descriptor_format(size).size
            index_size += _zip.ENTRY.size + len(name) + len(extra)
        self._end = _end_records(len(contents), index_size, offset)
        self.size = offset + index_size + len(self._end)

    def write_to(self, write: Write) -> None:
        """Write the file from its first byte to its last; `write` need not be able to seek."""
        batches, index = Batches(write), []
        with Helpers(1) as helpers:
            crcs_under_way = {
                offset: helpers.start(_crc.crc32, blob)
                for blob, _, _, _, offset in self._records
                if blob.nbytes >= _THREADED_CRC_BYTES and isinstance(blob, memoryview)
            }
            for blob, header, name, extra, offset in self._records:
                batches.add(header)
                if isinstance(blob, memoryview):
                    batches.add(blob)
                    crc = crcs_under_way[offset]() if offset in crcs_under_way else _crc.crc32(blob)
                else:
                    crc = batches.add_from_device(blob)
                size = blob.nbytes
                batches.add(_descriptor_format(size).pack(_zip.DESCRIPTOR_MAGIC, crc, size, size))
                index.append(_index_entry(name, extra, crc, size, offset))
        batches.add(b"".join(index))
        batches.add(self._end)
        batches.flush()


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    extra = _zip64_extra(size, 0)  # Here it tells a streaming reader that the descriptor is long.
    end = offset + _zip.LOCAL.size + len(name) + len(extra) + _zip.EXTRA.size
    extra += _PADDINGS[-end % _ALIGNMENT]
    return _zip.LOCAL.pack(_zip.LOCAL_MAGIC, _FLAGS, _DATE, len(name), len(extra)) + name + extra


def _descriptor_format(size: int) -> struct.Struct:
    return _zip.DESCRIPTOR if size < _zip.MAX32 else _zip.DESCRIPTOR64


def _zip64_extra(size: int, offset: int) -> bytes:
    if size < _zip.MAX32 and offset < _zip.MAX32:
        return b""
    values = [value for value in (size, size, offset) if value >= _zip.MAX32]
    return struct.pack(f"<HH{len(values)}Q", _zip.ZIP64_TAG, 8 * len(values), *values)


def _index_entry(name: bytes, extra: bytes, crc: int, size: int, offset: int) -> bytes:
    if extra:
        size, offset = min(size, _zip.MAX32), min(offset, _zip.MAX32)
    fields = _FLAGS, _zip.STORED, _DATE, crc, size, size, len(name), len(extra), 0, offset
    return _zip.ENTRY.pack(_zip.ENTRY_MAGIC, *fields) + name + extra


def _end_records(count: int, size: int, offset: int) -> bytes:
    rest = _zip.END64.size - 12
    wide = rest, _ZIP64_VERSION, _ZIP64_VERSION, count, count, size, offset
    count16 = min(count, _zip.MAX16)
    narrow = count16, count16, min(size, _zip.MAX32), min(offset, _zip.MAX32), 0
    return (
        _zip.END64.pack(_zip.END64_MAGIC, *wide)
        + _zip.LOCATOR.pack(_zip.LOCATOR_MAGIC, offset + size, 1)
        + _zip.END.pack(_zip.END_MAGIC, *narrow)
    )
