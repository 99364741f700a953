"""Give up on a server that has stopped answering, however long a healthy transfer takes.

The clients' own timeouts don't do that. They don't cover a blocked send, and their layers of
retries multiply them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import fsspec.asyn

from ckptio._storage.network import StalledError

STALL_SECONDS = 60.0
# How many times as long a request may show no progress while the server answers others.
SLOW_FACTOR = 10
_TICKS = 60


def run_on(loop: Any, request: Callable[[], Awaitable[Any]]) -> Any:
    """Run a request on fsspec's event loop, and wait for its result."""
    try:
        return fsspec.asyn.sync(loop, request)
    except fsspec.FSTimeoutError as error:  # `sync` puts this in the place of any TimeoutError.
        raise (error.__cause__ or error) from None


class Watchdog:
    """Runs one request on fsspec's event loop, and cancels it when it stalls.

    Args:
        loop: That loop.
        seconds: How long the request may go without a call of `feed`.
        probe: For a request that can't report each byte, a small request that shows whether the
            server is only slow. Any outcome counts as an answer.
    """

    def __init__(
        self, loop: Any, seconds: float, probe: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        self._loop = loop
        self._seconds = seconds
        self._probe = probe
        self.feed()

    def feed(self) -> None:
        # Ticks and not a clock, so that the time of a suspended process does not count.
        self._ticks_idle = 0
        self._ticks_silent = 0

    def run(self, request: Callable[[], Awaitable[Any]]) -> Any:
        return run_on(self._loop, lambda: self.watch(request))

    async def watch(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """Return the request's result, or raise `StalledError`."""
        self.feed()
        task = asyncio.ensure_future(request())
        probing = None
        try:
            while self._ticks_silent < _TICKS and self._ticks_idle < _TICKS * SLOW_FACTOR:
                if (await asyncio.wait([task], timeout=self._seconds / _TICKS))[0]:
                    return task.result()
                self._ticks_idle += 1
                self._ticks_silent += 1
                if self._probe and not probing and self._ticks_silent >= _TICKS // 4:
                    probing = asyncio.gather(self._probe(), return_exceptions=True)
                elif probing and probing.done():
                    self._ticks_silent = 0
                    probing = None
            raise StalledError("the server has stopped answering. Try again when it is back.")
        finally:
            task.cancel()
            if probing:
                probing.cancel()
                probing.add_done_callback(lambda done: done.cancelled() or done.exception())
