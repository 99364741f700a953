"""One pass over something that can only be iterated: follow it, find its place again, and check.

A cursor is a pass's part of the stored record:

- `count`, `has_ended`: how many batches it has given, and whether it was asked for one too many.
- `checksum`, `recent`: one checksum of all those batches, and one each of the latest.
- `memory`: the generators and variables at its start.
- `shortcut`: an earlier `count` and `checksum`, with the `state` and `generators` at that point.
"""

import contextlib
import copy
import zlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ckptio._format.pickles.trial import require_loadable
from ckptio._loader import compat
from ckptio._loader.checksum import digest
from ckptio._loader.generators import Generators, Search, all_states, set_all_states
from ckptio._loader.source import NotRepeatable, Record
from ckptio._loader.tape import Tape
from ckptio._loader.variables import Attributes, Variables

# A stream's own state is taken every so many batches, and the one before the newest is saved.
# Replaying the batches since then shows whether that state is exact.
_INTERVAL = 8
RECENT = 2
START: Record = {"count": 0, "has_ended": False, "checksum": 0, "recent": [], "shortcut": None}


class Stream:
    """Iterates over `target`, one step of the tape at a time."""

    reads_devices = True

    def __init__(self, target: Any, search: Search, variables: Variables) -> None:
        self.target = target
        self.search = search
        self.variables = variables
        self.cursor = START
        self.tape = Tape(Generators())
        self._items: Iterator[Any] = iter(())
        self._newest: Record | None = None
        self.has_state = has_state(target) and not compat.has_unsaved_buffer(search.objects)

    def memory(self) -> Record:
        return {"generators": self.generator_states(), "variables": self.variables.changes()}

    def recall(self, memory: Record | None) -> None:
        if memory:
            self.variables.set(memory["variables"])
            self.set_generator_states(memory["generators"])

    def generator_states(self) -> Record:
        return all_states(self.search)

    def set_generator_states(self, states: Record) -> None:
        set_all_states(self.search, states)

    def start(self) -> None:
        if self.search.awaited:
            self.prepare(self.memory())
        self.cursor = START | {"memory": self.memory()}
        self._newest = None
        self._items = self.tape.run(lambda: self.batches(0))

    def close(self) -> None:
        self._items = iter(())

    def batches(self, count: int) -> Iterator[Any]:
        """Call `iter` on the target, whose own state, if any, is that after `count` batches."""
        return iter(self.target)  # type: ignore[no-any-return]

    def __next__(self) -> Any:
        if self.cursor["has_ended"]:
            raise StopIteration
        try:
            batch = self.tape.run(self._step)
        except StopIteration:
            self.cursor = self.cursor | {"has_ended": True}
            raise
        described = digest(batch, reads_devices=self.reads_devices)
        self.cursor = self.cursor | {
            "count": self.cursor["count"] + 1,
            "checksum": zlib.crc32(described, self.cursor["checksum"]),
            "recent": [*self.cursor["recent"], zlib.crc32(described)][-RECENT:],
        }
        return batch

    def seek(self, saved: Record) -> None:
        """Go to a cursor, by its shortcut or else from the start."""
        first_step = self.tape.step
        if not (saved["shortcut"] and self._arrives_by_shortcut(saved, first_step)):
            self.prepare(saved["memory"])
            self._go_to(saved["memory"], None, first_step)
            if not self._arrives(saved, has_exact_start=not self.tape.has_gap):
                raise NotRepeatable(
                    "The stream was replayed to find its place, and gave other batches than "
                    "before the save. Keep its data unchanged, and give each of its shuffles a "
                    "seed or a generator that lasts: pass seed= to the shuffle of WebDataset or "
                    "of Hugging Face's datasets. " + NotRepeatable.WAY_OUT
                )
        self.cursor = saved | {"recent": self.cursor["recent"]}

    def prepare(self, memory: Record | None) -> None:
        """Recall the memory, also the generators in it that the target has yet to create."""
        self.recall(memory)
        if self.search.awaited:
            before = self._attributes()
            next(self.batches(0), None)
            before.put_back(keeps_new=True)
            self.recall(memory)

    def is_between_samples(self) -> bool:
        """Tell whether the target's own state can be that of a pass which goes on."""
        return True

    def _attributes(self) -> Attributes:
        objects = self.search.objects.values()
        streams = [each for each in objects if IterableDataset in type(each).__mro__]
        return Attributes([self.target, *streams])

    def load_state(self, state: Any) -> None:
        self.target.load_state_dict(copy.deepcopy(state))

    def _arrives_by_shortcut(self, saved: Record, first_step: int) -> bool:
        memory = saved["memory"]
        shortcut = saved["shortcut"]
        if memory:  # The pass may have created generators.
            memory = memory | {"generators": shortcut["generators"] | memory["generators"]}
        before = self._attributes()
        with contextlib.suppress(Exception):  # The replay needs nothing of the target's state.
            self.prepare(memory)
            self._go_to(memory, shortcut, first_step)
            if self._arrives(saved, has_exact_start=shortcut["checksum"] is not None):
                compat.forget_loaded_state(self.search.objects)
                return True
        self.close()
        before.put_back()  # No call undoes `load_state_dict`.
        return False

    def _go_to(self, memory: Record | None, shortcut: Record | None, first_step: int) -> None:
        origin = shortcut or START

        def begin() -> Iterator[Any]:
            self.recall(memory)
            if shortcut:
                self.load_state(shortcut["state"])
            batches = self.batches(origin["count"])
            if shortcut and shortcut["generators"]:
                self.set_generator_states(shortcut["generators"])
            return batches

        self.tape.step = first_step
        self._items = self.tape.run(begin)
        self.tape.step += origin["count"]
        self.cursor = START | {"count": origin["count"], "checksum": origin["checksum"] or 0}
        self.cursor["shortcut"] = self._newest = shortcut

    def _arrives(self, saved: Record, *, has_exact_start: bool) -> bool:
        """Advance to `saved`, and tell whether the batches were the saved ones."""
        with contextlib.suppress(StopIteration):
            while self.cursor["count"] < saved["count"] + saved["has_ended"]:
                next(self)
        check = "checksum" if has_exact_start else "recent"
        is_same = saved[check] in (None, self.cursor[check])
        return is_same and self.cursor["count"] == saved["count"]

    def _step(self) -> Any:
        count = self.cursor["count"]
        is_due = count % (_INTERVAL * self.search.interval) == 1
        is_new = count > (self._newest or START)["count"]
        if self.has_state and is_due and is_new and self.is_between_samples():
            self._take_shortcut()
        return next(self._items)

    def _take_shortcut(self) -> None:
        try:
            state = copy.deepcopy(self.target.state_dict())
            require_loadable({"state": state})
        except Exception:  # It takes arguments, as litdata's does, or a checkpoint can't hold it.
            self.has_state = False
            return
        newest = {name: self.cursor[name] for name in ("count", "checksum")}
        newest |= {"state": state, "generators": self.generator_states()}
        self.cursor = self.cursor | {"shortcut": self._newest or newest}
        self._newest = newest


def has_state(target: object) -> bool:
    return hasattr(target, "state_dict") and hasattr(target, "load_state_dict")
