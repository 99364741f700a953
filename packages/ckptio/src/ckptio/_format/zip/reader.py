"""Read an archive's records into the caller's memory, checking each CRC on the way."""

import contextlib
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator

from ckptio._base import buffers, linux
from ckptio._base.crc import combine, crc32
from ckptio._base.errors import damaged, unreadable
from ckptio._base.threads import Task, ThreadPool, usable_cores
from ckptio._format.zip import spec
from ckptio._format.zip.index import Record, read_index
from ckptio._storage import direct
from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import Source

# Small enough that a chunk is still in the core's cache when its CRC is computed.
_CHUNK_BYTES = 512 << 10
_PREFAULT_BYTES = 32 << 10
_SCRATCH_BYTES = 8 << 20
_MAX_THREADS = 8
_DIRECT_THREADS = 4  # These mostly wait for the disk, so they need no core each.


@contextlib.contextmanager
def open_archive(
    source: Source, *, verify: bool = True, progress: Progress = SILENT
) -> Iterator["Reader"]:
    threads = min(usable_cores(), _MAX_THREADS) if source.is_parallel else 1
    with ThreadPool(max(threads, _DIRECT_THREADS if source.bypass else 1) - 1) as pool:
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
        self.verifies = verify
        self._progress = progress
        self._counter = SILENT  # `progress`, while the records being read count towards it.
        self._expected: list[Record] = []
        self._unread = dict(self.records)

    def expect(self, records: Iterable[Record], *, counted: bool = True) -> None:
        """Announce the records that are read next, in order, so that they are fetched ahead."""
        records = list(records)
        self._expected = records
        self.source.expect((record.offset, record.limit) for record in records)
        self._counter = self._progress if counted else SILENT
        self._progress.begin(sum(record.size for record in records))

    def read_alone(self, record: Record) -> bytes:
        """Read one record in one request, without counting it as progress."""
        self.expect([record], counted=False)
        file = io.BytesIO(bytes(record.size))  # Unlike a bytearray, it gives bytes with no copy.
        # Python 3.13 reports an error if a traceback keeps the file's own view, so that ends here.
        with file.getbuffer() as own:
            address = buffers.address_of(own) if record.size else 0
        self.read_into(record, buffers.view_at(address, record.size, file))
        return file.getvalue()

    def chunks(self, record: Record) -> Iterator[memoryview]:
        """As `read_alone`, in bounded memory. Each chunk is valid until the next is taken."""
        self.expect([record], counted=False)
        scratch = memoryview(bytearray(min(record.size, _SCRATCH_BYTES)))
        return (scratch[:size] for size in self.stream(record, scratch))

    def read_into(self, record: Record, buffer: memoryview) -> None:
        """Read and check a whole record. If `buffer` is smaller, it is reused for each piece."""
        span = record.limit - record.offset
        if span < _PREFAULT_BYTES and len(buffer) >= record.size and not record.is_deflated:
            whole = self.source.read(record.offset, span)  # One read for the header and the bytes.
            start = self._start_in(whole, record)
            data = whole[start : start + record.size]
            buffer[: record.size] = data
            if record.size:
                self._counter.advance(record.size)
            self._conclude(record, crc32(data))
            return
        for _ in self.stream(record, buffer):
            pass

    def stream(self, record: Record, buffer: memoryview) -> Iterator[int]:
        """Fill `buffer` with one piece of a record after another, and yield each one's length."""
        start = self.data_offset(record)
        inflate = _Inflater(self.source, record, start).fill if record.is_deflated else None
        crc = 0
        done = 0
        while done < record.size:
            piece = buffer[: record.size - done]
            if inflate:
                crc = crc32(inflate(piece), crc)
                self._counter.advance(len(piece))
            else:
                crc = self._read_in_parallel(piece, start + done, crc)
            done += len(piece)
            yield len(piece)
        self._conclude(record, crc)

    def read_many(
        self,
        jobs: Iterable[tuple[Record, memoryview | None]],
        *,
        cache: bool = False,
        is_fresh: bool = True,
    ) -> None:
        """Read records side by side, each into its view or only to check it.

        Those of a remote file should have been announced with `expect`.

        Args:
            jobs: The records and their views.
            cache: Whether to go through the page cache in any case.
            is_fresh: Whether the views may have no pages yet.
        """

        def read(view: memoryview | None, start: int, end: int) -> int:
            if view is not None:
                return self._read_share(view, start, cache=cache, is_fresh=is_fresh)
            with direct.borrowed_block() as block:
                return self._read_share(block[: end - start], start, cache=cache, is_kept=False)

        pending = []
        for record, view in jobs:
            if record.is_deflated or record.size < _PREFAULT_BYTES or not self.source.is_parallel:
                self._read_or_check(record, view)
                continue
            first = self.data_offset(record)
            step = direct.BLOCK_BYTES
            last = first + record.size
            parts = []
            # Cut at multiples of the block size, where direct I/O needs no copy.
            cuts = range(first + step - first % step, last, step)
            for start, end in itertools.pairwise([first, *cuts, last]):
                part = None if view is None else view[start - first : end - first]
                parts.append((self._pool.submit(read, part, start, end), end - start))
            pending.append((record, parts))
        for _, parts in pending:  # Take part, and don't wait while there is work left.
            for task, _ in parts:
                task.run()
        for record, parts in pending:
            crc = 0
            for task, size in parts:
                crc = combine(crc, task.result(), size)
            self._conclude(record, crc)

    def check(self, records: list[Record]) -> None:
        """Check records through the page cache, so that a second read spares the disk."""
        self.expect(records)
        self.read_many([(each, None) for each in records], cache=True)

    def postpone(self, record: Record) -> None:
        """Leave a record out of `unread`. The caller answers for checking it."""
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
        return record.offset + self._start_in(header, record)

    def _read_or_check(self, record: Record, view: memoryview | None) -> None:
        if view is not None:
            self.read_into(record, view)
            return
        with direct.borrowed_block() as block:
            self.read_into(record, block)

    def _start_in(self, header: bytes, record: Record) -> int:
        magic, _, _, name_size, extra_size = spec.LOCAL.unpack_from(header)
        start: int = spec.LOCAL.size + name_size + extra_size
        name = header[spec.LOCAL.size : spec.LOCAL.size + len(record.zip_name)]
        if (
            magic != spec.LOCAL_MAGIC
            or name.replace(b"\\", b"/") != record.zip_name
            or record.offset + start + record.stored_size > record.limit
        ):
            raise damaged(self.name, "has a header that disagrees with the index", record.name)
        return start

    def _conclude(self, record: Record, crc: int) -> None:
        if crc != record.crc and self.verifies and self.has_checksum(record):
            problem = (
                f"is damaged: record {record.name} fails its checksum. Load an earlier "
                "checkpoint, or pass verify=False to read it as it is."
            )
            raise unreadable(self.name, problem, record.name)
        self._unread.pop(record.name, None)

    def _read_in_parallel(self, view: memoryview, offset: int, crc: int) -> int:
        """Fill `view` from `offset`, a share to each thread, and continue `crc` over it."""
        bypass = self.source.bypass
        threads = self._threads
        if bypass and bypass.is_wanted(offset, len(view)):
            threads = max(threads, _DIRECT_THREADS)
        threads = min(threads, len(view) // _CHUNK_BYTES)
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

    def _read_share(
        self,
        view: memoryview,
        offset: int,
        crc: int = 0,
        *,
        cache: bool = False,
        is_fresh: bool = True,
        is_kept: bool = True,
    ) -> int:
        bypass = self.source.bypass
        if cache or (bypass and not bypass.is_wanted(offset, len(view))):
            bypass = None
        step = direct.BLOCK_BYTES if bypass else _CHUNK_BYTES
        for start in range(0, len(view), step):
            chunk = view[start : start + step]
            if not is_kept:
                chunk = view[: len(chunk)]  # The same memory again, which is in the core's cache.
            elif is_fresh and len(chunk) >= _PREFAULT_BYTES:
                linux.prefault(chunk)
            if not (bypass and bypass.read_into(chunk, offset + start)):
                self.source.read_into(chunk, offset + start)
            if self.verifies:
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
