"""Background jobs: run in order, waited for by path, and never failing unheard."""

import atexit
import concurrent.futures
import concurrent.futures.thread  # Its exit hook must be older than ours, which then runs first.
import contextlib
import logging
import os
import threading
import traceback
from collections.abc import Callable

from ckptio._storage.location import Url

_logger = logging.getLogger("ckptio")


class Job(concurrent.futures.Future[None]):
    """The future of a background write or deletion, which notes whether its failure was seen."""

    def __init__(self, location: str | Url | None, owner: object, holds_snapshot: bool) -> None:
        super().__init__()
        self.location = location
        self.key = None if location is None else _key(location)
        self.owner = owner
        self.holds_snapshot = holds_snapshot
        self.set_running_or_notify_cancel()  # Later jobs rely on it: no cancelling.

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _state.unheard.pop(self, None)
        return error


class _State:
    def __init__(self) -> None:
        # Re-entrant, as a signal handler may save while the code that it interrupts is saving.
        self.lock = threading.RLock()
        self.running: list[Job] = []  # With some that have just ended.
        self.unheard: dict[Job, BaseException] = {}


_state = _State()


def start(
    work: Callable[[], None],
    location: str | Url | None,
    owner: object = None,
    *,
    holds_snapshot: bool = False,
) -> Job:
    """Run `work`, which changes `location`, once all earlier jobs have ended."""
    job = Job(location, owner, holds_snapshot)
    with _state.lock:
        earlier = _state.running[-1:]
        # No daemon, so that Python finishes it on exit. And one thread a job, so that a future's
        # callback may itself wait for later jobs.
        thread = threading.Thread(
            target=_run, args=(job, [work], earlier), name="ckptio-background", daemon=False
        )
        _state.running = [*(other for other in _state.running if not other.done()), job]
        if _try_to_start(thread):
            return job
    thread.run()
    return job


def wait_for(location: str | Url) -> None:
    """Wait until this process has no more to write to `location`, or to delete there."""
    if jobs := [job for job in _state.running if not job.done()]:
        key = _key(location)
        concurrent.futures.wait([job for job in jobs if job.key == key])


def wait_for_room(snapshots: int) -> None:
    """Wait until fewer than `snapshots` jobs hold one."""
    holders = [job for job in _state.running if job.holds_snapshot]
    concurrent.futures.wait(holders[: max(0, len(holders) - snapshots + 1)])


def wait_for_all() -> None:
    concurrent.futures.wait(_state.running)


def take_failure(owner: object = None) -> BaseException | None:
    """Return the oldest failure among `owner`'s jobs that nobody has seen, once it has ended."""
    for job in list(_state.unheard):
        if job.owner is owner:
            return job.exception()
    return None


def raise_failure(owner: object = None) -> None:
    if error := take_failure(owner):
        raise error


def _key(location: str | Url) -> str:
    return location.text if isinstance(location, Url) else os.path.realpath(location)


def _try_to_start(thread: threading.Thread) -> bool:
    if not threading.main_thread().is_alive():  # Python is exiting, and may not wait for a thread.
        return False
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def _run(job: Job, work: list[Callable[[], None]], earlier: list[Job]) -> None:
    concurrent.futures.wait(earlier)
    try:
        work.pop()()  # Popped, so that what it holds is freed before anyone is told.
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They hold a whole snapshot.
        _logger.error("Background work on %s failed: %r", job.location or "a file", error)
        _state.unheard[job] = error
        job.set_exception(error)
    else:
        job.set_result(None)


@atexit.register
def _report_unheard() -> None:
    for job, error in list(_state.unheard.items()):
        name = job.location or "a file"
        _logger.error("Exiting, and %s was not written or removed.", name, exc_info=error)


# Python shuts thread pools down before it waits for threads, and an upload needs one to look up a
# host. Only this private hook runs ahead of that; `atexit` is too late.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(wait_for_all)  # type: ignore[attr-defined]

if hasattr(os, "register_at_fork"):
    # The parent's threads don't exist in a child, which would wait for them for ever.
    os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]
