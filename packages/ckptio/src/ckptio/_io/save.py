"""`save` and `save_async`, and the same two ways to save for a manager or a plugin."""

import concurrent.futures
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO, Any, Protocol

from ckptio._base import torch_compat
from ckptio._base.memory import Capture, collector_paused
from ckptio._base.ranks import ALONE, Ranks
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.writer import Archive
from ckptio._io import jobs, snapshot, switches
from ckptio._io.jobs import Job, JobQueue
from ckptio._storage import direct
from ckptio._storage.locate import locate_file
from ckptio._storage.progress import Progress, ProgressOption
from ckptio._storage.store import File, PathLike

_BACK_TO_BACK_SECONDS = 0.03

_default_queue = JobQueue()


def save(
    obj: object,
    path: PathLike | IO[bytes],
    *,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressOption = None,
) -> None:
    """Write `obj` so that `path` holds the old checkpoint or the new one, never a part.

    The file is torch's own zip format, written straight from the tensors' memory. No other thread
    may change them until this returns.

    Args:
        obj: Anything that `torch.save` accepts.
        path: A path, whose parents are created, or an fsspec URL. An open binary file also works:
            it is written and flushed, but keeping it whole and syncing it are up to its owner.
        durable: Sync a local file and its folder, so that it also survives a power cut. Without
            it the save still survives a kill of the process.
        storage_options: Arguments for a URL's fsspec file system.
        progress: None shows a bar for long work on a terminal, True always and False never. A
            function is called with the bytes done and their total.
    """
    file = locate_file(path, storage_options, "write")
    if torch_compat.skips_data():
        jobs.wait_for(file)
        switches.save_without_data(obj, file, durable=durable)
        return
    write = ArchiveWriter(file, durable=durable, progress=progress)
    write_now(obj, write, file, _default_queue)


def atomic_save(checkpoint: object, filepath: PathLike | IO[bytes]) -> None:
    """`save`, under the name and arguments that Lightning's `cloud_io` gave it."""
    save(checkpoint, filepath)


def save_async(
    obj: object,
    path: PathLike | IO[bytes],
    *,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressOption = None,
) -> concurrent.futures.Future[None]:
    """`save` in the background. It returns once `obj` is copied; no later change reaches the file.

    Saves finish in order. Each call first waits for the previous one, so the extra memory is one
    copy of the state. That memory is reused by the next call, until `release_buffers` frees it.
    It shows no bar unless `progress` asks for one.

    Returns:
        A future that raises if the write fails. If you never ask it for its result, the next
        `save` or `save_async` raises the error after doing its own work, or it is logged at exit.
    """
    if torch_compat.skips_data():  # That mode belongs to this thread, and leaves little to write.
        save(obj, path, durable=durable, storage_options=storage_options)
        done = concurrent.futures.Future[None]()
        done.set_result(None)
        return done
    file = locate_file(path, storage_options, "write")
    write = ArchiveWriter(file, durable=durable, progress=False if progress is None else progress)
    return write_later(obj, write, file, _default_queue)


def release_buffers() -> None:
    """Wait for all background saves, then free the host memory that is kept for the next ones."""
    jobs.wait_for_all()
    snapshot.pools.clear()
    direct.idle_blocks.clear()


class ArchiveWriter:
    """Writes a capture to `file` as a torch file, with any `extras` as further records."""

    def __init__(self, file: File, *, durable: bool = True, progress: ProgressOption = False):
        self._file = file
        self._durable = durable
        self._progress = Progress(progress, file)

    def __call__(self, captured: Capture, extras: Mapping[str, bytes] | None = None) -> None:
        archive = Archive(captured, extras or {})
        with self._progress as progress:
            progress.begin(archive.size)
            self._file.put(archive.size, archive.write_to, progress, durable=self._durable)


class Postponed(Protocol):
    """The part of a snapshot that is copied after the save has returned, and before its write."""

    @property
    def addresses(self) -> Collection[int]:
        """Where the storages of that part start."""

    def begin(self, copy: Callable[[], None]) -> None:
        """Take the function that copies it."""

    def keeps_waiting(self) -> bool:
        """Tell the job whether to put off its work for a moment."""


def write_now(obj: object, write: Callable[[Capture], None], file: File, queue: JobQueue) -> None:
    """Write `obj` without copying it, after any background job on the same file."""
    jobs.wait_for(file)
    with collector_paused():
        write(capture(obj))
    queue.raise_error()  # Last, so that an earlier failure does not prevent this save.


def write_later(
    obj: object,
    write: Callable[[Capture], None],
    file: File,
    queue: JobQueue,
    *,
    max_snapshots: int = 1,
) -> Job:
    """Snapshot `obj` and queue the write, as `queue_snapshot` does."""
    with collector_paused():
        live = [capture(obj)]
        return queue_snapshot(live, lambda copies: write(*copies), file, queue, max_snapshots)


def queue_snapshot(
    live: Sequence[Capture],
    write: Callable[[list[Capture]], None],
    file: File,
    queue: JobQueue,
    max_snapshots: int = 1,
    *,
    postponed: Postponed | None = None,
    ranks: Ranks = ALONE,
) -> Job:
    """Snapshot the captures and queue their write. Then raise the queue's earlier error, if any.

    It first waits until the new snapshot will be one of at most `max_snapshots` in memory.
    If the copy fails on one of `ranks`, all raise.
    """
    pool = snapshot.pools.setdefault(queue, snapshot.BufferPool())
    with pool.lock:
        queue.wait_for_room(max_snapshots)
        copy = ranks.together(pool.snapshot, live, postponed.addresses if postponed else ())
        not_before = time.monotonic() + _BACK_TO_BACK_SECONDS
        if postponed:
            postponed.begin(copy.copy_postponed)

        def work() -> None:
            try:
                write(copy.captures)
            finally:
                copy.release()

        def should_wait() -> bool:
            if postponed:
                return postponed.keeps_waiting()
            # A second save often follows at once, and training waits while it is copied.
            return max_snapshots > 1 and (pool.is_copying or time.monotonic() < not_before)

        earlier_error = queue.take_error()
        job = queue.submit(work, file, has_snapshot=True, delay_while=should_wait)
    if earlier_error is not None:
        raise earlier_error
    return job
