"""Copy a block of a stored tensor into a live one, through a few megabytes of memory at most."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import torch

from ckptio._base import buffers, linux, memory
from ckptio._base.errors import damaged
from ckptio._base.threads import ThreadPool, usable_cores
from ckptio._format.pickles.inert import StorageRef
from ckptio._format.pickles.storages import find_record, is_swapped, new_storage, read_storage
from ckptio._format.zip.index import Record
from ckptio._format.zip.reader import Reader
from ckptio._step.chunks import Chunk
from ckptio._step.contents.leaves import Dense
from ckptio._storage.source import Source

_PIECE_BYTES = 4 << 20
_LEAST_SHARE_BYTES = 512 << 10
_MAX_THREADS = 8


def reading_pool() -> ThreadPool:
    return ThreadPool(_thread_count() - 1)


def _thread_count() -> int:
    return min(usable_cores(), _MAX_THREADS)


class Storages(Protocol):
    """The storages of one file, or of one sharded folder."""

    def read(self, ref: StorageRef) -> torch.UntypedStorage:
        """Return a whole storage in new memory."""

    def check(self, tensor: Dense, chunk: Chunk) -> None:
        """Raise if `fill` would find damage. It does not touch the chunk's memory."""

    def fill(self, tensor: Dense, chunk: Chunk) -> None:
        """Copy into the chunk its part of `tensor`, to any device and dtype."""


class Ranges:
    """Storages that lie in a file as they are. `start_of` gives the offset of each."""

    def __init__(
        self, source: Source, pool: ThreadPool, start_of: Callable[[StorageRef], int]
    ) -> None:
        self._source = source
        self._pool = pool
        self._start_of = start_of

    def read(self, ref: StorageRef) -> torch.UntypedStorage:
        size = ref.claim.nbytes
        storage = new_storage(size)
        self._read_bytes(memory.view_of(storage, size), self._start_of(ref))
        return storage

    def check(self, tensor: Dense, chunk: Chunk) -> None:
        if not tensor.is_inside_its_storage():
            raise damaged(self._source.name, "a tensor is larger than its storage")

    def fill(self, tensor: Dense, chunk: Chunk) -> None:
        self.check(tensor, chunk)
        part = tensor.part(chunk.offsets, chunk.tensor.shape)
        if self._needs_decoding(tensor):
            chunk.tensor.copy_(part.on(self.read(tensor.storage)))
            return
        start = self._start_of(tensor.storage)
        first = start + part.offset * part.dtype.itemsize
        self._source.expect([(first, first + part.span * part.dtype.itemsize)])
        self._copy(part, chunk.tensor, start)

    def _needs_decoding(self, tensor: Dense) -> bool:
        return bool(tensor.flags)

    def _copy(self, part: Dense, target: torch.Tensor, start: int) -> None:
        size = part.span * part.dtype.itemsize
        offset = start + part.offset * part.dtype.itemsize
        if takes_bytes_of(target, part):
            self._read_bytes(_bytes_of(target), offset)
        elif size <= _PIECE_BYTES:
            scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._read_bytes(_bytes_of(scratch), offset)
            target.copy_(dataclasses.replace(part, offset=0).on(scratch.untyped_storage()))
        else:
            long_dims = (dim for dim, length in enumerate(part.shape) if length > 1)
            outermost = max(long_dims, key=part.stride.__getitem__)
            corner = [0] * target.ndim
            for half in target.chunk(2, outermost):
                self._copy(part.part(corner, half.shape), half, start)
                corner[outermost] += half.shape[outermost]

    def _read_bytes(self, view: memoryview, offset: int) -> None:
        source = self._source
        source.expect([(offset, offset + len(view))])

        def read(start: int, size: int) -> None:
            piece = view[start : start + size]
            if not linux.has_pages(piece):
                linux.prefault(piece)
            source.read_into(piece, offset + start)

        if not source.is_parallel or len(view) < 2 * _LEAST_SHARE_BYTES:
            source.read_into(view, offset)
            return
        size = min(_PIECE_BYTES, max(_LEAST_SHARE_BYTES, -(-len(view) // _thread_count())))
        tasks = [self._pool.submit(read, start, size) for start in range(0, len(view), size)]
        for task in tasks:  # Take part, and don't wait while there is work left.
            task.run()
        for task in tasks:
            task.wait()  # None may still write once an error is raised.
        for task in tasks:
            task.result()


class Records(Ranges):
    """The storages of a torch archive. A part can be trusted once its whole record is checked."""

    def __init__(self, reader: Reader, pool: ThreadPool) -> None:
        def start_of(ref: StorageRef) -> int:
            # Not through `self`: a cycle would keep the source while the collector is paused.
            return reader.data_offset(find_record(reader, ref.claim))

        super().__init__(reader.source, pool, start_of)
        self.reader = reader
        self._is_swapped = is_swapped(reader)
        self._checked: set[str] = set()

    def read(self, ref: StorageRef) -> torch.UntypedStorage:
        record = self._record_of(ref)
        self.reader.expect([record])
        storage = read_storage(self.reader, record)
        if self._is_swapped:
            storage.byteswap(ref.claim.dtype)
        return storage

    def check(self, tensor: Dense, chunk: Chunk) -> None:
        super().check(tensor, chunk)
        record = self._record_of(tensor.storage)
        if self.reader.verifies and record.name not in self._checked:
            self.reader.check([record])
            self._checked.add(record.name)

    def fill(self, tensor: Dense, chunk: Chunk) -> None:
        record = self._record_of(tensor.storage)
        is_whole = chunk.tensor.nbytes == record.size and not self._needs_decoding(tensor)
        if is_whole and tensor.is_inside_its_storage() and takes_bytes_of(chunk.tensor, tensor):
            self.reader.expect([record])
            self.reader.read_into(record, _bytes_of(chunk.tensor))  # It checks on the way.
        else:
            super().fill(tensor, chunk)

    def _record_of(self, ref: StorageRef) -> Record:
        return find_record(self.reader, ref.claim)

    def _needs_decoding(self, tensor: Dense) -> bool:
        return bool(tensor.flags or self._is_swapped or self._record_of(tensor.storage).is_deflated)


def takes_bytes_of(target: torch.Tensor, part: Dense) -> bool:
    is_alike = (target.dtype, target.shape) == (part.dtype, part.shape) and part.is_contiguous()
    is_plain = target.is_cpu and not (target.is_conj() or target.is_neg())
    return is_alike and is_plain and target.is_contiguous()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return buffers.view_at(tensor.data_ptr(), tensor.nbytes, tensor)
