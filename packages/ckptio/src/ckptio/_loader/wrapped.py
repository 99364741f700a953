"""Any other loader. It is one stream, with a tap on each DataLoader that is found inside it."""

import collections
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ckptio._loader import compat, layout
from ckptio._loader.direct import Direct
from ckptio._loader.generators import Generators, Search
from ckptio._loader.prepared import prepared
from ckptio._loader.source import Loop, Record, Source, place
from ckptio._loader.stream import RECENT, START, Stream
from ckptio._loader.tap import Tap, TappedBatches
from ckptio._loader.tape import Tape
from ckptio._loader.variables import Variables

_MOST_MARKS = 64  # A loader that is further ahead of its DataLoader than this is replayed.


class Wrapped(Source):
    """Its history has the loops since the loader made an iterator that it still holds.

    Attributes:
        passes_on: Whether it gives one batch for each of a single DataLoader's. Then a resume can
            skip in that DataLoader, to a few batches before the saved one.
    """

    def __init__(self, loader: Any, source_of: Callable[[DataLoader[Any]], Direct]) -> None:
        super().__init__()
        self.loader = loader
        self.search = Search(loader)
        self.search.find()
        inside = [
            each
            for path, each in self.search.objects.items()
            if ".class" not in path and compat.loads_as_torch_does(each)
        ]
        self.taps = [Tap(source_of(each)) for each in inside]
        for tap in self.taps:
            tap.source.calls_set_epoch = False
        parts = "dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn", "generator"
        self.search.skip = [getattr(each, name) for each in inside for name in parts]
        self.search.find()
        self.searches = {"loader": self.search}
        self._look: list[Any] = []
        self.variables = Variables(self.search.objects)
        is_simple = len(inside) == 1 and not self.held_iterators()
        self.passes_on = is_simple and _passes_on(loader, inside[0])

    def state(self) -> Record:
        return super().state() | {
            "taps": [tap.state() for tap in self.taps],
            "threaded": [tap.is_threaded for tap in self.taps],
        }

    def load(self, state: Record) -> None:
        saved = state.get("taps") or [{"source": {}, "loop": None}] * len(self.taps)
        for tap, each in zip(self.taps, saved, strict=False):
            tap.load(each)
        for tap, is_threaded in zip(self.taps, state.get("threaded", ()), strict=False):
            tap.is_threaded = is_threaded
        # The iterator can't go back to before a look that the script has made again.
        pairs = zip(self.history, state.get("history", ()), strict=False)
        if not self._is_behind:
            self._repeated = sum(_is_look(own) and _is_look(other) for own, other in pairs)
        super().load(state)

    def earlier_look(self) -> list[Any]:
        if any(map(_is_look, self.history)):
            self._catch_up()
            self._numbering.see(self._epoch_takers())
        return self._look

    def set_epoch(self, epoch: int) -> None:
        for taker in self._epoch_takers():
            taker.set_epoch(epoch)

    def watched(self) -> Generators:
        """Return the generators that a step may share with the training loop."""
        found = Generators(self.search.current().nearest() | Generators.of_device())
        for name, search in self._searches_of_taps().items():
            found |= search.current().nearest().under(name)
        return found.with_globals()

    def held_iterators(self) -> list[object]:
        """Return the iterators that the loader holds, and that may have more to give."""
        self.search.find()
        kinds = compat.TorchIterator, TappedBatches, types.GeneratorType
        held = [each for each in self.search.objects.values() if issubclass(type(each), kinds)]
        return [each for each in held if getattr(each, "gi_frame", True) is not None]

    def remember(self, record: Record) -> None:
        if record["holds_iterator"]:
            self.history.append(record)
        else:
            self.history = [record] if self._has_own_state(record) else []

    def forget_earlier_iterators(self) -> None:
        self.history = list(filter(self._has_own_state, self.history[-1:]))

    def _epoch_takers(self) -> list[Any]:
        targets = [*(tap.source.loader for tap in self.taps), self.loader]
        takers = {id(each): each for target in targets for each in layout.epoch_takers(target)}
        return list(takers.values())

    def _has_own_state(self, record: Record) -> bool:
        """Tell whether the loader may carry a state over from this loop, as a `Streamed` can."""
        return bool(record["cursor"]["shortcut"]) and not self.taps

    def _searches_of_taps(self) -> dict[str, Search]:
        """Leave out those of a thread, which draws from them at its own pace."""
        return {
            f"{number} {name}": search
            for number, tap in enumerate(self.taps)
            if not tap.is_threaded
            for name, search in tap.source.searches.items()
        }

    def _searches_to_preserve(self) -> list[Search]:
        return [self.search, *self._searches_of_taps().values()]

    def _open(self, record: Record, *, is_resumed: bool) -> Loop:
        return _Loop(self, record, is_resumed=is_resumed)

    def _repeat(self, record: Record) -> None:
        if not _is_look(record):
            super()._repeat(record)
            return
        start = START | {"memory": record["cursor"]["memory"]}
        loop = self._open(record | {"cursor": start}, is_resumed=True)
        self._look = [next(loop)]
        loop.finish()

    def _needs_history(self, record: Record) -> bool:
        return not record.get("cursor", START)["shortcut"] or record["is_continued"]

    def _pass_over(self, record: Record) -> None:
        if "cursor" in record:
            self.remember(record)
            self._is_behind = True


