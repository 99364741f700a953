"""Give a restore an archive's large records without a copy of them in memory.

Each starts as a private mapping of the file, so it has the right bytes whoever reads it. After the
check, most are read straight into live tensors, or copied from the mapping, and then dropped. One
that an object has kept gets anonymous pages at the same address, so nothing stays tied to the file.
"""

import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ckptio._base import buffers, linux, torch_compat
from ckptio._format.zip.index import Record
from ckptio._format.zip.reader import Reader

_LARGE_BYTES = 128 << 10
_SMALL_BUDGET_BYTES = 32 << 20  # Once smaller records have taken this much, they are mapped too.
_MAX_MAPPINGS = 20_000  # Linux allows a process 65,530 by default, and `detach` doubles them.
_ALIGNMENT = 16  # Of the largest dtype. Zip tools don't align what they store.


class _Mapped(NamedTuple):
    record: Record
    lead: int  # The bytes between the start of the first page and the record.
    mapping: weakref.ref[linux.Mapping]


class MappedRecords:
    """The mapped records of one archive. Call `check`, load from them, `detach` and `confirm`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._small_bytes = 0
        fd = reader.source.fd
        self._fd = fd if fd is not None and linux.is_on_local_disk(fd) else None
        self._version = self._changed_at()
        self._mapped: list[Record] = []
        self._by_address: dict[int, _Mapped] = {}
        self._read_again: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._by_address)

    def map(self, record: Record) -> torch.UntypedStorage | None:
        """Return a record as a storage, or None if it should be read in the usual way."""
        if record.size < _LARGE_BYTES:
            self._small_bytes += record.size
            if self._small_bytes < _SMALL_BUDGET_BYTES or record.size < 4 * mmap.PAGESIZE:
                return None
        if self._fd is None or record.is_deflated or len(self._by_address) >= _MAX_MAPPINGS:
            return None
        start = self._reader.data_offset(record)
        lead = start % mmap.PAGESIZE
        if lead % _ALIGNMENT:
            return None
        try:
            mapping = linux.Mapping(lead + record.size, self._fd, start - lead, writable=True)
        except OSError:  # The process has used up its mappings.
            return None
        address = mapping.address + lead
        self._by_address[address] = _Mapped(record, lead, weakref.ref(mapping))
        self._mapped.append(record)
        view = buffers.view_at(address, record.size, mapping)
        return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()

    def check(
        self, adopted: Iterable[torch.Tensor] = (), reread: Iterable[torch.Tensor] = ()
    ) -> None:
        """Check every record that has not been read yet.

        Args:
            adopted: Tensors that an object will keep. They are read into their own memory now.
            reread: Tensors that `read_into` or `detach` will read from the file.
        """
        self._read_anew(self._addresses_of(adopted))
        self._read_again = self._addresses_of(reread)
        # Through the page cache, so that the disk is read only once.
        self._reader.read_many([(record, None) for record in self._reader.unread], cache=True)

    def read_into(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        """Read saved tensors straight into live ones where possible. Return what to copy from.

        Each pair is a live tensor and a saved one. One that was filled is its own source.
        """
        sources = []
        jobs = {}
        for live, saved in pairs:
            if is_direct := can_fill(live, saved) and self._is_whole_record(saved):
                record = self._by_address[saved.data_ptr()].record
                jobs[live.data_ptr()] = record, buffers.view_at(live.data_ptr(), record.size, live)
            sources.append(live if is_direct else saved)
        self._reader.read_many(list(jobs.values()), is_fresh=False)
        return sources

    def detach(self) -> None:
        """Give each mapping that is still in use memory of its own."""
        alive = {address for address, each in self._by_address.items() if each.mapping()}
        if alive:
            linux.release_free_memory()  # They may have just replaced as much, as in an optimizer.
        self._read_anew(alive & self._read_again)
        for address in alive - self._read_again:
            if mapping := self._by_address.pop(address).mapping():
                fresh = linux.Mapping(mapping.size, writable=True)
                view = _view_of(fresh)
                linux.prefault(view)
                buffers.copy(view, _view_of(mapping))
                mapping.take_pages(fresh)

    def confirm(self) -> None:
        """Check the mapped records again, if the file may have changed since it was opened."""
        if self._changed_at() != self._version:
            self._reader.read_many([(record, None) for record in self._mapped], cache=True)

    def _changed_at(self) -> tuple[int, int] | None:
        status = None if self._fd is None else os.fstat(self._fd)
        return status and (status.st_ctime_ns, status.st_size)

    def _addresses_of(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        plain = (each for each in tensors if _is_dense(each))
        return {each.untyped_storage().data_ptr() for each in plain} & self._by_address.keys()

    def _is_whole_record(self, tensor: torch.Tensor) -> bool:
        found = self._by_address.get(tensor.data_ptr())
        return found is not None and found.record.size == tensor.nbytes and bool(found.mapping())

    def _read_anew(self, addresses: set[int]) -> None:
        """Read records into anonymous pages, and put those in place of their mappings."""
        moves = []
        jobs = []
        for record, lead, reference in sorted(map(self._by_address.pop, addresses), key=_offset):
            if mapping := reference():
                fresh = linux.Mapping(mapping.size, writable=True)
                moves.append((mapping, fresh))
                jobs.append((record, _view_of(fresh)[lead:]))
        self._reader.read_many(jobs)
        for mapping, fresh in moves:
            mapping.take_pages(fresh)


def can_fill(live: torch.Tensor, saved: torch.Tensor) -> bool:
    """Tell whether copying `saved` into `live` is a plain copy of bytes in host memory."""
    if not (_is_dense(live) and _is_dense(saved) and live.is_cpu):
        return False
    is_alike = live.dtype == saved.dtype and live.shape == saved.shape
    return is_alike and live.is_contiguous() and saved.is_contiguous()


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch_compat.is_plain(tensor)


def _view_of(mapping: linux.Mapping) -> memoryview:
    return buffers.view_at(mapping.address, mapping.size, mapping)


def _offset(mapped: _Mapped) -> int:
    return mapped.record.offset
