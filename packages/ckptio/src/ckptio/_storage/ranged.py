"""Read a remote object by range requests, many of them under way at once."""

import bisect
from collections.abc import Callable, Iterable, Iterator

from ckptio._base import buffers
from ckptio._base.threads import Task, ThreadPool
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.source import Source
from ckptio._storage.store import Piece

# One connection to an object store is slow, and many are not. Together: 128 MiB at most.
CONNECTIONS = 32
_BLOCK_BYTES = 4 << 20
_GAP_BYTES = 512  # Spans this close are fetched as one.


class RangedSource(Source):
    """An object whose bytes from `start` to `end` come from `fetch(start, end)`.

    What `expect` has announced is fetched ahead of the reader; anything else, when it is read.
    """

    def __init__(
        self, name: str, size: int, fetch: Callable[[int, int], Piece], pool: ThreadPool
    ) -> None:
        super().__init__(name, size)
        self._fetch = fetch
        self._pool = pool
        self._plan([])

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        """One span that is still to come leaves the earlier announcement as it is."""
        spans = list(spans)
        if len(spans) != 1 or not self._is_ahead(*spans[0]):
            self._plan(spans)

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            data = self._planned(offset) or self._get(offset, offset + min(len(view), _BLOCK_BYTES))
            count = min(len(view), len(data))
            buffers.copy(view[:count], data[:count])
            view = view[count:]
            offset += count

    def _plan(self, spans: list[tuple[int, int]]) -> None:
        self._blocks = list(_blocks(spans))
        self._by_start = sorted((start, number) for number, (start, _) in enumerate(self._blocks))
        self._in_flight: dict[int, Task[Piece]] = {}
        self._started = 0

    def _block_at(self, offset: int) -> int | None:
        """Return the number of the announced block that holds `offset`, unless it is gone."""
        place = bisect.bisect(self._by_start, (offset, len(self._blocks)))
        if place == 0:
            return None
        _, number = self._by_start[place - 1]
        is_gone = number < self._started and number not in self._in_flight
        return None if is_gone or offset >= self._blocks[number][1] else number

    def _is_ahead(self, start: int, end: int) -> bool:
        while start < end:
            number = self._block_at(start)
            if number is None:
                return False
            start = self._blocks[number][1]
        return True

    def _planned(self, offset: int) -> memoryview | None:
        """Return the rest of the announced block that holds `offset`."""
        number = self._block_at(offset)
        if number is None:
            return None
        for passed in [other for other in self._in_flight if other < number]:
            del self._in_flight[passed]
        self._started = max(self._started, number)
        while self._started < min(number + CONNECTIONS, len(self._blocks)):
            block = self._blocks[self._started]
            self._in_flight[self._started] = self._pool.submit(self._get, *block)
            self._started += 1
        return memoryview(self._in_flight[number].result())[offset - self._blocks[number][0] :]

    def _get(self, start: int, end: int) -> Piece:
        data = retrying(lambda: self._fetch(start, end))
        if len(data) != end - start:
            raise ReplacedError(self.name)
        return data


def _blocks(spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    joined: list[list[int]] = []
    for start, end in spans:
        if joined and 0 <= start - joined[-1][1] <= _GAP_BYTES:
            joined[-1][1] = end
        else:
            joined.append([start, end])
    for start, end in joined:
        for offset in range(start, end, _BLOCK_BYTES):
            yield offset, min(offset + _BLOCK_BYTES, end)
