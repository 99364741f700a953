"""`BackgroundCopy`: keep a mirror up to date from a queue of its own, and retry in an outage."""

import abc
import logging
import time
from collections.abc import Callable

from ckptio._io.jobs import JobQueue
from ckptio._manager.folder import Folder

_logger = logging.getLogger("ckptio")

FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0


class BackgroundCopy(abc.ABC):
    """Calls `_sync` in the background after each `_schedule`, and again until it succeeds.

    Attributes:
        refusal: Set once the mirror has turned out to be another run's or another writer's.
    """

    def __init__(self, target: Folder, warn: Callable[[str], None]) -> None:
        self._place, self._warn, self._queue = target, warn, JobQueue()
        self.refusal: FileExistsError | None = None
        self._retry_seconds = 0.0  # It is 0 unless there is an outage.
        self._is_queued = self._is_closing = False

    @abc.abstractmethod
    def _sync(self) -> bool:
        """Copy until nothing is missing. Return False to be called again much later."""

    def _refuse(self, error: FileExistsError) -> None:
        self.refusal = error
        _logger.error("The mirror has stopped: %s", error)

    def _sync_a_last_time(self) -> None:
        self._is_closing = True
        self._queue.wait()
        if self.refusal:
            raise self.refusal
        self._sync()

    def _schedule(self, delay: float = 0) -> None:
        if not (self._is_queued or self._is_closing):
            self._is_queued, due = True, time.monotonic() + delay
            file = self._place.control  # No reader of a step waits for that name.
            self._queue.submit(
                lambda: self._attempt(due), file, delay_while=lambda: time.monotonic() < due
            )

    def _attempt(self, due: float) -> None:
        self._is_queued, is_hurried = False, time.monotonic() < due
        if self._is_closing or self.refusal:
            return
        try:
            is_done, self._retry_seconds = self._sync(), 0
        except FileExistsError as error:
            self._refuse(error)
            return
        except Exception as error:
            problem = f"Steps are not reaching the mirror {self._place.store}: {error}"
            if is_hurried:  # As at exit. Another retry would be hurried too, without end.
                _logger.error("%s", problem)
            elif not self._retry_seconds:
                self._warn(f"{problem} Training goes on, and the copy will be tried again.")
            doubled = max(2 * self._retry_seconds, FIRST_RETRY_SECONDS)
            is_done, self._retry_seconds = False, min(doubled, _LONGEST_RETRY_SECONDS)
        if not (is_done or is_hurried):
            self._schedule(self._retry_seconds or _LONGEST_RETRY_SECONDS)
