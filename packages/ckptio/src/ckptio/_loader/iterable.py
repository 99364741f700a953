"""The batches of an iterable dataset: each worker finds its place again, and checks it."""

import collections
import copy
import dataclasses
import warnings
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptio._format.pickles.trial import require_loadable
from ckptio._loader import compat, layout
from ckptio._loader.prepared import is_split_by_reading
from ckptio._loader.progress import Progress, checksum
from ckptio._loader.reachable import reachable
from ckptio._loader.seeding import Generators, Seeded, derive
from ckptio._loader.workers import Workers

# A dataset's own state is taken every so many batches, and the one before the newest is saved.
# Replaying the batches since then shows whether that state is exact.
_INTERVAL = 8


@dataclasses.dataclass
class Cursor:
    """One worker's place in its stream. The field names are part of the stored format.

    Attributes:
        count: How many batches it has given in this epoch.
        checksum: The checksum of those batches.
        shortcut: An earlier `count` and `checksum`, and the dataset's own `state` at that point.
    """

    count: int = 0
    checksum: int = 0
    shortcut: dict[str, Any] | None = None


@dataclasses.dataclass
class _Report:
    """What comes with each batch. It has no cursor if it only takes up a worker's turn."""

    worker: int
    cursor: Cursor | None = None
    is_exact: bool = True


