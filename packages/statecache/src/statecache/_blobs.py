"""Deduplicated, reference-counted byte buffers (blobs), in memory or on disk."""

import collections
import os
import zlib
from collections.abc import Iterable

from statecache import _memory
from statecache._disk import CacheFile

_SAMPLES = 16
_SAMPLE_BYTES = 256
_COMPARE_BYTES = 8 << 20

# A writable view of the bytes to store, and their address. The address is a hint: the blob last
# stored from there is the most likely to be equal. If the address is None, the store takes
# ownership of the view and does not copy it.
Source = tuple[memoryview, int | None]


class Blob:
    """Immutable bytes. They are either in memory as `data`, or in `file` at `offset`."""

    __slots__ = ("data", "file", "is_reusable", "keys", "nbytes", "offset", "refcount")

    def __init__(self, nbytes: int, keys: tuple[object, ...]) -> None:
        self.nbytes = nbytes
        self.keys = keys
        self.refcount = 1
        self.data: memoryview | None = None
        self.is_reusable = False
        self.file: CacheFile | None = None
        self.offset = 0


class BlobStore:
    """The blobs of one cacher.

    Attributes:
        limit: The most bytes to keep in memory, or None for no limit.
        folder: The folder for the blobs that exceed the limit.
        nbytes: The bytes held, in memory and on disk.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.folder: str | os.PathLike[str] = ""
        self.nbytes = 0
        self._by_key: dict[object, Blob] = {}
        self._resident: collections.OrderedDict[Blob, None] = collections.OrderedDict()
        self._resident_bytes = 0
        self._spare_buffers: dict[int, list[memoryview]] = {}
        self._buffers_needed = collections.defaultdict[int, int](int)
        self._file: CacheFile | None = None
        self._pending_writes: list[Blob] = []

    def add(self, sources: Iterable[Source]) -> list[Blob]:
        """Return a blob for each source, reusing equal ones. If this raises, call `recount`."""
        blobs: list[Blob] = []
        has_limit = self.limit is not None
        for data, address in sources:
            if not has_limit and address is not None and len(data) < _memory.LARGE_BYTES:
                blobs.append(self._find_or_copy_small(data))
                continue
            blob = self._find_or_insert(data, address)
            blobs.append(blob)
            if address is None and self._pending_writes and self._pending_writes[-1] is blob:
                # Write it now, or copies of all GPU tensors would pile up in host memory.
                self._flush()
        self._flush()
        return blobs

    def recount(self, references: Iterable[Blob]) -> None:
        """Keep exactly these blobs, each listed once for each reference to it. Free all else."""
        counts = collections.Counter(references)
        self._pending_writes = []
        self._spare_buffers = {}
        self._buffers_needed.clear()
        for blob, count in counts.items():
            blob.refcount = count
            if blob.file is not None:
                blob.data = None
        self.nbytes = sum(blob.nbytes for blob in counts)
        self._by_key = {key: blob for blob in counts for key in blob.keys}
        resident = [blob for blob in self._resident if blob in counts and blob.file is None]
        self._resident = collections.OrderedDict.fromkeys(resident)
        self._resident_bytes = sum(blob.nbytes for blob in resident)
        if self._file:
            self._file.keep_only([(b.offset, b.nbytes) for b in counts if b.file is self._file])

    def release(self, blobs: Iterable[Blob]) -> None:
        """Drop one reference to each blob, and free the blobs that have none left.

        A freed buffer is kept for reuse if the last store needed a buffer of that size. Overwriting
        a key repeatedly thus alternates between two sets of buffers, and causes no page faults.
        """
        extents = collections.defaultdict(list)
        self._spare_buffers = {}
        wanted = self._buffers_needed
        self._buffers_needed = collections.defaultdict(int)
        for blob in blobs:
            blob.refcount -= 1
            if blob.refcount:
                continue
            self.nbytes -= blob.nbytes
            for key in blob.keys:
                if self._by_key.get(key) is blob:
                    del self._by_key[key]
            if blob.file is not None:
                extents[blob.file].append((blob.offset, blob.nbytes))
                continue
            if self._resident:
                self._remove_from_lru(blob)
            if blob.is_reusable and wanted[blob.nbytes] and blob.data is not None:
                wanted[blob.nbytes] -= 1
                self._spare_buffers.setdefault(blob.nbytes, []).append(blob.data)
        spare_bytes = sum(size * len(buffers) for size, buffers in self._spare_buffers.items())
        if self.limit is not None and self._resident_bytes + spare_bytes > self.limit:
            self._spare_buffers = {}
        for file, freed in extents.items():
            file.release(freed)

    def finish_freeing(self) -> None:
        """Wait for the disk space that `release` gives back in the background."""
        if self._file:
            self._file.finish_freeing()

    def read_into(self, blob: Blob, view: memoryview, start: int = 0) -> None:
        if blob.file is not None:
            blob.file.read_into([(view, blob.offset + start)])
        elif blob.data is not None:
            _memory.copy(view, blob.data[start : start + len(view)])
            self._mark_used(blob)

    def read_many(self, reads: Iterable[tuple[Blob, memoryview, int]]) -> None:
        """As `read_into` for each. Those on disk are read side by side."""
        by_file = collections.defaultdict(list)
        for blob, view, start in reads:
            if blob.file is not None:
                by_file[blob.file].append((view, blob.offset + start))
            elif len(view) == blob.nbytes < _memory.LARGE_BYTES and not self.limit:
                view[:] = blob.data  # type: ignore[assignment]
            else:
                self.read_into(blob, view, start)
        for file, pieces in by_file.items():
            file.read_into(pieces)

    def read(self, blob: Blob) -> memoryview:
        """Return a blob's bytes. The caller must not change the view or hold on to it."""
        if blob.data is not None:
            self._mark_used(blob)
            return blob.data
        view = _memory.allocate(blob.nbytes)
        self.read_into(blob, view)
        return view

    def _find_or_copy_small(self, data: memoryview) -> Blob:
        """As `_find_or_insert` with no limit. For small tensors, calls cost more than the copy."""
        nbytes = len(data)
        key = zlib.crc32(data)
        known = self._by_key.get(key)
        if known is not None and self._equals(known, data):
            known.refcount += 1
            return known
        blob = Blob(nbytes, (key,))
        if spares := self._spare_buffers.get(nbytes):
            blob.data = spares.pop()
            blob.data[:] = data
        else:
            blob.data = memoryview(bytearray(data))
        blob.is_reusable = True
        self._buffers_needed[nbytes] += 1
        self._by_key[key] = blob
        self.nbytes += nbytes
        return blob

    def _find_or_insert(self, data: memoryview, address: int | None) -> Blob:
        nbytes = len(data)
        # The hash only finds candidates. A full comparison decides whether they are equal.
        keys: tuple[object, ...]
        if nbytes < _memory.LARGE_BYTES:
            keys = (zlib.crc32(data),)
        else:
            sample = _sample(data)
            keys = (sample, address), sample
        for key in keys:
            known = self._by_key.get(key)
            if known is not None and self._equals(known, data):
                known.refcount += 1
                self._mark_used(known)
                return known
        blob = Blob(nbytes, keys)
        self._insert(blob, data, address is None)
        for key in keys:
            self._by_key[key] = blob
        self.nbytes += nbytes
        return blob

    def _equals(self, blob: Blob, data: memoryview) -> bool:
        if blob.nbytes != len(data) or (blob.file is not None and not blob.file.is_writable):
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

    def _insert(self, blob: Blob, data: memoryview, take_ownership: bool) -> None:
        nbytes = blob.nbytes
        if self.limit is not None and nbytes:
            if nbytes > self.limit:
                blob.data = data  # Borrow the caller's memory until `add` writes it to disk.
                self._pending_writes.append(blob)
                return
            self._evict_for(nbytes, self.limit)
        if not take_ownership:
            spares = self._spare_buffers.get(nbytes)
            buffer = spares.pop() if spares else _memory.allocate(nbytes)
            _memory.copy(buffer, data)
            data = buffer
            blob.is_reusable = True
            self._buffers_needed[nbytes] += 1
        blob.data = data
        if self.limit and nbytes:
            self._resident[blob] = None
            self._resident_bytes += nbytes

    def _evict_for(self, nbytes: int, limit: int) -> None:
        if self._spare_buffers and not self._spare_buffers.get(nbytes):
            self._spare_buffers = {}  # None fits, and keeping them could exceed the limit.
        while self._resident_bytes + nbytes > limit:
            oldest = next(iter(self._resident))
            self._write([oldest])
            self._remove_from_lru(oldest)

    def _flush(self) -> None:
        if self._pending_writes:
            self._write(self._pending_writes)
            self._pending_writes = []

    def _write(self, blobs: list[Blob]) -> None:
        file = self._file
        if file is None or not file.is_writable:
            file = CacheFile(self.folder)
            self._file = file
        offsets = file.write([self.read(blob) for blob in blobs])
        for blob, offset in zip(blobs, offsets, strict=True):
            # Valid after each of these.
            blob.offset = offset
            blob.file = file
            blob.data = None

    def _mark_used(self, blob: Blob) -> None:
        if self.limit and blob in self._resident:
            self._resident.move_to_end(blob)

    def _remove_from_lru(self, blob: Blob) -> None:
        if blob in self._resident:
            del self._resident[blob]
            self._resident_bytes -= blob.nbytes


def _sample(data: memoryview) -> tuple[int, int]:
    step = (len(data) - _SAMPLE_BYTES) // (_SAMPLES - 1)
    starts = range(0, step * _SAMPLES, step)
    return len(data), hash(b"".join(data[start : start + _SAMPLE_BYTES] for start in starts))
