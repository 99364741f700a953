"""Report how far a transfer has come: to a callback, or as a bar."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from ckptio._base.errors import printable

ProgressOption: TypeAlias = bool | Callable[[int, int | None], object] | None

_QUIET_SECONDS = 2.0


class Progress:
    """Counts bytes, from any thread. By default a bar shows on a terminal once work is long."""

    def __init__(self, option: ProgressOption, name: object) -> None:
        if not (option is None or isinstance(option, bool) or callable(option)):
            raise TypeError(f"progress must be None, a bool or a function, got {option!r}.")
        self._callback = option if callable(option) else None
        wants_bar = option is True or (option is None and _on_a_terminal())
        self._bar_from = time.monotonic() + (0 if option else _QUIET_SECONDS) if wants_bar else None
        self._name = name
        self._bar: Any = None
        self._lock = threading.Lock()
        self._done = 0
        self._total: int | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def begin(self, total: int | None) -> None:
        self._done = 0
        self._total = total

    def finish(self) -> None:
        """Stop reporting. Once a download is counted, reading its local copy must not be."""
        self._callback = None
        self._bar_from = None

    def advance(self, nbytes: int) -> None:
        if self._callback is None and self._bar_from is None:
            return
        with self._lock:
            self._done += nbytes
            if self._callback is not None:
                self._callback(self._done, self._total)
            elif self._bar_from is not None and time.monotonic() >= self._bar_from:
                self._draw()

    def _draw(self) -> None:
        if self._bar is None:
            from tqdm import tqdm

            title = printable(str(self._name))[-40:]
            self._bar = tqdm(
                desc=title, total=self._total, initial=self._done, unit="B", unit_scale=True
            )
        self._bar.total = self._total
        self._bar.update(self._done - self._bar.n)


SILENT = Progress(False, "")  # It reports nothing, so all threads can share it.


def _on_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It may be None, a logger's stand-in, or closed.
        return False
