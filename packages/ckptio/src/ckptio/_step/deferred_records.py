"""Leave an archive's large tensors in it, so that a restore needs no second copy of the state."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ckptio._base import buffers, linux
from ckptio._base.threads import ThreadPool
from ckptio._format.pickles.lifting import PlainTensor
from ckptio._format.pickles.storages import Storages, find_record, is_swapped
from ckptio._format.zip.index import Record
from ckptio._format.zip.reader import Reader
from ckptio._state.deferred import Backlog, Deferred, least_deferred
from ckptio._step.chunks import Sharding
from ckptio._step.contents.building import StoredTensor
from ckptio._step.contents.leaves import dense_of
from ckptio._step.contents.ranges import Records, takes_bytes_of


class RecordTensor(StoredTensor):
    """A plain tensor in a record. The storage of `like` stands for that until it has been read."""

    _storages: Records

    def __init__(
        self,
        tensor: PlainTensor,
        record: Record,
        like: torch.Tensor,
        storages: Storages,
        records: Records,
    ) -> None:
        super().__init__(records, dense_of(tensor), like, Sharding())
        self.tensor = tensor
        self.record = record
        self.storages = storages

    def storage(self) -> torch.UntypedStorage:
        loaded = self.storages.loaded(self.record)
        return super().storage() if loaded is None else loaded

    def read(self) -> torch.Tensor:
        if self.twin is not None:
            return super().read()
        self._storages.reader.expect([self.record])
        return self.storages.tensor(self.tensor)


class DeferredRecords(Backlog):
    """The deferred tensors of one open archive. `defer` is for `unpickle`."""

    def __init__(self, reader: Reader, pool: ThreadPool) -> None:
        super().__init__()
        self._reader = reader
        self._records = Records(reader, pool)
        self._version = self._changed_at()
        self._postponed: dict[Record, Storages] = {}

    def defer(self, storages: Storages, tensors: list[PlainTensor]) -> dict[int, torch.Tensor]:
        records = [find_record(self._reader, each.claim) for each in tensors]
        least = least_deferred([each.size for each in set(records)])
        large = [number for number, record in enumerate(records) if record.size >= least]
        if not large or is_swapped(self._reader):
            return {}
        hollows = {}
        deferred: dict[int, torch.Tensor] = {}
        for number in large:
            tensor = tensors[number]
            record = records[number]
            is_odd = record.is_deflated or not dense_of(tensor).is_inside_its_storage()
            if tensor.is_argument or is_odd:
                continue
            if record not in hollows:
                hollows[record] = storages.hollow(record, tensor.location)
                self._postponed[record] = storages
                self._reader.postpone(record)
            like = tensor.on(hollows[record])
            stored = RecordTensor(tensor, record, like, storages, self._records)
            deferred[number] = self.add(like, stored)
        return deferred

    def settle_all(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(filter(self.has, tensors))
        whole = sorted((each for each in map(_stored, tensors) if each.twin is None), key=_offset)
        self._reader.expect(dict.fromkeys(each.record for each in whole))
        for storages in {each.storages for each in whole}:
            storages.preload(each.tensor for each in whole if each.storages is storages)
        super().settle_all(tensors)

    def check(self) -> None:
        self._reader.check(
            [each for each, at in self._postponed.items() if at.loaded(each) is None]
        )

    def fill(self, pairs: Sequence[tuple[torch.Tensor, Deferred]]) -> None:
        # Of two values for tied weights, the last one counts.
        by_memory = {_place(live): (live, _stored(saved)) for live, saved in pairs}
        jobs = sorted(by_memory.values(), key=lambda job: _offset(job[1]))
        is_whole = [_takes_record(live, stored) for live, stored in jobs]
        whole = [job for job, takes_it in zip(jobs, is_whole, strict=True) if takes_it]
        self._reader.expect(stored.record for _, stored in whole)
        views = [
            (stored.record, buffers.view_at(live.data_ptr(), live.nbytes, live))
            for live, stored in whole
        ]
        self._reader.read_many(views, is_fresh=False)
        rest = [job for job, takes_it in zip(jobs, is_whole, strict=True) if not takes_it]
        self._reader.expect(dict.fromkeys(each.record for _, each in rest if each.twin is None))
        for live, stored in rest:
            stored.copy_into(live)

    def finish(self) -> None:
        if self:
            linux.release_free_memory()  # An optimizer may have just dropped its old state.
        super().finish()
        postponed = list(self._postponed)
        self._postponed.clear()
        if self._changed_at() != self._version:  # A part of a record is read without its checksum.
            self._reader.check(postponed)

    def _changed_at(self) -> tuple[int, int] | None:
        fd = self._reader.source.fd
        status = None if fd is None else os.fstat(fd)
        return status and (status.st_ctime_ns, status.st_size)


def _stored(tensor: Any) -> RecordTensor:
    stored: RecordTensor = tensor.stored
    return stored


def _offset(stored: RecordTensor) -> int:
    return stored.record.offset


def _place(live: torch.Tensor) -> object:
    return (live.data_ptr(), live.shape, live.stride()) if type(live) is torch.Tensor else id(live)


def _takes_record(live: torch.Tensor, stored: RecordTensor) -> bool:
    is_whole = not hasattr(live, "placements") and live.nbytes == stored.record.size
    return is_whole and takes_bytes_of(live, stored.dense)
