"""Let an iterator in the main process draw the same random numbers when it is run again."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ckptio._loader.generators import Generators, State

T = TypeVar("T")

# How many states of one generator are kept from the first steps, and from the latest.
_FIRST = 64
_LATEST = 960


class Tape:
    """Notes a generator's state when a step draws from it after other code has.

    So a generator that the training loop leaves alone has one entry. Steps that are on a saved
    tape find their generators as they found them then.
    """

    def __init__(self, generators: Generators, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {"steps": 0, "entries": {}, "left": {}, "has_gap": False}
        self.generators = generators
        self.step = 0
        self.has_gap: bool = saved["has_gap"]
        self._steps: int = saved["steps"]
        self._entries = {name: list(entries) for name, entries in saved["entries"].items()}
        self._left: dict[str, State] = dict(saved["left"])
        self._saved_by_step = collections.defaultdict[int, dict[str, State]](dict)
        for name, entries in self._entries.items():
            for step, state in entries:
                self._saved_by_step[step][name] = state

    def run(self, action: Callable[[], T]) -> T:
        """Do the next step."""
        step = self.step
        self.step += 1
        if step < self._steps:
            if step in self._saved_by_step:
                self.generators.set_states(self._saved_by_step[step])
            return action()
        before = self.generators.states()
        try:
            return action()
        finally:
            self._steps = self.step
            for name, state in self.generators.states().items():
                if state != before[name]:
                    self._note(name, step, before[name])
                    self._left[name] = state

    def skip(self, items: Iterator[Any], count: int) -> None:
        """Drop so many items, one in each step. Raise `StopIteration` if there are fewer."""
        for _ in range(count):
            self.run(items.__next__)

    def watch_only(self, generators: Generators) -> None:
        self.generators = generators
        self._entries = {name: each for name, each in self._entries.items() if name in generators}

    def record(self) -> dict[str, Any] | None:
        entries = {name: list(entries) for name, entries in self._entries.items()}
        left = dict(self._left)
        return {"steps": self._steps, "entries": entries, "left": left, "has_gap": self.has_gap}

    def _note(self, name: str, step: int, state: State) -> None:
        if state == self._left.get(name):
            return
        entries = self._entries.setdefault(name, [])
        entries.append((step, state))
        if len(entries) > _FIRST + _LATEST:
            del entries[_FIRST]
            self.has_gap = True
