"""A DataLoader over an iterable dataset, where each worker follows a stream of its own."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ckptio._loader import compat
from ckptio._loader.direct import Direct, DirectLoop
from ckptio._loader.generators import Generators, Search
from ckptio._loader.reader import PASS, Answer, Reader, Report, Task
from ckptio._loader.source import Loop, Record
from ckptio._loader.stream import START, Stream, has_state
from ckptio._loader.tape import Tape
from ckptio._loader.variables import Variables


class Streamed(Direct):
    """Its history has the last loop, if a dataset carries a state of its own over from that.

    The state at a loop's start can't stand in for this. In some datasets it is the last pass's end,
    and they would go on from there.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.search.find()
        self.variables = Variables(self.search.objects)
        self._first_state: Any = None

    def load(self, state: Record) -> None:
        dataset: Any = self.loader.dataset
        if self._first_state is not None:
            with contextlib.suppress(Exception):  # As in `Stream`, the state is only a help.
                dataset.load_state_dict(copy.deepcopy(self._first_state))
            compat.forget_loaded_state(self.search.objects)
        super().load(state)

    def new_reader(self, epoch: int) -> Reader:
        return StreamReader(self.loader, BatchStream(self.loader, self.search, self.variables))

    def has_workers_of(self, record: Record) -> bool:
        return len(record.get("readers", ())) == (self.loader.num_workers or 1)

    def generators_of_stream(self) -> Generators:
        return self.search.current().nearest().with_globals()

    def remember(self, record: Record) -> None:
        outlives_loop = self.is_persistent or not self.loader.num_workers
        cursors = record.get("readers", ())
        if not (outlives_loop and has_state(self.loader.dataset)):
            self.history = []
        elif any(self._builds_on_history(*each) for each in enumerate(cursors)):
            self.history.append(record)
        elif any(cursor["count"] for cursor in cursors):
            self.history = [record] if any(cursor["shortcut"] for cursor in cursors) else []

    def _builds_on_history(self, worker: int, cursor: Record) -> bool:
        """Tell whether a worker with data has had a pass that was too short to take its state."""
        if cursor["shortcut"] or cursor["count"] > 1:
            return False
        earlier = [each for record in self.history for each in record["readers"][worker:][:1]]
        return any(each["count"] for each in [cursor, *earlier])

    def _open(self, record: Record, *, is_resumed: bool) -> Loop:
        dataset: Any = self.loader.dataset
        if self._first_state is None and has_state(dataset) and not self.loader.num_workers:
            with contextlib.suppress(Exception):
                self._first_state = copy.deepcopy(dataset.state_dict())
        return _Loop(self, record, is_resumed=is_resumed)

    def _needs_history(self, record: Record) -> bool:
        return not all(cursor["shortcut"] for cursor in record.get("readers", [START]))

    def _repeat(self, record: Record) -> None:
        if self.has_workers_of(record):
            super()._repeat(record)

    def _pass_over(self, record: Record) -> None:
        if record.get("start") and self.is_persistent:
            self.resume(record).finish()
        else:
            self.remember(record)
            self._is_behind = True


class _Loop(DirectLoop):
    """A worker's record is its cursor. The workers take turns, and one that has ended passes."""

    def __init__(self, source: Streamed, record: Record, *, is_resumed: bool) -> None:
        super().__init__(source, record, is_resumed=is_resumed)
        self._streamed = source
        self._tape = source.new_tape(record.get("tape"))
        before_set_epoch = self._tape.run(lambda: source.set_epoch(self.told))
        self._tape.generators = source.generators_of_stream()
        self._turn = 0
        if self.has_same_workers:
            self.position = record["position"]
            self._turn = record["turn"]
        else:
            self.readers = [START | reader for reader in self.readers]
        seeking: list[Task] = []
        if is_resumed or not self.workers:
            tape = None if self.workers else self._tape
            seeking = [("seek", cursor, tape) for cursor in self.readers] + [PASS] * self._turn
        is_finished = any("memory_at_end" in cursor for cursor in self.readers)
        fetches: Iterator[Task] = iter(()) if is_finished else itertools.repeat(("fetch",))
        self._begin(before_set_epoch, seeking, fetches)

    def __next__(self) -> Any:
        while True:
            batch, report = self._answer()
            if report.has_batch:
                self.position += 1
                self._turn = (report.worker + 1) % self.turns
                return batch
            self._feed.is_stopped = all(cursor["has_ended"] for cursor in self.readers)

    def record(self) -> Record:
        return super().record() | {"turn": self._turn, "tape": self._tape.record()}

    def finish(self) -> None:
        super().finish()
        self._streamed.remember(self.record())


