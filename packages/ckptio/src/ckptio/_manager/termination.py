"""What SIGTERM does if the program has no handler: it waits for a save, and then ends the process.

Python runs a handler only between the main thread's instructions, and a loop may hang in native
code. So a thread keeps the deadline. It learns of the signal through `signal.set_wakeup_fd`.
"""

import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
import weakref
from collections.abc import Iterator

from ckptio._base import shielding
from ckptio._io import jobs

DEADLINE_SECONDS = 24.0  # Kubernetes and SLURM send SIGKILL after 30.
_POLL_SECONDS = 0.01
_SIGNAL = bytes([signal.SIGTERM])


class Termination:
    """One manager's say in when the process ends.

    Attributes:
        expects_save: Whether its loop asks `should_save`, and so will save after the signal.
    """

    def __init__(self) -> None:
        self.expects_save = False
        self._saves_under_way = 0

    @property
    def is_requested(self) -> bool:
        return any(each.has_signal for each in _listeners)

    @property
    def is_ready(self) -> bool:
        return not (self.expects_save or self._saves_under_way)

    def listen(self) -> None:
        """Take SIGTERM, if it has no handler and this thread can set one."""
        if self in _managers:
            return
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and _is_main():
            for listener in list(_listeners):  # The program has put the default back.
                listener.stop()
            _Listener().start()
        _managers.add(self)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self.listen()
        before = self._saves_under_way
        try:
            self._saves_under_way = before + 1
            yield
        finally:
            self._saves_under_way = before

    def end_process(self) -> None:
        """This manager's last save is durable. Return only if another one has yet to save."""
        self.expects_save = False
        for listener in _listeners:
            listener.request()
            if all(each.is_ready for each in _managers):
                listener.wait()

    def close(self) -> None:
        _managers.discard(self)
        if self.is_requested:
            self.end_process()
        for listener in list(_listeners) if not _managers and _is_main() else ():
            listener.stop()
            listener.wait()  # It may have just got the signal.


class _Listener:
    """The process's handler, and the thread that ends the process."""

    def __init__(self) -> None:
        self.has_signal = False
        self._pid = os.getpid()
        self._is_stopped = False
        self._has_wakeups = False
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._thread = threading.Thread(target=self._watch, name="ckptio-sigterm", daemon=True)

    def start(self) -> None:
        _listeners.append(self)
        self._thread.start()
        other = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._has_wakeups = other == -1
        if not self._has_wakeups:  # An event loop has them.
            signal.set_wakeup_fd(other)
        signal.signal(signal.SIGTERM, self._handle)
        shielding.shield_all_loaders(self)

    def stop(self) -> None:
        self._is_stopped = signal.getsignal(signal.SIGTERM) == self._handle
        if self._is_stopped:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._has_wakeups and (other := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(other)
        shielding.stop_shielding(self)
        if os.getpid() != self._pid:
            self._reader.close()
        else:  # Unlike closing, it reaches the thread even if a child has a copy of the socket.
            with contextlib.suppress(OSError):
                self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()
        _listeners.clear()

    def request(self) -> None:
        """Act as on the signal, which may have come to another rank only."""
        if not self.has_signal and signal.getsignal(signal.SIGTERM) == self._handle:
            self.has_signal = True
            self._writer.send(b"\0")

    def wait(self) -> None:
        if self._thread.is_alive() and (self.has_signal or not _listeners):
            self._thread.join()

    def _handle(self, number: int, frame: object) -> None:
        if signal.getsignal(signal.SIGTERM) != self._handle:
            return  # The program's own handler has called the one that it replaced.
        if os.getpid() != self._pid or self not in _listeners:
            _die()
        self.has_signal = True
        # Tell the thread of this signal again, or for the first time if it gets no wakeups.
        self._writer.send(b"\0" if self._has_wakeups else _SIGNAL)

    def _watch(self) -> None:
        count = 0
        with self._reader:
            while not self.has_signal:
                received = self._reader.recv(256)
                if not received:
                    return
                if self._is_stopped or signal.getsignal(signal.SIGTERM) == self._handle:
                    count += received.count(_SIGNAL)
                self.has_signal |= count > 0
            # torchrun passes on a signal that the process may have got already, and has a deadline.
            is_patient = "TORCHELASTIC_RUN_ID" in os.environ
            if not is_patient:
                _restore_default()  # So a second signal ends the process, whatever its threads do.
            self._reader.setblocking(False)
            deadline = time.monotonic() + DEADLINE_SECONDS
            while (is_patient or count < 2) and time.monotonic() < deadline and not _is_all_saved():
                time.sleep(_POLL_SECONDS)
                with contextlib.suppress(BlockingIOError):
                    count += self._reader.recv(256).count(_SIGNAL)
        _die()


_listeners: list[_Listener] = []  # At most one.
_managers: weakref.WeakSet[Termination] = weakref.WeakSet()


def _is_all_saved() -> bool:
    with contextlib.suppress(RuntimeError):  # The main thread has just added a manager.
        return all(each.is_ready for each in _managers) and jobs.are_all_done()
    return False


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore_default() -> None:
    """Unlike `signal.signal`, this works on any thread."""
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)


def _die() -> None:
    _restore_default()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)
    os._exit(128 + signal.SIGTERM)  # A container's first process ignores the default action.


def _forget_in_child() -> None:
    _managers.clear()
    for listener in list(_listeners):
        listener.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
