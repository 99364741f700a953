"""Give all ranks the same answer about a clock or a signal, with few messages."""

import time
from collections.abc import Callable

from ckptio._base.ranks import Ranks

_SECONDS_BETWEEN_POLLS = 0.5
_MOST_CALLS_BETWEEN_POLLS = 100  # A bound on the delay if the steps suddenly become slow.


class Poll:
    """Asks the ranks about twice a second. At each poll, rank 0 says which call has the next."""

    def __init__(self) -> None:
        self._calls_left = 0
        self._calls = 0
        self._polled_at = time.monotonic()

    def any(self, ranks: Ranks, read: Callable[[], tuple[bool, ...]]) -> tuple[bool, ...] | None:
        """Return which flags are set on any rank, or None if this call is between two polls."""
        if ranks.size == 1:
            return read()
        self._calls_left -= 1
        if self._calls_left > 0:
            return None
        now = time.monotonic()
        pace = self._calls / max(now - self._polled_at, 1e-9)
        calls = min(max(int(pace * _SECONDS_BETWEEN_POLLS), 1), _MOST_CALLS_BETWEEN_POLLS)
        *flags, self._calls = ranks.add_up([*map(int, read()), 0 if ranks.rank else calls])
        self._calls_left = self._calls
        self._polled_at = now
        return tuple(map(bool, flags))
