"""A plain DataLoader, whose workers run ckptio's readers. They start as torch would start them."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._base.shielding import handled_signals
from ckptio._loader import compat, layout
from ckptio._loader.checksum import checksum
from ckptio._loader.generators import (
    Search,
    States,
    all_states,
    default_generator,
    new_generator,
    packed_state,
    set_packed_state,
)
from ckptio._loader.reader import Answer, Reader, Report, Task
from ckptio._loader.source import Loop, Record, Source
from ckptio._loader.tape import Tape
from ckptio._loader.workers import Workers


class Direct(Source):
    """What a map-style and an iterable dataset have in common.

    Attributes:
        kept: The start of the persistent workers, and their memories after the last loop.
        workers: The persistent workers, while they run.
        calls_set_epoch: Whether the main process's dataset and sampler are told from here.
        tells_workers: Whether the datasets in persistent workers are told too.
    """

    calls_set_epoch = True
    tells_workers = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__()
        self.loader = loader
        self.kept: Record | None = None
        self.workers: Workers | None = None
        self._takers: list[Any] = []  # The datasets that have `set_epoch`.
        self.search = Search(self._loading_parts())
        self.searches = {"dataset": self.search, "loader": Search([loader.generator])}

    @property
    def is_persistent(self) -> bool:
        return bool(self.loader.persistent_workers and self.loader.num_workers)

    @property
    def allows_overlap(self) -> bool:
        return not self.is_persistent

    def state(self) -> Record:
        return super().state() | {"kept": self.kept}

    def load(self, state: Record) -> None:
        super().load(state)
        self.kept = state.get("kept")
        self.workers = None

    def has_workers_of(self, record: Record) -> bool:
        return bool(record.get("workers") == self.loader.num_workers)

    @abc.abstractmethod
    def new_reader(self, epoch: int) -> Reader: ...

    def new_tape(self, saved: Record | None) -> Tape:
        """Return the tape of a loop, whose first step is `set_epoch`."""
        self.search.root = self._loading_parts()
        self.searches["loader"].root = [self.loader.generator]
        found = self.search.find()
        self._takers = list(layout.epoch_takers(self.loader.dataset)) if self.tells_workers else []
        return Tape((found if self._takers else found.nearest()).with_globals(), saved)

    def set_epoch(self, epoch: int) -> States | None:
        """Return the states that persistent workers need to do the same, if they have to."""
        states = all_states(self.search) if self._takers and self.is_persistent else None
        if self._takers and self.calls_set_epoch:
            layout.set_epoch(self.loader.dataset, epoch)
            self.search.forget()
        return states

    def start_workers(self, loop: "DirectLoop", tasks: Iterator[Task]) -> Iterator[Answer]:
        if self.workers is not None:
            return self.workers.start(tasks)
        reader = self.new_reader(loop.epoch)
        with self._as_at_start(loop) as generator:
            workers = Workers(self.loader, reader, generator, is_persistent=self.is_persistent)
            answers = workers.start(tasks)
        self.workers = workers if self.is_persistent else None
        return answers

    def keep(self, start: Record | None, memories: list[Any]) -> None:
        self.kept = {"start": start, "memories": memories}

    @contextlib.contextmanager
    def _as_at_start(self, loop: "DirectLoop") -> Iterator[Any]:
        """Give the generator of the workers' base seed, and the states that they inherit."""
        generator = self.loader.generator if loop.draws_seed else new_generator()
        if loop.start is not None:
            set_packed_state(generator, loop.start["seed"])
            with self.search.current().preserved():
                self.search.current().set_states(loop.start["inherited"])
                yield generator
            return
        if not loop.draws_seed:  # These stand in for other workers, and must not repeat them.
            where = layout.rank_of(self.loader), loop.epoch, loop.offset, loop.position
            generator.manual_seed(checksum([where, packed_state(torch.default_generator)]))
        if self.loader.num_workers:
            seed = packed_state(generator or default_generator())
            loop.start = {"seed": seed, "inherited": self.search.states()}
        yield generator

    def _epoch_takers(self) -> list[Any]:
        if not self.calls_set_epoch:
            return []
        sampler = layout.index_sampler(self.loader)
        dataset = self.loader.dataset
        return [*layout.epoch_takers(sampler, skip=dataset), *layout.epoch_takers(dataset)]

    def _loading_parts(self) -> tuple[object, ...]:
        return self.loader.dataset, self.loader.collate_fn, self.loader.worker_init_fn


