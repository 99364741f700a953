"""The interface to a loader of any kind: start a loop, record it, and run it again."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ckptio._loader.generators import Generators, Search

# Plain data that is part of the stored format. A value in it is replaced, and never changed.
Record = dict[str, Any]


def place(epoch: int, position: int = 0, offset: int = 0) -> Record:
    """Return the least record of a loop. It resumes with new random numbers, and unchecked.

    Args:
        epoch: How many epochs came before.
        position: How many batches were handed out, since `offset`.
        offset: How many samples of the epoch were handed out with another number of ranks.
    """
    return {"epoch": epoch, "position": position, "offset": offset}


class Loop(abc.ABC):
    """What one `iter` of the bare loader gives."""

    def __init__(self, record: Record) -> None:
        self.epoch: int = record["epoch"]
        self.offset: int = record["offset"]
        self.position = 0

    @abc.abstractmethod
    def __next__(self) -> Any: ...

    def record(self) -> Record:
        """Return what `Source.resume` needs to go on from here."""
        return place(self.epoch, self.position, self.offset)

    @abc.abstractmethod
    def release(self) -> None:
        """Let go of what the bare loader's iterator frees when it is dropped."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Give the source what later loops depend on. It is called once, before the next starts."""


class Source(abc.ABC):
    """A loader, and what it carries from one loop to the next.

    Attributes:
        searches: Where loading finds generators in the main process.
        history: The earlier loops that a new process must run again, for what they have changed.
    """

    def __init__(self) -> None:
        self.searches: dict[str, Search] = {}
        self.history: list[Record] = []
        self._is_behind = False

    @property
    def allows_overlap(self) -> bool:
        """Whether a loop can go on after another has started."""
        return False

    def start(self, epoch: int) -> Loop:
        """Start a loop, with the draws that `iter` of the bare loader makes."""
        self._catch_up()
        return self._open(place(epoch), is_resumed=False)

    def resume(self, record: Record) -> Loop:
        """Bring a loop to where it was recorded, and leave every generator as it is now."""
        if self._needs_history(record):
            self._catch_up()
        self._is_behind = False
        with self._preserved():
            loop = self._open(record, is_resumed=True)
            with contextlib.suppress(StopIteration):
                while loop.position < record["position"]:
                    next(loop)
        return loop

    def pass_over(self, record: Record) -> None:
        """Finish a recorded loop that won't be resumed. It need not be repeatable."""
        with contextlib.suppress(NotRepeatable):
            self._pass_over(record)

    def return_to(self, epoch: int) -> None:
        """Undo the `set_epoch` of a loop that has overlapped with one over this epoch."""
        raise NotImplementedError

    def earlier_look(self) -> list[Any]:
        """Return the batch of a look in the history, if a new look could not be undone."""
        return []

    def state(self) -> Record:
        return {"history": list(self.history), "generators": self._generator_states()}

    def load(self, state: Record) -> None:
        """Go back to a state. What it lacks is as in a new source, or stays as it is."""
        self.history = list(state.get("history", ()))
        self._is_behind = bool(self.history)
        generators = state.get("generators", {})
        Generators.globals().set_states(generators.get("global", {}))
        for name in generators.keys() & self.searches.keys():
            self.searches[name].go_back(generators[name])

    @abc.abstractmethod
    def _open(self, record: Record, *, is_resumed: bool) -> Loop: ...

    @abc.abstractmethod
    def _pass_over(self, record: Record) -> None: ...

    def _needs_history(self, record: Record) -> bool:
        return True

    def _repeat(self, record: Record) -> None:
        """Run a loop of the history again, which also puts it back into the history."""
        self._open(record, is_resumed=True).finish()

    def _catch_up(self) -> None:
        if self._is_behind:
            history, self.history = self.history, []
            self._is_behind = False
            with self._preserved():
                for record in history:
                    self._repeat(record)

    def _generator_states(self) -> Record:
        states = {name: search.states() for name, search in self.searches.items()}
        return states | {"global": Generators.globals().states()}

    def _searches_to_preserve(self) -> Iterable[Search]:
        return self.searches.values()

    @contextlib.contextmanager
    def _preserved(self) -> Iterator[None]:
        states = [(search, search.states()) for search in self._searches_to_preserve()]
        try:
            with Generators.of_device().with_globals().preserved():
                yield
        finally:
            for search, saved in states:
                search.set_states(saved)


class NotRepeatable(ValueError):  # noqa: N818
    """A loop that was run again gave something else than its record says."""

    WAY_OUT = "Or set `loader.epoch += 1` after the restore, to drop the rest of this epoch."