class IterableStyle:
    """Loads the epochs of a DataLoader over an iterable dataset.

    Each epoch has new workers, so that no copy of the dataset remembers an earlier epoch.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._last_ended: int | None = None

    def own_generators(self) -> Generators:
        return Generators.of(self._loader.dataset)

    def rest_of_epoch(self, progress: Progress) -> Iterator[Any]:
        if self._last_ended != progress.epoch - 1:
            self._end_previous_epoch(progress)
        if not progress.position:
            progress.streams = [vars(Cursor()) for _ in range(self._loader.num_workers or 1)]
        self._last_ended = None
        for batch, report in self._read(progress):
            if not report.is_exact:
                warnings.warn(
                    f"The dataset gave other batches when epoch {progress.epoch} was replayed, so "
                    "the run won't continue bit for bit. Keep its data unchanged, and let its "
                    "order depend only on set_epoch and on random generators.",
                    stacklevel=2,
                )
            if report.cursor is not None:
                progress.streams[report.worker] = vars(report.cursor)
                yield batch
        self._last_ended, last = progress.epoch, progress.streams[0]
        progress.previous_stream = None if self._loader.num_workers else loadable(last)

    def _end_previous_epoch(self, progress: Progress) -> None:
        """Run the last batches of the epoch before, for the state that the dataset carries over.

        From the second batch on, the epoch has a saved state of its own.
        """
        cursor = progress.previous_stream
        if cursor and cursor["shortcut"] and progress.position < 2 and not self._loader.num_workers:
            previous = dataclasses.replace(progress, epoch=progress.epoch - 1, streams=[cursor])
            collections.deque(self._read(previous), maxlen=0)

    def _read(self, progress: Progress) -> Iterator[tuple[Any, _Report]]:
        stream = _Stream(self._loader, progress)
        timeout = 0 if progress.position else self._loader.timeout  # A replay can take long.
        workers = Workers(self._loader, stream, timeout=timeout)
        return workers.start(derive(progress.seed, progress.epoch))


class _Stream(IterableDataset[tuple[Any, _Report]]):
    """One epoch from the saved cursors on, in each worker or in the main process."""

    def __init__(self, loader: DataLoader[Any], progress: Progress) -> None:
        self.dataset: Any = loader.dataset
        self._init_fn = loader.worker_init_fn
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._collate = Seeded(loader.collate_fn, loader.collate_fn)
        self._cursors = [Cursor(**each) for each in progress.streams]
        rank = 0 if is_split_by_reading(self.dataset) else layout.rank_of(loader)[0]
        self._seed = derive(progress.seed, progress.epoch, rank)
        self._has_state = all(
            hasattr(self.dataset, name) for name in ("state_dict", "load_state_dict")
        ) and not compat.has_unsaved_buffer(self.dataset)

        own, fixed = Generators.of(self.dataset), compat.fixed_generator_states(self.dataset)
        with own.with_globals().preserved():
            Generators.globals().seed("set_epoch", progress.seed, progress.epoch)
            own.seed_each(progress.own_seeds, progress.epoch)
            own.set_states(fixed)
            layout.set_epoch(self.dataset, progress.epoch)
            self._first_states = Generators.of(self.dataset).states()

    def init_worker(self, worker_id: int) -> None:
        if self._init_fn is not None:
            self._rewind_generators()
            self._init_fn(worker_id)
            self._first_states = Generators.of(self.dataset).states()

    def _rewind_generators(self) -> None:
        Generators.of(self.dataset).set_states(self._first_states)

    def __iter__(self) -> Iterator[tuple[Any, _Report]]:
        if info := get_worker_info():
            return self._reports(info.id)
        return Generators.of(self.dataset).with_globals().isolate(self._reports(0))

    def _reports(self, worker: int) -> Iterator[tuple[Any, _Report]]:
        saved = self._cursors[worker]
        batches, is_exact = self._seek(worker, saved)
        yield None, _Report(worker, is_exact=is_exact)
        # torch starts with worker 0. Those that had their turn in the saved round pass once.
        if saved.count == max(cursor.count for cursor in self._cursors):
            yield None, _Report(worker)
        for batch, cursor in batches:
            yield batch, _Report(worker, cursor)

    def _seek(self, worker: int, saved: Cursor) -> tuple[Iterator[tuple[Any, Cursor]], bool]:
        """Return the batches after `saved`, and whether those before it were the same as then."""
        if self._has_state and (shortcut := saved.shortcut):
            before = _attributes_of_datasets(self.dataset)
            self._rewind_generators()
            self.dataset.load_state_dict(copy.deepcopy(shortcut["state"]))
            start = Cursor(shortcut["count"], shortcut["checksum"], shortcut)
            if _arrives(batches := self._batches(worker, start), start, saved):
                compat.forget_loaded_state(self.dataset)
                return batches, True
            batches.close()
            for dataset, values in before:  # No call undoes `load_state_dict`.
                vars(dataset).clear()
                vars(dataset).update(values)
        self._rewind_generators()
        batches = self._batches(worker, Cursor())
        return batches, _arrives(batches, Cursor(), saved)

    def _batches(self, worker: int, cursor: Cursor) -> Generator[tuple[Any, Cursor], None, None]:
        generators = Generators.globals()
        samples = chain(self.dataset)  # This calls `iter` later, under the first batch's seed.
        shortcut = newest = cursor.shortcut
        first = cursor.count
        while True:
            if self._has_state and cursor.count > first and cursor.count % _INTERVAL == 1:
                older, newest = newest, self._shortcut(cursor)
                shortcut = older or newest
            seed = derive(self._seed, worker, cursor.count)
            generators.seed("samples", seed)
            taken = list(islice(samples, self._batch_size or 1))
            if not taken or (self._drop_last and len(taken) != self._batch_size):
                return
            batch = self._collate(seed, taken if self._batch_size else taken[0])
            cursor = Cursor(cursor.count + 1, checksum(batch, cursor.checksum), shortcut)
            yield batch, cursor

    def _shortcut(self, cursor: Cursor) -> dict[str, Any]:
        state = copy.deepcopy(self.dataset.state_dict())
        return {"count": cursor.count, "checksum": cursor.checksum, "state": state}


def loadable(cursor: dict[str, Any]) -> dict[str, Any]:
    """Return a cursor's dict, without the dataset's state if `weights_only` would refuse it."""
    try:
        require_loadable(cursor)
    except TypeError:
        return cursor | {"shortcut": None}
    return cursor


def _attributes_of_datasets(dataset: object) -> list[tuple[object, dict[str, Any]]]:
    """Return a dataset and those that it wraps, each with a shallow copy of its attributes."""
    buffers = list, dict, set, collections.deque
    return [
        (part, {k: copy.copy(v) if type(v) in buffers else v for k, v in vars(part).items()})
        for _, part in reachable(dataset)
        if IterableDataset in type(part).__mro__
    ]


def _arrives(batches: Iterator[tuple[Any, Cursor]], cursor: Cursor, saved: Cursor) -> bool:
    """Advance from `cursor` to `saved`, and tell whether the batches were the saved ones."""
    for _, cursor in islice(batches, saved.count - cursor.count):  # noqa: B007, B020
        pass
    return (cursor.count, cursor.checksum) == (saved.count, saved.checksum)
