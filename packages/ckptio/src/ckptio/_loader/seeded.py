"""The sources for `seed=`. They seed the generators around each fetch, and so record none.

Stored runs rely on every seed here, so none may change.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from torch.utils.data import DataLoader

from ckptio._loader import compat, layout
from ckptio._loader.direct import Direct, DirectLoop
from ckptio._loader.generators import Generators, Search, States, new_generator
from ckptio._loader.indexed import BatchReader, Indexed
from ckptio._loader.order import Order
from ckptio._loader.prepared import is_split_by_reading
from ckptio._loader.reader import Answer, Reader, Report
from ckptio._loader.seeding import Isolation, Seeded, Seeds, derive, seed_all, twins_among, undone
from ckptio._loader.source import Record
from ckptio._loader.streamed import BatchStream, Streamed, StreamReader
from ckptio._loader.tape import Tape
from ckptio._loader.variables import Variables


class SeededSource(Direct):
    """What the two have in common."""

    seeds: Seeds

    def state(self) -> Record:
        return super().state() | {"seeds": dataclasses.asdict(self.seeds)}

    def load(self, state: Record) -> None:
        super().load(state)
        if "seeds" in state:
            self.seeds = Seeds(**state["seeds"])

    def return_to(self, epoch: int) -> None:
        _tell_dataset(self.loader.dataset, epoch, self.seeds)

    def keep(self, start: Record | None, memories: list[Any]) -> None:
        pass

    @contextlib.contextmanager
    def _as_at_start(self, loop: DirectLoop) -> Iterator[Any]:
        yield new_generator().manual_seed(derive(self.seeds.seed, loop.epoch))

    def _epoch_takers(self) -> list[Any]:
        return []

    def _searches_to_preserve(self) -> list[Search]:
        return []

    def _generator_states(self) -> Record:
        return {}


class SeededIndexed(SeededSource, Indexed):
    def __init__(self, loader: DataLoader[Any], seed: int | None) -> None:
        super().__init__(loader)
        self.seeds = Seeds.new(seed, self.searches["sampler"].find(), self.search.find())

    def new_reader(self, epoch: int) -> Reader:
        return _BatchReader(self.loader, self.search, self.seeds)

    def new_order(self, record: Record, *, twice: bool) -> tuple[Order, States | None]:
        return super().new_order(record, twice=False)

    def new_tape(self, saved: Record | None) -> Tape:
        self.search.root = self._loading_parts()
        self.searches["sampler"].forget()
        return Isolation(self._generators_of_order())

    def set_epoch(self, epoch: int) -> States | None:
        _tell_dataset(self.loader.dataset, epoch, self.seeds)
        # The rank is left out, as a sampler may rely on all ranks shuffling alike.
        seed_all(Generators.globals(), "order", self.seeds.seed, epoch)
        self.seeds.seed_own(self.searches["sampler"].current(), epoch)
        layout.set_epoch(layout.index_sampler(self.loader), epoch, skip=self.loader.dataset)
        return {}

    def _generators_of_order(self) -> Generators:
        return self.searches["sampler"].current().with_globals()

    def _loading_parts(self) -> tuple[object, ...]:
        return self.loader.dataset, self.loader.collate_fn


class _BatchReader(BatchReader):
    def __init__(self, loader: DataLoader[Any], search: Search, seeds: Seeds) -> None:
        super().__init__(loader, search)
        self._seeds = seeds
        self._rank, _ = layout.rank_of(loader)
        self._load = Seeded(self.load, search, seeds)

    def init_worker(self, worker: int) -> None:
        super().init_worker(worker)
        self._load.add_twins()

    def memory(self) -> None:
        return None

    def set_epoch(self, epoch: int, states_in_main: States) -> Answer:
        _tell_dataset(self.dataset, epoch, self._seeds)
        self._load.forget_generators()
        return self.pass_turn()

    def fetch(self, position: int, indices: Any, where: Any = None) -> Answer:
        epoch, offset = where
        seed = derive(self._seeds.seed, epoch, self._rank, offset, position)
        compat.set_worker_info(seed=seed)
        return self._load(seed, indices), Report(has_batch=True, position=position + 1)


def _tell_dataset(dataset: object, epoch: int, seeds: Seeds) -> None:
    """Call `set_epoch` on this process's copy. Every copy draws the same numbers for it."""
    if any(True for _ in layout.epoch_takers(dataset)):
        own = Search(dataset).find()
        twins = None if seeds.twins is None else twins_among(own)
        with undone(own.with_globals()):
            seed_all(own.with_globals(), "set_epoch", seeds.seed, epoch, twins=twins)
            layout.set_epoch(dataset, epoch)


class SeededStreamed(SeededSource, Streamed):
    """Each epoch has new workers, so that no copy of the dataset remembers an earlier epoch."""

    is_persistent = False

    def __init__(self, loader: DataLoader[Any], seed: int | None) -> None:
        super().__init__(loader)
        self.seeds = Seeds.new(seed, self.search.find(), Search(loader.collate_fn).find())
        self._first_states: States = {}

    def new_reader(self, epoch: int) -> Reader:
        stream = _Stream(self.loader, self.search, self.variables, self.seeds, epoch)
        stream.first_states = self._first_states
        return _StreamReader(self.loader, stream)

    def new_tape(self, saved: Record | None) -> Tape:
        return Isolation(self.search.find().with_globals())

    def set_epoch(self, epoch: int) -> None:
        seed_all(Generators.globals(), "set_epoch", self.seeds.seed, epoch)
        with Generators(compat.fixed_generators(self.search.objects)).preserved():
            self.seeds.seed_own(self.search.current(), epoch)
        layout.set_epoch(self.loader.dataset, epoch)
        self._first_states = self.search.find().states()

    def generators_of_stream(self) -> Generators:
        return self.search.current().with_globals()

    def _loading_parts(self) -> Any:
        return self.loader.dataset


class _Stream(BatchStream):
    """Its generators start each pass from `first_states`, so its memory has only variables."""

    collate: Seeded
    first_states: States
    worker = 0

    def __init__(
        self,
        loader: DataLoader[Any],
        search: Search,
        variables: Variables,
        seeds: Seeds,
        epoch: int,
    ) -> None:
        super().__init__(loader, search, variables)
        rank = 0 if is_split_by_reading(loader.dataset) else layout.rank_of(loader)[0]
        self._seed = derive(seeds.seed, epoch, rank)
        self.collate = Seeded(loader.collate_fn, Search(loader.collate_fn), seeds)

    def rewind(self) -> None:
        self.search.current().set_states(self.first_states)

    def generator_states(self) -> Record:
        return {}

    def set_generator_states(self, states: Record) -> None:
        pass

    def load_state(self, state: Any) -> None:
        self.rewind()
        super().load_state(state)

    def batches(self, first: int) -> Iterator[Any]:
        if not first:
            self.rewind()
        return self._seeded_batches(first)

    def _seeded_batches(self, first: int) -> Iterator[Any]:
        # `chain` calls `iter` on the dataset later, under the first batch's seed.
        self.batcher = self.new_batcher(lambda samples: samples, chain(self.target))
        for number in count(first):
            seed = derive(self._seed, self.worker, number)
            seed_all(Generators.globals(), "samples", seed)
            try:
                samples = next(self.batcher)
            except StopIteration:
                return
            yield self.collate(seed, samples)


class _StreamReader(StreamReader):
    stream: _Stream

    def init_worker(self, worker: int) -> None:
        self.stream.worker = worker
        self.stream.rewind()
        super().init_worker(worker)
        self.stream.first_states = self.search.current().states()
        self.stream.collate.add_twins()
