"""Read a remote object by range requests, many of them under way at once."""

import asyncio
import bisect
import concurrent.futures
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Protocol

from ckptio._base import buffers
from ckptio._base.threads import ThreadPool
from ckptio._storage.network import PAUSE_SECONDS, ReplacedError, retrying
from ckptio._storage.source import Source
from ckptio._storage.store import Piece

# One connection to an object store is slow, and many are not. They share this much memory.
_WINDOW_BYTES = 128 << 20
CONNECTIONS = 64
_BLOCKS_ON_A_THREAD = 32
_GAP_BYTES = 512  # Spans this close are fetched as one.


class _Request(Protocol):
    def result(self) -> Piece: ...


@contextlib.contextmanager
def on_a_thread(name: str, size: int, fetch: Callable[[int, int], Piece]) -> Iterator[Source]:
    """Provide an object whose bytes from `start` to `end` come from `fetch(start, end)`."""

    def send(start: int, end: int) -> _Request:
        return pool.submit(retrying, functools.partial(fetch, start, end))

    with ThreadPool(1) as pool:
        yield _RangedSource(name, size, send, _BLOCKS_ON_A_THREAD)


@contextlib.contextmanager
def on_loop(
    name: str,
    size: int,
    fetch: Callable[[int, int], Awaitable[Piece]],
    loop: asyncio.AbstractEventLoop,
    connections: int = CONNECTIONS,
) -> Iterator[Source]:
    """As `on_a_thread`, for an asynchronous client. Threads' stacks count towards `ulimit -d`."""
    free_connections = asyncio.Semaphore(connections)
    unfinished: set[concurrent.futures.Future[Piece]] = set()

    async def get(start: int, end: int) -> Piece:
        async with free_connections:
            for pause in PAUSE_SECONDS:
                with contextlib.suppress(ConnectionError):
                    return await fetch(start, end)
                await asyncio.sleep(pause)
            return await fetch(start, end)

    def send(start: int, end: int) -> _Request:
        request = asyncio.run_coroutine_threadsafe(get(start, end), loop)
        unfinished.add(request)
        request.add_done_callback(unfinished.discard)
        return request

    try:
        yield _RangedSource(name, size, send, connections)
    finally:
        for request in list(unfinished):
            request.cancel()


class _RangedSource(Source):
    """Fetches up to `ahead` blocks of what `expect` has announced, and the rest when it is read."""

    def __init__(
        self, name: str, size: int, send: Callable[[int, int], _Request], ahead: int
    ) -> None:
        super().__init__(name, size)
        self._send = send
        self._ahead = ahead
        self._block_bytes = _WINDOW_BYTES // ahead
        self._plan([])

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        """One span that is still to come leaves the earlier announcement as it is."""
        spans = list(spans)
        if len(spans) != 1 or not self._is_ahead(*spans[0]):
            self._plan(spans)

    def read_into(self, view: memoryview, offset: int) -> None:
        while view:
            data = self._planned(offset) or self._unplanned(offset, len(view))
            count = min(len(view), len(data))
            buffers.copy(view[:count], data[:count])
            view = view[count:]
            offset += count

    def _plan(self, spans: list[tuple[int, int]]) -> None:
        self._blocks = list(_blocks(spans, self._block_bytes))
        self._by_start = sorted((start, number) for number, (start, _) in enumerate(self._blocks))
        self._in_flight: dict[int, _Request] = {}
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
        while self._started < min(number + self._ahead, len(self._blocks)):
            self._in_flight[self._started] = self._send(*self._blocks[self._started])
            self._started += 1
        start, end = self._blocks[number]
        return self._received(self._in_flight[number], end - start)[offset - start :]

    def _unplanned(self, offset: int, size: int) -> memoryview:
        size = min(size, self._block_bytes)
        return self._received(self._send(offset, offset + size), size)

    def _received(self, request: _Request, size: int) -> memoryview:
        data = request.result()
        if len(data) != size:
            raise ReplacedError(self.name)
        return memoryview(data)


def _blocks(spans: Iterable[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    joined: list[list[int]] = []
    for start, end in spans:
        if joined and 0 <= start - joined[-1][1] <= _GAP_BYTES:
            joined[-1][1] = end
        else:
            joined.append([start, end])
    for start, end in joined:
        for offset in range(start, end, size):
            yield offset, min(offset + size, end)
