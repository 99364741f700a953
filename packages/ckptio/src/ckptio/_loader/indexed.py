"""A DataLoader over a map-style dataset, which resumes without loading what it skips."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from ckptio._loader import layout
from ckptio._loader.direct import Direct, DirectLoop
from ckptio._loader.generators import Generators, Search, States
from ckptio._loader.order import Order, sampler_summary
from ckptio._loader.reader import PASS, Answer, Reader, Report, Task
from ckptio._loader.source import Loop, Record, place, told_in
from ckptio._loader.tape import Tape
from ckptio._loader.variables import Attributes


class Indexed(Direct):
    """Its history has the orders that changed the sampler, as an in-place shuffle does."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.searches["sampler"] = Search(layout.index_sampler(loader), [loader.dataset])
        self._first_samplers: Attributes | None = None
        self._summary: list[str] = []

    def load(self, state: Record) -> None:
        if self._first_samplers and (self.history or self._summary != sampler_summary(self.loader)):
            with self._keeping_epochs():
                self._first_samplers.put_back()
        super().load(state)

    def new_reader(self, epoch: int) -> Reader:
        return BatchReader(self.loader, self.search)

    def new_order(self, record: Record, *, twice: bool) -> tuple[Order, States | None]:
        """Call `set_epoch` and start the sampler. Also return what `set_epoch` has returned."""
        if self._first_samplers is None:
            samplers = layout.samplers(self.loader)
            self._first_samplers = Attributes(samplers, skip=self.loader.dataset)
        saved = record.get("order", {})
        self._tell_epochs(saved.get("epochs", ()))
        tape = self.new_tape(saved.get("tape"))
        states = tape.run(lambda: self.set_epoch(told_in(record)))
        tape.generators = self._generators_of_order()
        self._summary = sampler_summary(self.loader)
        return Order(self.loader, tape, record["offset"], twice=saved.get("twice", twice)), states

    def new_tape(self, saved: Record | None) -> Tape:
        self.searches["sampler"].forget()
        tape = super().new_tape(saved)
        tape.generators |= self._generators_of_order()
        return tape

    def set_epoch(self, epoch: int) -> States | None:
        if self.calls_set_epoch:
            layout.set_epoch(layout.index_sampler(self.loader), epoch, skip=self.loader.dataset)
        return super().set_epoch(epoch)

    def remember(self, order: Order, record: Record) -> None:
        if order.has_changed_sampler():
            earlier = place(record["epoch"], offset=record["offset"])
            self.history.append(earlier | {"told": told_in(record), "order": order.record()})

    def _generators_of_order(self) -> Generators:
        own = self.searches["sampler"].current().under("sampler")
        modules = [type(sampler).__module__ for sampler in layout.samplers(self.loader)]
        if all(name == "builtins" or name.startswith("torch.") for name in modules):
            return Generators(own | Generators.of_torch())  # The least work for each batch.
        return Generators(own | self.search.current().nearest()).with_globals()

    def _open(self, record: Record, *, is_resumed: bool) -> Loop:
        return _Loop(self, record, is_resumed=is_resumed)

    def _repeat(self, record: Record) -> None:
        with self._keeping_epochs():
            order, _ = self.new_order(record, twice=False)
            order.seek(record.get("order", {}).get("drawn", 0), record)
        self.remember(order, record)

    def _tell_epochs(self, epochs: Sequence[int]) -> None:
        """Repeat the `set_epoch` calls that a framework or an outer loader has made."""
        if not self.calls_set_epoch:
            for sampler, epoch in zip(layout.numbered_samplers(self.loader), epochs, strict=False):
                if sampler.epoch != epoch:
                    sampler.set_epoch(epoch)

    @contextlib.contextmanager
    def _keeping_epochs(self) -> Iterator[None]:
        epochs = [each.epoch for each in layout.numbered_samplers(self.loader)]
        try:
            yield
        finally:
            self._tell_epochs(epochs)

    def _pass_over(self, record: Record) -> None:
        if record.get("start") and self.is_persistent:
            self.resume(record).finish()
        else:
            self._catch_up()
            with self._preserved():
                self._repeat(record)


class _Loop(DirectLoop):
    """A worker's record has its memory, and the position up to which that covers its batches."""

    def __init__(self, source: Indexed, record: Record, *, is_resumed: bool) -> None:
        super().__init__(source, record, is_resumed=is_resumed)
        self._indexed = source
        self.position = record["position"]
        starts_workers = bool(self.workers) and source.kept is None
        self._order, before_set_epoch = source.new_order(record, twice=starts_workers)
        if is_resumed and not self.has_same_workers:
            self.readers = [{"memory": None, "covered": self.position}] * self.turns
        covered = [each.get("covered", 0) if self.start else self.position for each in self.readers]
        first = min(self.position, *covered)
        first -= first % self.turns  # Worker 0 gets the first task.
        if is_resumed:
            self._order.seek(first, record)
        batches = enumerate(self._order, first)
        seeking: list[Task] = []
        if is_resumed and self.workers:
            seeking += [("recall", reader["memory"]) for reader in self.readers]
        for position, indices in islice(batches, self.position - first):
            is_covered = position < covered[position % self.turns]
            seeking.append(PASS if is_covered else ("fetch_again", position, indices))
        where = self.epoch, self.offset
        self._begin(before_set_epoch, seeking, (("fetch", *each, where) for each in batches))

    def __next__(self) -> Any:
        while True:
            batch, report = self._answer()
            if report.has_batch:
                self.position = report.position
                return batch

    def record(self) -> Record:
        return super().record() | {"order": self._order.record()}

    def finish(self) -> None:
        super().finish()
        self._indexed.remember(self._order, self.record())


class BatchReader(Reader):
    """Loads and collates batches, as torch's DataLoader does."""

    def __init__(self, loader: DataLoader[Any], search: Search) -> None:
        super().__init__(loader, search)
        self.collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._unreported = 0
        self._is_new = True  # The first batch may create a generator that no replay would match.

    def fetch(self, position: int, indices: Any, where: object = None) -> Answer:
        """Load a batch. A worker adds its memory, to every batch unless that is large."""
        self._unreported += 1
        batch = self.search.run(lambda: self.load(indices))
        report = Report(has_batch=True, position=position + 1)
        is_due = self._is_new or self._unreported >= self.search.interval
        if self.worker is not None and is_due:
            report.changes = {"memory": self.memory(), "covered": position + 1}
            self._unreported = 0
            self._is_new = False
        return batch, report

    def fetch_again(self, position: int, indices: Any) -> Answer:
        """Load a batch that was handed out, for what it draws."""
        with contextlib.suppress(Exception):  # The loop had gone on after this error.
            self.fetch(position, indices)
        return self.pass_turn()

    def recall(self, memory: Any) -> Answer:
        self._is_new = not memory
        return super().recall(memory)

    def end(self) -> Answer:
        self._unreported = 0
        return super().end()

    def load(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.collate(self.dataset[indices])
        if get_items := getattr(self.dataset, "__getitems__", None):
            return self.collate(get_items(indices))
        return self.collate([self.dataset[index] for index in indices])
