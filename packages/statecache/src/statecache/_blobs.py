"""Runs of bytes, each kept once however many snapshots hold it, in memory or on disk."""

import collections
import os
import zlib
from collections.abc import Iterable

from statecache import _memory
from statecache._disk import Disk

_SAMPLES, _SAMPLE_BYTES = 16, 256
_COMPARE_BYTES = 2 << 20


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
        self._disk: Disk | None = None

    def add(self, data: memoryview, origin: int = 0, *, adopt: bool = False) -> Blob:
        """Return a blob with these bytes, an existing one if possible.

        Args:
            data: The bytes, in a writable view.
            origin: Their address, as a hint of which blob is the likeliest to be equal.
            adopt: Whether the view is the caller's to give away, so that it need not be copied.
        """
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
        self._place(blob, data, adopt)
        for key in keys:
            self._by_key[key] = blob
        self.nbytes += blob.nbytes
        return blob

    def release(self, blobs: Iterable[Blob]) -> None:
        """Let go of blobs. Buffers stay as spares only for sizes that the last store has filled.

        So storing over a key again and again swaps two sets of buffers, and touches no new page.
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
                self._write(blob, data)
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
            self._write(oldest, self.read(oldest))
            self._leave_memory(oldest)
            oldest.data = None

    def _write(self, blob: Blob, data: memoryview) -> None:
        if self._disk is None or not self._disk.is_own:
            self._disk = Disk(self.folder)
        blob.offset = self._disk.write(data)
        blob.disk = self._disk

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