class BatchStream(Stream):
    """Batches and collates a dataset's samples, as torch's DataLoader does."""

    def __init__(self, loader: DataLoader[Any], search: Search, variables: Variables) -> None:
        super().__init__(loader.dataset, search, variables)
        self.collate: Callable[..., Any] = loader.collate_fn
        self.new_batcher = functools.partial(Batcher, loader.batch_size, loader.drop_last)
        self.batcher = self.new_batcher(self.collate, iter(()))

    def batches(self, count: int) -> Iterator[Any]:
        self.batcher = self.new_batcher(self.collate, iter(self.target))
        return self.batcher

    def is_between_samples(self) -> bool:
        return not self.batcher.has_ended

    def close(self) -> None:
        super().close()
        self.batcher = self.new_batcher(self.collate, iter(()))


class Batcher:
    """An iterator over batches. Unlike a generator, it goes on after an error in a sample."""

    def __init__(
        self,
        size: int | None,
        drop_last: bool,
        collate: Callable[[Any], Any],
        samples: Iterator[Any],
    ) -> None:
        self._size = size
        self._drop_last = drop_last
        self._collate = collate
        self._samples = samples
        self.has_ended = False

    def __iter__(self) -> "Batcher":
        return self

    def __next__(self) -> Any:
        if self._size is None:
            return self._collate(next(self._samples))
        taken: list[Any] = []
        try:
            while len(taken) < self._size:
                taken.append(next(self._samples))
        except StopIteration:
            self._samples = iter(())
            self.has_ended = True
            if self._drop_last or not taken:
                raise
        return self._collate(taken)


class StreamReader(Reader):
    """Reports what has changed in its cursor with each batch."""

    def __init__(self, loader: DataLoader[Any], stream: Stream) -> None:
        super().__init__(loader, stream.search)
        self.stream = stream
        self._reported: Record | None = None  # None until the stream has started.

    def init_worker(self, worker: int) -> None:
        super().init_worker(worker)
        self.search.find()
        self.stream.variables = Variables(self.search.objects)

    def memory(self) -> Any:
        return self.stream.memory()

    def recall(self, memory: Any) -> Answer:
        self.stream.prepare(memory)
        return self.pass_turn()

    def seek(self, cursor: Record, tape: Tape | None) -> Answer:
        if tape is not None:
            self.stream.tape = tape
        self._reported = {}
        if cursor["memory"] or cursor["count"] or cursor["has_ended"]:
            self.stream.seek(cursor)
        else:
            self.stream.start()
        return None, self._report()

    def fetch(self) -> Answer:
        if self._reported is None:
            self._reported = {}
            self.stream.start()
        try:
            batch = next(self.stream)
        except StopIteration:
            return None, self._report()
        return batch, self._report(has_batch=True)

    def end(self) -> Answer:
        self.stream.close()
        self._reported = None
        return super().end()

    def _report(self, *, has_batch: bool = False) -> Report:
        before = self._reported or {}
        cursor = self.stream.cursor
        self._reported = cursor
        changes = {name: each for name, each in cursor.items() if each is not before.get(name, ())}
        return Report(has_batch, changes)
