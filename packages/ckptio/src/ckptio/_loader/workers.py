"""Run torch's DataLoader workers so that they survive a stop signal, and end with their parent.

A scheduler signals every process of a job. The training loop needs its workers until it has saved,
so they block the signals that it handles. They still obey the parent's own `terminate()`.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ckptio._loader import compat
from ckptio._loader.reader import Answer, Reader, Task

_CAN_TELL_SENDER = hasattr(signal, "sigtimedwait")  # Not on macOS or Windows.
_STOP_SIGNALS = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"


def handled_signals() -> frozenset[int]:
    """Return the signals that would end a worker, and that this process has a handler for."""
    numbers = [getattr(signal, name) for name in _STOP_SIGNALS] if _CAN_TELL_SENDER else []
    handlers = {number: signal.getsignal(number) for number in numbers}
    return frozenset(
        number
        for number, handler in handlers.items()
        if callable(handler) and handler != signal.default_int_handler
    )


class Workers:
    """A DataLoader with the settings of the user's, which hands tasks to readers in turn."""

    def __init__(
        self, like: DataLoader[Any], reader: Reader, generator: Any, *, is_persistent: bool
    ) -> None:
        self.signals = handled_signals()
        self._tasks = _Tasks()
        self._context = like.multiprocessing_context
        if like.num_workers and self.signals:
            self._context = self._context or multiprocessing.get_context()
            if self._context.get_start_method() == "forkserver":
                # The signal would end the server, and torch ends a worker whose parent is gone.
                self._context = multiprocessing.get_context("spawn")
        self._loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            generator=generator,
            worker_init_fn=functools.partial(_init_worker, self.signals),
            multiprocessing_context=self._context,
            num_workers=like.num_workers,
            persistent_workers=is_persistent,
            prefetch_factor=like.prefetch_factor,
            timeout=like.timeout,
            pin_memory=like.pin_memory,
            pin_memory_device=like.pin_memory_device,
        )

    def start(self, tasks: Iterator[Task]) -> Iterator[Answer]:
        """Return the answers, in the order of the tasks. The first task goes to worker 0."""
        self._tasks.left = tasks
        if not (self._loader.num_workers and self.signals):
            return iter(self._loader)
        # A worker inherits the mask, so it is safe even while it imports torch.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
        try:
            # Under spawn the first lock starts Python's resource tracker, which clears the mask.
            self._context.Lock()
            signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
            return iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Tasks:
    """The inner DataLoader's sampler. With persistent workers, it lasts for many loops."""

    left: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.left)


def _unchanged(answer: object) -> object:
    return answer


def _init_worker(signals: Iterable[int], worker: int) -> None:
    if _CAN_TELL_SENDER:
        threading.Thread(target=_end_with_parent, args=(signals, os.getppid()), daemon=True).start()
    info: Any = get_worker_info()
    reader = info.dataset
    compat.set_worker_info(dataset=reader.dataset)
    reader.init_worker(worker)


def _end_with_parent(signals: Iterable[int], started_by: int) -> None:
    """End this worker when the parent terminates it or is gone.

    torch checks the parent only between batches, and its worker can then hang on a full pipe.
    """
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == started_by and parent.is_alive():
        received = signal.sigtimedwait(signals, 0.5)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent.pid):
            break
    os._exit(0)