class DirectLoop(Loop):
    """Hands tasks to the readers, and records what they report.

    Attributes:
        start: What decides the workers' first random states, if it is known.
        draws_seed: Whether the bare loader would draw a seed for new workers now.
        readers: Each reader's part of the record.
        has_same_workers: Whether the record, if any, is from as many workers as there are.
    """

    def __init__(self, source: Direct, record: Record, *, is_resumed: bool) -> None:
        super().__init__(record)
        self._source = source
        self._is_resumed = is_resumed
        self.workers = source.loader.num_workers
        self.turns = self.workers or 1
        self._signals = handled_signals() if self.workers else frozenset()
        if source.workers is not None and source.workers.signals != self._signals:
            source.workers = None  # They would die of the new signals.
        self.start: Record | None = None
        self.readers: list[Record] = [{"memory": None}] * self.turns
        self.draws_seed = not is_resumed and source.kept is None
        self.has_same_workers = source.has_workers_of(record)
        if self.has_same_workers:
            self.start = record["start"]
            self.readers = list(record["readers"])
        elif not is_resumed and source.kept and len(source.kept["memories"]) == self.workers:
            self.start = source.kept["start"]
            self.readers = [{"memory": memory} for memory in source.kept["memories"]]
        self._answers: Iterator[Answer] = iter(())

    def record(self) -> Record:
        own = {"workers": self.workers, "start": self.start, "readers": list(self.readers)}
        return super().record() | own

    def is_exposed(self) -> bool:
        return bool(self.workers) and self._signals != handled_signals()

    def release(self) -> None:
        if not self._source.is_persistent:
            self._answers = iter(())

    def finish(self) -> None:
        """Wait for what persistent workers were asked for, as torch does before the next loop."""
        source = self._source
        source.kept = None
        if not source.is_persistent:
            return
        self._feed.is_stopped = True
        with contextlib.suppress(Exception):  # A worker is lost, so the next loop starts new ones.
            for _, report in self._answers:
                self._note(report)
        self._answers = iter(())
        if all("memory_at_end" in reader for reader in self.readers):
            source.keep(self.start, [reader["memory_at_end"] for reader in self.readers])
        else:
            source.workers = None

    def _begin(
        self, before_set_epoch: States | None, seeking: list[Task], tasks: Iterator[Task]
    ) -> None:
        """Start the readers, and wait until they have done what comes before `tasks`."""
        source = self._source
        are_new = source.workers is None
        opening: list[Task] = []
        if are_new and self.start and not self._is_resumed:
            opening += [("recall", reader["memory"]) for reader in self.readers]
        if before_set_epoch is not None and (opening or not are_new):
            opening += [("set_epoch", self.told, before_set_epoch)] * self.turns
        opening += seeking
        closing: list[Task] = [("end",)] * self.turns if source.is_persistent else []
        self._feed = _Feed(opening, tasks, closing)
        self._answers = source.start_workers(self, iter(self._feed))
        try:
            with compat.no_timeout(self._answers):  # A replay can take long.
                for _ in opening:
                    self._answer()
        except BaseException:
            source.workers = None
            raise

    def _answer(self) -> Answer:
        batch, report = next(self._answers)
        if report.error is not None:
            report.error.reraise()
        self._note(report)
        return batch, report

    def _note(self, report: Report) -> None:
        if report.changes:
            self.readers[report.worker] = self.readers[report.worker] | report.changes


class _Feed:
    """The tasks of a loop. It does not refer to the loop, so workers end as soon as that does."""

    def __init__(self, opening: list[Task], tasks: Iterator[Task], closing: list[Task]) -> None:
        self.is_stopped = False
        self._opening = opening
        self._tasks = tasks
        self._closing = closing

    def __iter__(self) -> Iterator[Task]:
        yield from self._opening
        while not self.is_stopped and (task := next(self._tasks, None)):
            yield task
        yield from self._closing
