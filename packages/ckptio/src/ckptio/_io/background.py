"""`save_async` and `release_buffers`."""

import concurrent.futures
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

from ckptio._base.gc import collector_paused
from ckptio._format.pickles.pickling import Capture, capture
from ckptio._io import jobs
from ckptio._io.save import Destination
from ckptio._io.snapshot import pool, take_snapshot
from ckptio._storage.location import PathLike, Url
from ckptio._storage.progress import ProgressOption

_BACK_TO_BACK_SECONDS = 0.03


def save_async(
    obj: object,
    path: PathLike | IO[bytes],
    *,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressOption = None,
) -> concurrent.futures.Future[None]:
    """`save` in the background. It returns once `obj` is copied; no later change reaches the file.

    Saves land in order. One that finds another in flight waits for it first, so the extra memory
    is one copy of the state, which is kept for the next save until `release_buffers`.
    It shows no bar unless `progress` asks for one.

    Returns:
        A future that raises if the write fails. A failure that nobody asks for is raised by the
        next `save` or `save_async`, after that has done its own work, or else is logged at exit.
    """
    destination = Destination(
        path,
        durable=durable,
        storage_options=storage_options,
        progress=False if progress is None else progress,
    )
    return write_later(obj, destination.write, destination.location)


def release_buffers() -> None:
    """Wait for the background saves, then free the host memory that is kept for the next one."""
    jobs.wait_for_all()
    pool.clear()


def write_later(
    obj: object,
    write: Callable[[Capture], None],
    location: str | Url | None,
    *,
    owner: object = None,
    snapshots: int = 1,
) -> jobs.Job:
    """Copy `obj`, have `write` called with the copy, and raise any failure of `owner`'s before.

    It waits until the copy would be one of at most `snapshots` in memory.
    """
    with pool.lock, collector_paused():
        live = capture(obj)
        jobs.wait_for_room(snapshots)
        with pool.copying:
            copy, buffer = take_snapshot(live)
        taken = time.monotonic()

        def work() -> None:
            try:
                if snapshots > 1:
                    _let_the_next_snapshot_pass(taken)
                write(copy)
            finally:
                pool.give_back(buffer)

        earlier_failure = jobs.take_failure(owner)
        job = jobs.start(work, location, owner, holds_snapshot=True)
    if earlier_failure:
        raise earlier_failure
    return job


def _let_the_next_snapshot_pass(since: float) -> None:
    """Hold a write back for a save that follows at once, whose copy it would slow down."""
    time.sleep(max(0, since + _BACK_TO_BACK_SECONDS - time.monotonic()))
    # With a timeout, as a signal handler may be waiting for this write in the middle of that copy.
    if pool.copying.acquire(timeout=10):
        pool.copying.release()
