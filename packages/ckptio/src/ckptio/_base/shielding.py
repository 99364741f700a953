"""Have DataLoader workers survive a stop signal, and end with their parent.

A scheduler signals every process of a job. The training loop needs its workers until it has saved,
so they block the signals that it handles. They still obey the parent's own `terminate()`.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ckptio._base import torch_compat

_CAN_TELL_SENDER = hasattr(signal, "sigtimedwait")  # Not on macOS or Windows.
_STOP_SIGNALS = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"

_listeners: set[object] = set()


def handled_signals() -> frozenset[int]:
    """Return the signals that would end a worker, and that this process has a handler for."""
    numbers = [getattr(signal, name) for name in _STOP_SIGNALS] if _CAN_TELL_SENDER else []
    handlers = {number: signal.getsignal(number) for number in numbers}
    return frozenset(
        number
        for number, handler in handlers.items()
        if callable(handler) and handler != signal.default_int_handler
    )


@contextlib.contextmanager
def starting_workers(signals: Collection[int], context: Any) -> Iterator[None]:
    """Block the signals. A worker inherits that, so it is safe even while it imports torch."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        # Under spawn the first lock starts Python's resource tracker, which clears the mask.
        context.Lock()
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class WorkerInit:
    """A `worker_init_fn` for workers that have `signals` blocked. It goes on to call `then`."""

    def __init__(self, signals: Collection[int], then: Callable[[int], object] | None) -> None:
        self._signals = signals
        self._then = then

    def __call__(self, worker: int) -> None:
        if _CAN_TELL_SENDER:
            arguments = self._signals, os.getppid()
            threading.Thread(target=_end_with_parent, args=arguments, daemon=True).start()
        if self._then is not None:
            self._then(worker)


def shield_all_loaders(listener: object) -> None:
    """Shield the workers that any DataLoader starts from now on, such as a validation loader's."""
    _listeners.add(listener)
    for cls in DataLoader, *DataLoader.__subclasses__():
        start = vars(cls).get(torch_compat.START_WORKERS)
        if start is not None and not hasattr(start, "unshielded"):
            setattr(cls, torch_compat.START_WORKERS, _shielded(start))


def stop_shielding(listener: object) -> None:
    _listeners.discard(listener)
    for cls in () if _listeners else (DataLoader, *DataLoader.__subclasses__()):
        start = getattr(vars(cls).get(torch_compat.START_WORKERS), "unshielded", None)
        if start is not None:
            setattr(cls, torch_compat.START_WORKERS, start)


def _shielded(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(start)
    def start_shielded(loader: Any) -> Any:
        init = loader.worker_init_fn
        signals = handled_signals() if loader.num_workers else ()
        if not signals or isinstance(init, WorkerInit):
            return start(loader)
        context = loader.multiprocessing_context or multiprocessing.get_context()
        if context.get_start_method() == "forkserver":  # All its later children would be blocked.
            return start(loader)
        loader.worker_init_fn = WorkerInit(signals, init)
        try:
            with starting_workers(signals, context):
                return start(loader)
        finally:
            loader.worker_init_fn = init

    vars(start_shielded)["unshielded"] = start
    return start_shielded


def _end_with_parent(signals: Collection[int], started_by: int) -> None:
    """End this worker when the parent terminates it or is gone.

    torch checks the parent only between batches, and its worker can then hang on a full pipe.
    """
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == started_by and parent.is_alive():
        received = signal.sigtimedwait(signals, 0.5)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent.pid):
            break
    os._exit(0)
