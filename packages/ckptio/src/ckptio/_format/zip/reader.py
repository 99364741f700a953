"""Read an archive's records into the caller's memory, checking each CRC on the way."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator

from ckptio._base import linux
from ckptio._base.crc import combine, crc32
from ckptio._base.errors import damaged, unreadable
from ckptio._base.threads import Task, ThreadPool, usable_cores
from ckptio._format.zip import spec
from ckptio._format.zip.index import Record, read_index
from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import Source

# Small enough that a chunk is still in the core's cache when its CRC is computed.
_CHUNK_BYTES = 512 << 10
_PREFAULT_BYTES = 32 << 10
_SCRATCH_BYTES = 8 << 20
_MAX_THREADS = 8


@contextlib.contextmanager
def open_archive(
    source: Source, *, verify: bool = True, progress: Progress = SILENT
) -> Iterator["Reader"]:
    threads = min(usable_cores(), _MAX_THREADS) if source.is_parallel else 1
    with ThreadPool(threads - 1) as pool:
        yield Reader(source, pool, threads, progress, verify=verify)


class Reader:
    """An open checkpoint archive.

    Attributes:
        source: The file.
        name: What messages call it.
        records: The records by name, in file order.
    """

    def __init__(
        self, source: Source, pool: ThreadPool, threads: int, progress: Progress, *, verify: bool
    ) -> None:
        self.name = source.name
        self.records = read_index(source)
        self.source = source
        self._pool = pool
        self._threads = threads
        self._verify = verify
        self._progress = progress
        self._counter = SILENT  # `progress`, while the records being read count towards it.
        self._expected: list[Record] = []
        self._unread = dict(self.records)

    def expect(self, records: Iterable[Record], *, counted: bool = True) -> None:
        """Announce the records that are read next, in order, so that they are fetched ahead."""
        self._expected = records = list(records)
        self.source.expect((record.offset, record.limit) for record in records)
        self._counter = self._progress if counted else SILENT
        self._progress.begin(sum(record.size for record in records))

    def read_alone(self, record: Record) -> bytes:
        """Read one record in one request, without counting it as progress."""
        self.expect([record], counted=False)
        buffer = bytearray(record.size)
        self.read_into(record, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, record: Record, buffer: memoryview) -> None:
        """Read and check a whole record. If `buffer` is smaller, it is reused for each piece."""
        for _ in self.stream(record, buffer):
            pass

    def stream(self, record: Record, buffer: memoryview) -> Iterator[int]:
        """Fill `buffer` with one piece of a record after another, and yield each one's length."""
        start = self.data_offset(record)
        inflate = _Inflater(self.source, record, start).fill if record.is_deflated else None
        crc = done = 0
        while done < record.size:
            piece = buffer[: record.size - done]
            if inflate:
                crc = crc32(inflate(piece), crc)
                self._counter.advance(len(piece))
            else:
                crc = self._read_in_parallel(piece, start + done, crc)
            done += len(piece)
            yield len(piece)
        if self._verify and self.has_checksum(record) and crc != record.crc:
            problem = (
                f"is damaged: record {record.name} fails its checksum. Load an earlier "
                "checkpoint, or pass verify=False to read it as it is."
            )
            raise unreadable(self.name, problem, record.name)
        self._unread.pop(record.name, None)

    @property
    def unread(self) -> list[Record]:
        """The records not yet read, with storages in the order in which pickles name them."""

        def rank(record: Record) -> tuple[bool, int, str]:
            # Keys count up from "0", but torch 2.6 writes them in alphabetical order.
            if record.name.startswith(spec.STORAGE_FOLDER):
                return False, len(record.name), record.name
            return True, record.offset, ""

        return sorted(self._unread.values(), key=rank)

    def check_expected(self) -> None:
        """Check the expected records that were not read, in bounded memory."""
        records = [record for record in self._expected if record.name in self._unread]
        largest = max((record.size for record in records), default=0)
        scratch = memoryview(bytearray(min(largest, _SCRATCH_BYTES)))
        for record in records:
            self.read_into(record, scratch)

    def has_checksum(self, record: Record) -> bool:
        """Tell whether the record has a CRC. torch writes 0 when it computes none."""
        if record.size == 0:  # An empty record's real CRC is also 0.
            return self.records[spec.PICKLE_RECORD].crc != 0
        return record.crc != 0

    def data_offset(self, record: Record) -> int:
        """Return where a record's bytes start, which only its own header tells."""
        header = self.source.read(record.offset, spec.LOCAL.size + len(record.zip_name))
        magic, _, _, name_size, extra_size = spec.LOCAL.unpack_from(header)
        start: int = record.offset + spec.LOCAL.size + name_size + extra_size
        if (
            magic != spec.LOCAL_MAGIC
            or header[spec.LOCAL.size :].replace(b"\\", b"/") != record.zip_name
            or start + record.stored_size > record.limit
        ):
            raise damaged(self.name, "has a header that disagrees with the index", record.name)
        return start

    def _read_in_parallel(self, view: memoryview, offset: int, crc: int) -> int:
        """Fill `view` from `offset`, a share to each thread, and continue `crc` over it."""
        threads = min(self._threads, len(view) // _CHUNK_BYTES)
        if threads < 2:
            return self._read_share(view, offset, crc)
        share = -(-len(view) // threads)
        others: list[tuple[Task[int], int]] = []
        for start in range(share, len(view), share):
            part = view[start : start + share]
            others.append((self._pool.submit(self._read_share, part, offset + start), len(part)))
        crc = self._read_share(view[:share], offset, crc)
        for task, size in others:
            crc = combine(crc, task.result(), size)
        return crc

    def _read_share(self, view: memoryview, offset: int, crc: int = 0) -> int:
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            if len(chunk) >= _PREFAULT_BYTES:
                linux.prefault(chunk)
            self.source.read_into(chunk, offset + start)
            if self._verify:
                crc = crc32(chunk, crc)
            self._counter.advance(len(chunk))
        return crc


class _Inflater:
    """Expands a deflated record on demand, and never past what is asked for."""

    def __init__(self, source: Source, record: Record, start: int) -> None:
        self._source = source
        self._name = record.name
        self._position = start
        self._end = start + record.stored_size
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)

    def fill(self, view: memoryview) -> memoryview:
        done = 0
        while done < len(view):
            packed = self._stream.unconsumed_tail or self._read_more()
            try:
                data = self._stream.decompress(packed, min(len(view) - done, _CHUNK_BYTES))
            except zlib.error as error:
                raise damaged(self._source.name, "can't be inflated", self._name) from error
            if not data and (not packed or self._stream.eof):
                raise damaged(self._source.name, "is shorter than the index says", self._name)
            view[done : done + len(data)] = data
            done += len(data)
        return view

    def _read_more(self) -> bytes:
        packed = self._source.read(self._position, min(self._end - self._position, _CHUNK_BYTES))
        self._position += len(packed)
        return packed
