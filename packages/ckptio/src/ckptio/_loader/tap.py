"""Stand in for a DataLoader inside another loader, so that its workers are recorded too."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from ckptio._loader import compat
from ckptio._loader.direct import Direct
from ckptio._loader.source import Loop, Record


class Tap:
    """While it is attached, `iter` of the DataLoader gives a loop of its source.

    Attributes:
        epoch: The epoch of the outer loop.
        opened: How often the outer loop has called `iter`.
        is_threaded: Whether batches are fetched by another thread than the one that attached it.
        before_fetch: Called with the loop's position.
    """

    def __init__(self, source: Direct) -> None:
        self.source = source
        self.epoch = 0
        self.opened = 0
        self.is_threaded = False
        self.before_fetch: Callable[[int], None] | None = None
        self.loop: Loop | None = None
        self.lock = threading.RLock()
        self._saved: Record | None = None  # A loaded loop, which has not been opened.
        self._goes_on = False
        self._thread = 0

    def attach(self, epoch: int) -> None:
        self.epoch = epoch
        self.opened = 0
        self._thread = threading.get_ident()
        compat.divert(self.source.loader, self)

    def detach(self) -> None:
        self.before_fetch = None
        compat.undivert(self.source.loader)

    def state(self) -> Record:
        with self.lock:
            loop = self._saved if self.loop is None else self.loop.record()
            return {"source": self.source.state(), "loop": loop}

    def load(self, state: Record, *, goes_on: bool = False) -> None:
        """Go back to a state. The next `iter` `goes_on` with its loop, or starts the one after."""
        with self.lock:
            self.source.load(state["source"])
            self.loop = None
            self._saved = state["loop"]
            self._goes_on = goes_on

    def finish(self) -> None:
        with self.lock:
            if self.loop is not None:
                self.loop.finish()
            elif self._saved is not None:
                self.source.pass_over(self._saved)
            self.loop = None
            self._saved = None

    def open(self) -> Loop:
        with self.lock:
            if self._goes_on and self._saved is not None:
                self.loop = self.source.resume(self._saved)
            else:
                self.finish()
                self.loop = self.source.start(self.epoch)
            self._saved = None
            self._goes_on = False
            self.opened += 1
            return self.loop

    def fetch(self, loop: Loop) -> Any:
        with self.lock:
            self.is_threaded |= threading.get_ident() != self._thread
            compat.forget_iterator(self.source.loader)  # So only the outer loader can hold one.
            if self.before_fetch is not None and self.opened == 1:
                self.before_fetch(loop.position)
            try:
                return next(loop)
            except StopIteration:
                loop.release()
                raise

    def __call__(self) -> "TappedBatches":
        return TappedBatches(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of the DataLoader, become the method that this stands in for."""
        return functools.partial, (DataLoader._get_iterator, self.source.loader)


class TappedBatches:
    """What the outer loader gets in place of torch's iterator."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._loop = tap.open()

    def _reset(self, loader: object) -> None:
        self._loop = self._tap.open()

    def __iter__(self) -> "TappedBatches":
        return self

    def __next__(self) -> Any:
        return self._tap.fetch(self._loop)

    def __len__(self) -> int:
        return len(self._tap.source.loader)

    def __del__(self) -> None:
        if "_loop" in vars(self):
            self._loop.release()
