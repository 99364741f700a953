"""Runs of bytes, each kept once however many snapshots hold it, in memory or on disk."""

import collections
import os
import zlib
from collections.abc import Iterable

from statecache import _memory
from statecache._disk import Disk
from statecache._disks import Disks

_SAMPLES, _SAMPLE_BYTES = 16, 256
_COMPARE_BYTES = 2 << 20

# Bytes in a writable view, and their address as a hint of which blob is the likeliest to be equal.
# None for the address gives the view away, so that it need not be copied.
Source = tuple[memoryview, int | None]


class Blob:
    """Bytes that never change: in memory as `data`, or else at `offset` of `disk`."""

    __slots__ = ("data", "disk", "is_reusable", "keys", "nbytes", "offset", "users")

    def __init__(self, nbytes: int, keys: tuple[object, ...]) -> None:
        self.nbytes = nbytes
        self.keys = keys
        self.users = 1
        self.data: memoryview | None = None
        self.is_reusable = False
        self.disk: Disk | None = None
        self.offset = 0


class Blobs:
    """The blobs of one cacher.

    Attributes:
        limit: The bytes that may be in memory, or None for any number.
        folder: Where the rest goes.
        nbytes: The bytes held, in memory and on disk.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.folder: str | os.PathLike[str] = ""
        self.nbytes = 0
        self._by_key: dict[object, Blob] = {}
        self._resident: collections.OrderedDict[Blob, None] = collections.OrderedDict()
        self._resident_bytes = 0
        self._spares: dict[int, list[memoryview]] = {}
        self._filled = collections.Counter[int]()
        self._disks = Disks()
        self._unwritten: list[Blob] = []

    def add(self, sources: Iterable[Source]) -> list[Blob]:
        """Return a blob for each source, an existing one if possible; or raise, and add none."""
        blobs: list[Blob] = []
        try:
            for data, origin in sources:
                blobs.append(blob := self._find_or_place(data, origin))
                if origin is None and self._unwritten and self._unwritten[-1] is blob:
                    self._write_unwritten()  # Or a GPU's whole state would pile up on the host.
            self._write_unwritten()
        except BaseException:
            self._unwritten = []
            self.release(blobs)
            self.wait()
            raise
        return blobs

    def release(self, blobs: Iterable[Blob]) -> None:
        """Let go of blobs. Buffers stay as spares only for sizes that the last store has filled.

        So storing over a key again and again swaps two sets of buffers, and touches no new page.
        Disk space is back once `wait` returns.
        """
        stretches = collections.defaultdict(list)
        self._spares = {}
        wanted, self._filled = self._filled, collections.Counter()
        for blob in blobs:
            blob.users -= 1
            if blob.users:
                continue
            self.nbytes -= blob.nbytes
            for key in blob.keys:
                if self._by_key.get(key) is blob:
                    del self._by_key[key]
            if blob.disk is not None:
                stretches[blob.disk].append((blob.offset, blob.nbytes))
                continue
            if self._resident:
                self._leave_memory(blob)
            if blob.is_reusable and wanted[blob.nbytes] and blob.data is not None:
                wanted[blob.nbytes] -= 1
                self._spares.setdefault(blob.nbytes, []).append(blob.data)
        spare_bytes = sum(size * len(buffers) for size, buffers in self._spares.items())
        if self.limit is not None and self._resident_bytes + spare_bytes > self.limit:
            self._spares = {}
        for disk, freed in stretches.items():
            disk.release(freed)

    def wait(self) -> None:
        self._disks.wait()

    def read_into(self, blob: Blob, view: memoryview, start: int = 0) -> None:
        if blob.disk is not None:
            blob.disk.read_into(view, blob.offset + start)
        elif blob.data is not None:
            _memory.copy(view, blob.data[start : start + len(view)])
            self._touch(blob)

    def read(self, blob: Blob) -> memoryview:
        """Return a blob's bytes, not to be changed or kept."""
        if blob.data is not None:
            self._touch(blob)
            return blob.data
        self.read_into(blob, view := _memory.allocate(blob.nbytes))
        return view

    def _find_or_place(self, data: memoryview, origin: int | None) -> Blob:
        nbytes = len(data)
        # A hash finds the candidates. Only a full comparison makes them equal.
        keys: tuple[object, ...]
        if nbytes < _memory.LARGE_BYTES:
            keys = (zlib.crc32(data),)
        else:
            keys = (sample := _sample(data), origin), sample
        for key in keys:
            known = self._by_key.get(key)
            if known is not None and self._equals(known, data):
                known.users += 1
                self._touch(known)
                return known
        blob = Blob(nbytes, keys)
        self._place(blob, data, origin is None)
        for key in keys:
            self._by_key[key] = blob
        self.nbytes += nbytes
        return blob

    def _equals(self, blob: Blob, data: memoryview) -> bool:
        if blob.nbytes != len(data) or (blob.disk is not None and not blob.disk.is_own):
            return False
        if blob.data is not None:
            return _memory.same(blob.data, data)
        scratch = memoryview(bytearray(min(len(data), _COMPARE_BYTES)))
        for start in range(0, len(data), _COMPARE_BYTES):
            part = data[start : start + _COMPARE_BYTES]
            self.read_into(blob, scratch[: len(part)], start)
            if not _memory.same(scratch[: len(part)], part):
                return False
        return True

    def _place(self, blob: Blob, data: memoryview, adopt: bool) -> None:
        nbytes = blob.nbytes
        if self.limit is not None and nbytes:
            if nbytes > self.limit:
                blob.data = data  # The caller's own bytes, until they are written with the rest.
                self._unwritten.append(blob)
                return
            self._make_room(nbytes, self.limit)
        if not adopt:
            spares = self._spares.get(nbytes)
            buffer = spares.pop() if spares else _memory.allocate(nbytes)
            _memory.copy(buffer, data)
            data, blob.is_reusable = buffer, True
            self._filled[nbytes] += 1
        blob.data = data
        if self.limit and nbytes:
            self._resident[blob] = None
            self._resident_bytes += nbytes

    def _make_room(self, nbytes: int, limit: int) -> None:
        if self._spares and not self._spares.get(nbytes):
            self._spares = {}  # They would count on top of the new buffer.
        while self._resident_bytes + nbytes > limit:
            oldest = next(iter(self._resident))
            self._write([oldest])
            self._leave_memory(oldest)

    def _write_unwritten(self) -> None:
        if self._unwritten:
            self._write(self._unwritten)
            self._unwritten = []

    def _write(self, blobs: list[Blob]) -> None:
        places = self._disks.write([self.read(blob) for blob in blobs], self.folder)
        for blob, (disk, offset) in zip(blobs, places, strict=True):
            blob.disk, blob.offset, blob.data = disk, offset, None

    def _touch(self, blob: Blob) -> None:
        if self.limit and blob in self._resident:
            self._resident.move_to_end(blob)

    def _leave_memory(self, blob: Blob) -> None:
        if blob in self._resident:
            del self._resident[blob]
            self._resident_bytes -= blob.nbytes


def _sample(data: memoryview) -> tuple[int, int]:
    step = (len(data) - _SAMPLE_BYTES) // (_SAMPLES - 1)
    starts = range(0, step * _SAMPLES, step)
    return len(data), hash(b"".join(data[start : start + _SAMPLE_BYTES] for start in starts))
