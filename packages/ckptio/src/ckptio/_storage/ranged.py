"""Read a remote object by range requests, many of them under way at once."""

import bisect
from collections.abc import Callable, Iterable, Iterator

from ckptio._base.threads import Task, ThreadPool
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.source import Source

# One connection to an object store is slow, and many are not. Together: 256 MiB at most.
CONNECTIONS = 32
_BLOCK_BYTES = 8 << 20
_GAP_BYTES = 512  # Spans this close are fetched as one.


class RangedSource(Source):
    """An object whose bytes from `start` to `end` come from `fetch(start, end)`.

    What `expect` has announced is fetched ahead of the reader; anything else, when it is read.
    """

    def __init__(
        self, name: str, size: int, fetch: Callable[[int, int], bytes], pool: ThreadPool
    ) -> None:
        super().__init__(name, size)
        self._fetch = fetch
        self._pool = pool
        self.expect([])

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        self._blocks = list(_blocks(spans))
        self._by_start = sorted((start, number) for number, (start, _) in enumerate(self._blocks))
        self._in_flight: dict[int, Task[bytes]] = {}
        self._started = 0

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            data = self._planned(offset) or self._get(offset, offset + min(len(view), _BLOCK_BYTES))
            count = min(len(view), len(data))
            view[:count] = data[:count]
            view = view[count:]
            offset += count

    def _planned(self, offset: int) -> memoryview | None:
        """Return the rest of the announced block that holds `offset`, unless it is gone."""
        place = bisect.bisect(self._by_start, (offset, len(self._blocks)))
        if place == 0:
            return None
        start, number = self._by_start[place - 1]
        if offset >= self._blocks[number][1]:
            return None
        for passed in [other for other in self._in_flight if other < number]:
            del self._in_flight[passed]
        self._started = max(self._started, number)
        while self._started < min(number + CONNECTIONS, len(self._blocks)):
            block = self._blocks[self._started]
            self._in_flight[self._started] = self._pool.submit(self._get, *block)
            self._started += 1
        task = self._in_flight.get(number)
        return None if task is None else memoryview(task.result())[offset - start :]

    def _get(self, start: int, end: int) -> bytes:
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