class _Loop(Loop):
    def __init__(self, source: Wrapped, record: Record, *, is_resumed: bool) -> None:
        super().__init__(record)
        self._source = source
        self._workers = [tap.source.loader.num_workers for tap in source.taps]
        self._held_before = source.held_iterators()
        self._is_continued: bool = record.get("is_continued", bool(self._held_before))
        self._holds_iterator = bool(record.get("holds_iterator", self._is_continued))
        self._lead: int = record.get("lead", 0)  # How far the DataLoader has been ahead.
        self._marks: collections.deque[Record] = collections.deque(maxlen=_MOST_MARKS)
        cursor = record.get("cursor")
        if is_resumed and source.passes_on and record.get("workers") != self._workers:
            cursor = self._unchecked_cursor(record)
            record = place(self.epoch)
        keeps_taps = self._is_continued and bool(source.history)
        stream = _Stream(source, keeps_taps=keeps_taps)
        self._stream = stream
        stream.tape = Tape(source.watched(), record.get("tape"))
        stream.tape.run(lambda: source.set_epoch(self.told))
        for tap in source.taps:
            tap.attach(self.told)
            tap.before_fetch = self._mark if source.passes_on else None
        try:
            if cursor is None:
                stream.start()
            else:
                stream.seek(cursor)
        except BaseException:
            self.release()
            raise
        self.position = stream.cursor["count"]
        if self.position:
            self._held_before = []
            stream.tape.watch_only(source.watched())

    def __next__(self) -> Any:
        try:
            batch = next(self._stream)
        except RuntimeError as error:
            # A generator that counts up to its length has not counted the batches that it skipped.
            is_at_end = self.position == layout.length(self._source.loader)
            if is_at_end and isinstance(error.__cause__, StopIteration):
                raise StopIteration from None
            raise
        self.position += 1
        if self.position == 1:
            self._see_how_it_loads()
        return batch

    def record(self) -> Record:
        cursor = self._stream.cursor
        if mark := self._latest_mark():
            cursor = cursor | {"shortcut": mark}
        return super().record() | {
            "cursor": cursor,
            "tape": self._stream.tape.record(),
            "workers": self._workers,
            "lead": self._lead,
            "is_continued": self._is_continued,
            "holds_iterator": self._holds_iterator,
        }

    def release(self) -> None:
        self._stream.close()
        for tap in self._source.taps:
            tap.detach()

    def finish(self) -> None:
        self.release()
        record = self.record()
        if not any(isinstance(each, TappedBatches) for each in self._source.held_iterators()):
            for tap in self._source.taps:
                tap.finish()
        self._source.remember(record)

    def _see_how_it_loads(self) -> None:
        held = {id(each) for each in self._source.held_iterators()}
        self._holds_iterator = bool(held)
        self._is_continued = any(id(each) in held for each in self._held_before)
        self._held_before = []
        if not self._is_continued:
            self._source.forget_earlier_iterators()
        self._stream.tape.watch_only(self._source.watched())

    def _mark(self, position: int) -> None:
        (tap,) = self._source.taps
        self._lead = max(self._lead, position - self._stream.cursor["count"])
        if position and position % tap.source.search.interval == 0:
            mark = {"count": position, "checksum": None, "state": tap.state()}
            self._marks.append(mark | {"generators": self._stream.generator_states()})

    def _latest_mark(self) -> Record | None:
        """Return one from which the recent batches come out right, though the first ones may not.

        A prefetcher loads those all at once, with no training step between them.
        """
        tap = self._source.taps[0] if self._marks else None
        if tap is None or tap.opened != 1 or self._is_continued:
            return None
        with tap.lock:
            latest = self.position - RECENT - self._lead - bool(self._lead)
            return next((mark for mark in reversed(self._marks) if mark["count"] <= latest), None)

    def _unchecked_cursor(self, record: Record) -> Record:
        """Return a cursor for other workers or ranks, whose batches have new random numbers."""
        (tap,) = self._source.taps
        state = tap.state()
        before = max(0, record["position"] - 1)  # Some prefetchers fail on an empty DataLoader.
        order = (state["loop"] or {}).get("order", {}) if "cursor" in record else {}
        state["loop"] = place(self.told, before, self.offset) | {"order": order}
        shortcut = {"count": before, "checksum": None, "state": state, "generators": {}}
        own = {"count": record["position"], "recent": None, "shortcut": shortcut, "memory": None}
        return START | own


class _Stream(Stream):
    """Its memory includes the taps' states, and its shortcuts are marks if it has a tap."""

    def __init__(self, source: Wrapped, *, keeps_taps: bool) -> None:
        super().__init__(source.loader, source.search, source.variables)
        self._taps = source.taps
        self._keeps_taps = keeps_taps
        self.has_state &= not self._taps
        self.reads_devices = not source.passes_on  # The tap checks its batches on the CPU.

    def memory(self) -> Record:
        return super().memory() | {"taps": [tap.state() for tap in self._taps]}

    def recall(self, memory: Record | None) -> None:
        if memory and not self._keeps_taps:
            for tap, state in zip(self._taps, memory["taps"], strict=False):
                tap.load(state)
        super().recall(memory)

    def prepare(self, memory: Record | None) -> None:
        if not self._keeps_taps:
            super().prepare(memory)

    def batches(self, count: int) -> Iterator[Any]:
        for tap in self._taps:
            tap.opened = 0
        return super().batches(count)

    def load_state(self, state: Any) -> None:
        if self._taps:
            self._taps[0].load(state, goes_on=True)
        else:
            super().load_state(state)


def _is_look(record: Record) -> bool:
    return bool(record["position"] == 1 and record["holds_iterator"])


def _passes_on(loader: Any, inner: DataLoader[Any]) -> bool:
    if wrapper := prepared(loader):
        return wrapper.passes_on
    if isinstance(inner.dataset, IterableDataset):
        return False  # Its length is only a claim, and a wrapper may cut or repeat the stream.
    batches = layout.length(layout.index_sampler(inner))  # A subclass may claim another length.
    return batches is not None and batches == layout.length(loader)
