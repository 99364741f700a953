"""Queues of background writes and deletions, and waiting for the file that one of them changes.

A signal may interrupt any line here that runs on the main thread, and its handler may save. So
there is no lock: a job is registered by one dict operation, and whoever waits for a job starts it
if its submitter was interrupted first.
"""

import atexit
import concurrent.futures
import concurrent.futures.thread  # Exit hooks run newest first, and ours must run before its hook.
import contextlib
import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable

from ckptio._base.threads import Task, start_thread
from ckptio._storage.source import Source
from ckptio._storage.store import NO_CACHE, Download, File

_logger = logging.getLogger("ckptio")

_DELAY_POLL_SECONDS = 0.002, 0.05  # A long delay is checked less and less often.

# The jobs of every queue, oldest first. A job stays until it succeeds or its error is reported.
_jobs: dict["Job", None] = {}
_exiting = threading.Event()


class JobQueue:
    """Runs its owner's jobs in the background, in order, and keeps their errors for that owner.

    A job waits for another queue's only if both change the same file.
    """

    def submit(
        self,
        work: Callable[[], None],
        file: File,
        *,
        has_snapshot: bool = False,
        delay_while: Callable[[], bool] = lambda: False,
    ) -> "Job":
        """Queue `work`, which changes `file`. Waiting for the job cuts `delay_while` short."""
        job = Job(self, work, file, has_snapshot, delay_while)
        _jobs[job] = None
        job.start()
        if _exiting.is_set():  # Python may not wait for a new thread any more.
            job.wait()
        return job

    def wait(self) -> None:
        """Wait for this queue's jobs. It does not raise their errors."""
        _wait_for_jobs(lambda job: job.queue is self)

    def is_busy(self) -> bool:
        return any(job.queue is self and not job.done() for job in list(_jobs))

    def wait_for_room(self, max_snapshots: int) -> None:
        """Wait until this queue's jobs hold fewer than `max_snapshots` snapshots."""
        holders = [job for job in list(_jobs) if job.queue is self and job.has_snapshot]
        for job in holders[::-1][max_snapshots - 1 :]:
            job.wait()

    def take_error(self) -> BaseException | None:
        """Return the oldest error that nobody has seen, and mark it as seen."""
        failed = (job for job in list(_jobs) if job.queue is self and job.has_failed)
        return next((job.exception() for job in failed), None)

    def raise_error(self) -> None:
        error = self.take_error()
        if error is not None:
            raise error


class Job(concurrent.futures.Future[None]):
    """The future of one background write or deletion.

    Waiting goes through a `Task`, because an interrupted thread may hold the future's own lock.
    """

    def __init__(
        self,
        queue: JobQueue,
        work: Callable[[], None],
        file: File,
        has_snapshot: bool,
        delay_while: Callable[[], bool],
    ) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # Later jobs rely on it, so it can't be cancelled.
        self.queue = queue
        self.has_snapshot = has_snapshot
        self.name = str(file)
        self.identity = file.identity()
        self._is_started = False
        self._is_awaited = False
        self._task = Task(functools.partial(self._work_in_turn, work, delay_while))

    @property
    def has_failed(self) -> bool:
        return self._task.error is not None

    def start(self) -> None:
        """Start the job's thread. If it is started twice, the second thread does nothing."""
        if not self._is_started and not start_thread(self._run, daemon=False):
            self._run()
        self._is_started = True

    def wait(self, timeout: float | None = None) -> bool:
        self._is_awaited = True
        self.start()
        return self._task.wait(timeout)

    def done(self) -> bool:
        return self._task.is_done

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.wait(timeout):
            raise concurrent.futures.TimeoutError
        _jobs.pop(self, None)
        return self._task.error

    def result(self, timeout: float | None = None) -> None:
        error = self.exception(timeout)
        if error is not None:
            raise error

    def _work_in_turn(self, work: Callable[[], None], delay_while: Callable[[], bool]) -> None:
        for job in itertools.takewhile(lambda job: job is not self, list(_jobs)):
            if job.queue is self.queue or job.identity == self.identity:
                job.wait()
        pause, longest = _DELAY_POLL_SECONDS
        while delay_while() and not self._is_awaited:
            time.sleep(pause)
            pause = min(pause * 1.01, longest)
        work()

    def _run(self) -> None:
        if not self._task.run():
            return
        # Waiters are free by now, so what follows may take locks and run the user's callbacks.
        error = self._task.error
        if error is None:
            _jobs.pop(self, None)
            self.set_result(None)
        else:
            _logger.error("Background work on %s failed: %r", self.name, error)
            self.set_exception(error)


def wait_for(file: File, *, as_prefix: bool = False) -> None:
    """Wait for any queue's jobs on `file`, or on each file whose path starts with its path."""
    if _jobs:
        path = file.identity()
        _wait_for_jobs(
            lambda job: (job.identity[: len(path)] if as_prefix else job.identity) == path
        )


def open_source(
    file: File, download: Download = NO_CACHE
) -> contextlib.AbstractContextManager[Source]:
    """Open `file` once this process has finished writing to it."""
    wait_for(file)
    return file.open(download)


def are_all_done() -> bool:
    return all(job.done() for job in list(_jobs))


def wait_for_all() -> None:
    _wait_for_jobs(lambda job: True)


def _wait_for_jobs(is_wanted: Callable[[Job], bool]) -> None:
    for job in filter(is_wanted, list(_jobs)):
        job.wait()


def _finish_jobs() -> None:
    _exiting.set()
    wait_for_all()


@atexit.register
def _log_unreported_errors() -> None:
    _finish_jobs()
    for job in list(_jobs):
        error = job.exception()
        if error is not None:
            _logger.error("Exiting, and %s was not written or removed.", job.name, exc_info=error)


# Python shuts thread pools down before it waits for threads, and an upload needs a pool to look up
# a host. Only this private hook runs before that; `atexit` is too late.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_jobs)  # type: ignore[attr-defined]

if hasattr(os, "register_at_fork"):
    # The parent's threads don't exist in a child, which would wait for them forever.
    os.register_at_fork(after_in_child=_jobs.clear)
