"""Turn signals into a flag that a training loop can ask for."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

from ckptio._base import shielding


class StopFlag:
    """Is set by any of the given signals, from now until `close`."""

    def __init__(self, numbers: int | Iterable[int]) -> None:
        wanted = catchable(numbers)
        if wanted and threading.current_thread() is not threading.main_thread():
            raise ValueError("stop_signals needs the main thread, where Python handles signals.")
        self.is_set = False
        self.is_listening = bool(wanted)
        self._pid = os.getpid()
        self._replaced: dict[int, Any] = {n: signal.signal(n, self._handle) for n in wanted}
        if wanted:
            shielding.shield_all_loaders(self)

    def close(self) -> None:
        shielding.stop_shielding(self)
        while self._replaced:
            number, handler = self._replaced.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid and number == signal.SIGTERM:
            # A forked child inherits the handler, yet must still die of `Process.terminate()`.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        self.is_set = True


def catchable(numbers: int | Iterable[int]) -> frozenset[int]:
    """Return the signals of a `stop_signals` argument, or raise if one can't be caught."""
    return frozenset(map(_checked, [numbers] if isinstance(numbers, (int, str)) else numbers))


def _checked(number: Any) -> int:
    if number not in signal.valid_signals() or getattr(signal, "SIGKILL", None) == number:
        raise ValueError(
            f"stop_signals takes signals that can be caught, as signal.SIGTERM; got {number!r}."
        )
    return int(number)
