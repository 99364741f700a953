"""The interface to a loader of any kind: start a loop, record it, and run it again."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ckptio._loader.generators import Generators, Search
from ckptio._loader.numbering import Numbering
from ckptio._loader.variables import Variables

# Plain data that is part of the stored format. A value in it is replaced, and never changed.
Record = dict[str, Any]


def place(epoch: int, position: int = 0, offset: int = 0) -> Record:
    """Return the least record of a loop. It resumes with new random numbers, and unchecked.

    Args:
        epoch: How many epochs came before.
        position: How many batches were handed out, since `offset`.
        offset: How many samples of the epoch were handed out with other batches or ranks.
    """
    return {"epoch": epoch, "position": position, "offset": offset}


def told_in(record: Record) -> int:
    """Return the number that `set_epoch` gets in this loop."""
    return int(record["told"] if "told" in record else record["epoch"])


class Loop(abc.ABC):
    """What one `iter` of the bare loader gives."""

    def __init__(self, record: Record) -> None:
        self.epoch: int = record["epoch"]
        self.offset: int = record["offset"]
        self.told = told_in(record)
        self.position = 0

    @abc.abstractmethod
    def __next__(self) -> Any: ...

    def record(self) -> Record:
        """Return what `Source.resume` needs to go on from here."""
        return place(self.epoch, self.position, self.offset) | {"told": self.told}

    def is_exposed(self) -> bool:
        """Tell whether a signal has got a handler since its workers began, and would end them."""
        return False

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
        variables: What a stream in the main process carries from one pass to the next.
        history: The earlier loops that a new process must run again, for what they have changed.
    """

    def __init__(self) -> None:
        self.searches: dict[str, Search] = {}
        self.history: list[Record] = []
        self._is_behind = False
        self._repeated = 0  # How many loops of the history this process has run anyway.
        self._numbering = Numbering()
        self.variables = Variables({})
        self._knows_variables = True  # If not, only a replay can bring them to their values.

    @property
    def allows_overlap(self) -> bool:
        """Whether a loop can go on after another has started."""
        return False

    def start(self, epoch: int) -> Loop:
        """Start a loop, with the draws that `iter` of the bare loader makes."""
        with self._numbered(place(epoch)) as record:
            self._catch_up()
            self._knows_variables = True
            return self._open(record, is_resumed=False)

    def resume(self, record: Record) -> Loop:
        """Bring a loop to where it was recorded, and leave every generator as it is now."""
        self._knows_variables &= "tape" in record
        with self._numbered(record) as numbered, self._preserved():
            if self._needs_history(record):
                self._catch_up()
            self._is_behind = False
            loop = self._open(numbered, is_resumed=True)
            with contextlib.suppress(StopIteration):
                while loop.position < record["position"]:
                    next(loop)
        self._knows_variables = True
        return loop

    def pass_over(self, record: Record) -> None:
        """Finish a recorded loop that won't be resumed. It need not be repeatable."""
        with contextlib.suppress(NotRepeatable):
            self._pass_over(record)
        self._numbering.see(self._epoch_takers())

    def renumber(self) -> None:
        """Have `set_epoch` get the loader's epoch, which the script has just set."""
        self._numbering.shift = 0
        self._numbering.see(self._epoch_takers())

    def return_to(self, epoch: int) -> None:
        """Undo the `set_epoch` of a loop that has overlapped with one over this epoch."""
        takers = self._epoch_takers()
        with self._preserved():
            for taker in takers:
                taker.set_epoch(epoch)
        self._numbering.see(takers)

    def earlier_look(self) -> list[Any]:
        """Return the batch of a look in the history, if a new look could not be undone."""
        return []

    def state(self) -> Record:
        return {
            "history": list(self.history),
            "generators": self._generator_states(),
            "variables": self.variables.changes() if self._knows_variables else None,
            "shift": self._numbering.shift,
        }

    def load(self, state: Record) -> None:
        """Go back to a state. What it lacks is as in a new source, or stays as it is."""
        self.history = list(state.get("history", ()))
        self._is_behind = bool(self.history)
        self._knows_variables = state.get("variables") is not None
        self.variables.set(state.get("variables") or {})
        self.renumber()
        self._numbering.shift = state.get("shift", 0)
        generators = state.get("generators", {})
        Generators.globals().set_states(generators.get("global", {}))
        for name in generators.keys() & self.searches.keys():
            self.searches[name].go_back(generators[name])

    @abc.abstractmethod
    def _open(self, record: Record, *, is_resumed: bool) -> Loop: ...

    @abc.abstractmethod
    def _pass_over(self, record: Record) -> None: ...

    @abc.abstractmethod
    def _epoch_takers(self) -> list[Any]:
        """Return the samplers and datasets on which the script may call `set_epoch` too."""

    @contextlib.contextmanager
    def _numbered(self, record: Record) -> Iterator[Record]:
        takers = self._epoch_takers()
        try:
            yield {"told": self._numbering.number(record["epoch"], takers)} | record
        finally:
            self._numbering.see(takers)

    def _needs_history(self, record: Record) -> bool:
        return True

    def _repeat(self, record: Record) -> None:
        """Run a loop of the history again, which also puts it back into the history."""
        self._open(record, is_resumed=True).finish()

    def _catch_up(self) -> None:
        if self._is_behind:
            history = self.history[self._repeated :]
            self.history = self.history[: self._repeated]
            self._is_behind = False
            self._repeated = 0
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
        variables = self.variables.changes() if self._knows_variables else None
        try:
            with Generators.of_device().with_globals().preserved():
                yield
        finally:
            for search, saved in states:
                search.set_states(saved)
            if variables is not None:
                self.variables.set(variables)


class NotRepeatable(ValueError):  # noqa: N818
    """A loop that was run again gave something else than its record says."""

    WAY_OUT = "Or set `loader.epoch += 1` after the restore, to drop the rest of this epoch."
