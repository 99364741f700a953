"""Run calls on other threads, in a way that signals can't break.

A signal handler can run, and KeyboardInterrupt can be raised, between any two steps of the main
thread. `Thread.start`, `Future` and `ThreadPoolExecutor` take locks in the calling thread. So a
handler that saves can wait forever for a lock that the interrupted code holds, and Ctrl-C can leave
one locked. The classes here never make another thread depend on a lock that the caller holds.
"""

import _thread
import functools
import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

_RECHECK_SECONDS = 0.05


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Task(Generic[_T]):
    """A call that runs once, on the first thread that calls `run`.

    Attributes:
        is_done: Whether the call has ended.
        error: What it raised, if anything.
    """

    is_done = False
    error: BaseException | None = None

    def __init__(self, call: Callable[[], _T]) -> None:
        self._call = [call]
        self._claim = threading.Lock()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> bool:
        """Make the call and return True, or return False if it has already begun."""
        if not self._claim.acquire(blocking=False):
            return False
        try:
            self._value = self._call.pop()()  # Popped, to free its memory before a waiter wakes.
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # The frames may hold a whole snapshot.
            self.error = error
        self.is_done = True
        self._unfinished.release()
        return True

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the call to end, and tell whether it has."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.is_done and (left := deadline - time.monotonic()) > 0:
            # Check again now and then, as an interrupted waiter may never release the lock.
            if self._unfinished.acquire(timeout=min(left, _RECHECK_SECONDS)):
                self._unfinished.release()
        return self.is_done

    def result(self) -> _T:
        """Return the result. If no thread has begun the call, this one makes it."""
        self.run()
        self.wait()
        if self.error is not None:
            raise self.error
        return self._value


def start_thread(target: Callable[[], object], *, daemon: bool) -> bool:
    """Start a thread, or return False if Python refuses, as it may at exit."""

    def launch() -> None:
        try:
            threading.Thread(target=target, name="ckptio", daemon=daemon).start()
        except RuntimeError:
            target()

    try:
        # This one call can't be interrupted, and signal handlers never run on the new thread.
        _thread.start_new_thread(launch, ())
    except RuntimeError:
        return False
    return True


class ThreadPool:
    """Up to `size` threads. They end with the `with` block, so none is left over in a fork."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._is_open = True
        self._tasks: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._workers: list[Task[None]] = []

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the tasks that have not begun, and wait for the others."""
        self._is_open = False
        self._tasks.put(None)
        for worker in self._workers:
            worker.result()

    def submit(self, function: Callable[..., _T], *args: object) -> Task[_T]:
        task = Task(functools.partial(function, *args))
        self._tasks.put(task)
        if len(self._workers) < self._size:
            worker = Task(self._work)
            self._workers.append(worker)
            start_thread(worker.run, daemon=True)
        return task

    def _work(self) -> None:
        while (task := self._tasks.get()) and self._is_open:
            task.run()
            del task  # Don't hold its result while this thread is idle.
        self._tasks.put(None)  # Wake the next worker.
