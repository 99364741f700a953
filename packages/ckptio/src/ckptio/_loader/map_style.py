"""The batches of a map-style dataset: draw the epoch's order, skip, and seed each batch."""

import collections
import copy
import reprlib
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, Dataset

from ckptio._loader import compat, layout
from ckptio._loader.progress import Progress, checksum
from ckptio._loader.reachable import attributes
from ckptio._loader.seeding import Generators, Seeded, derive
from ckptio._loader.workers import Workers, handled_signals

# Indices are drawn this many batches at a time, as a sampler may be endless. A stored checksum
# covers the first chunk.
_CHUNK = 32


class MapStyle:
    """Loads the epochs of a DataLoader over a map-style dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._sampler: Any = layout.index_sampler(loader)
        self._batches = _Batches(loader)
        self._tasks = _Tasks()
        self._workers: Workers | None = None
        self._epochs_drawn = 0

    def own_generators(self) -> Generators:
        return Generators.of(self._sampler, skip=self._loader.dataset)

    def rest_of_epoch(self, progress: Progress) -> Iterator[Any]:
        own, before = self.own_generators(), self._sampler_summary()
        chunks = own.with_globals().isolate(self._draw(progress, own))
        first = next(chunks, [])  # This calls `set_epoch`, before the workers copy the dataset.
        rank, _ = layout.rank_of(self._loader)
        seed, epoch, offset = progress.seed, progress.epoch, progress.offset
        self._tasks.left = (
            _Task(derive(seed, epoch, rank, offset, position), indices, epoch, seed)
            for position, indices in enumerate(
                chain(first, chain.from_iterable(chunks)), progress.position
            )
        )
        if self._workers is None or self._workers.signals != handled_signals():
            self._workers = Workers(
                self._loader,
                self._batches,
                sampler=self._tasks,
                timeout=self._loader.timeout,
                persistent_workers=self._loader.persistent_workers,
            )
        try:
            yield from self._workers.start(derive(seed, epoch))
        except BaseException:
            self._workers = None  # Persistent ones may be dead, or busy with batches of no use.
            raise
        progress.sampler_has_memory |= self._sampler_summary() != before

    def _draw(self, progress: Progress, own: Generators) -> Iterator[list[Any]]:
        """Yield the indices of the batches that are left, in chunks."""
        if progress.sampler_has_memory:
            for epoch in range(self._epochs_drawn, progress.epoch):
                collections.deque(self._order(progress, own, epoch), maxlen=0)
        order = self._order(progress, own, progress.epoch)
        head = _chunk(order)
        order = chain(head, order)
        is_too_short = progress.position and not list(
            islice(order, progress.position - 1, progress.position)
        )
        if is_too_short or progress.checksum not in (None, checksum(head)):
            warnings.warn(
                f"The sampler's order for epoch {progress.epoch} is not the one that was saved, so "
                "this epoch will repeat some samples and miss others. Build the sampler as before, "
                "and let its order depend only on set_epoch and on random generators.",
                stacklevel=2,
            )
        progress.checksum = checksum(head)
        while chunk := _chunk(order):
            yield chunk

    def _order(self, progress: Progress, own: Generators, epoch: int) -> Iterator[Any]:
        self._batches.set_epoch(epoch, progress.seed)
        # The rank is left out, as a sampler may rely on all ranks shuffling alike.
        Generators.globals().seed("order", progress.seed, epoch)
        own.seed_each(progress.own_seeds, epoch)
        layout.set_epoch(self._sampler, epoch, skip=self._loader.dataset)
        self._epochs_drawn = epoch + 1
        order: Iterable[Any] = self._sampler
        if progress.offset:
            order = _share_of_rest(layout.distributed_sampler(self._loader), progress.offset)
            if self._loader.batch_sampler is not None:
                order = BatchSampler(order, self._sampler.batch_size, self._sampler.drop_last)
        return iter(order)

    def _sampler_summary(self) -> list[str]:
        """Describe the samplers' attributes briefly, but for the epoch that we set."""
        return [
            reprlib.repr(value)
            for sampler in layout.samplers(self._loader)
            for name, value in attributes(sampler).items()
            if value is not self._loader.dataset
            and not ("epoch" in name and hasattr(sampler, "set_epoch"))
        ]


def _chunk(order: Iterator[Any]) -> list[Any]:
    # A batch sampler may fill the same list again.
    return [each.copy() if isinstance(each, list) else each for each in islice(order, _CHUNK)]


def _share_of_rest(sampler: Any, offset: int) -> list[int]:
    """Return this rank's share of a DistributedSampler's epoch, from sample `offset` on."""
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)
    order = list(whole)
    rest = order[offset:]
    if sampler.drop_last:
        del rest[len(rest) - len(rest) % sampler.num_replicas :]
    rest += islice(cycle(order), -len(rest) % sampler.num_replicas)
    return rest[sampler.rank :: sampler.num_replicas]


class _Task(NamedTuple):
    seed: int
    indices: Any
    epoch: int
    run_seed: int


class _Tasks:
    """The inner DataLoader's sampler. With persistent workers, it lasts for many epochs."""

    left: Iterable[_Task] = ()

    def __iter__(self) -> Iterator[_Task]:
        return iter(self.left)


class _Batches(Dataset[Any]):
    """Turns a task into a batch, in a worker or in the main process."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._init_fn = loader.worker_init_fn
        self._epoch: tuple[int, int] | None = None
        self._fetch = Seeded(_Fetch(loader), (self.dataset, loader.collate_fn))

    def init_worker(self, worker_id: int) -> None:
        if self._init_fn is not None:
            self._init_fn(worker_id)

    def set_epoch(self, epoch: int, run_seed: int) -> None:
        """Tell this process's copy of the dataset. Every copy draws the same numbers for it."""
        if self._epoch != (epoch, run_seed):
            self._epoch = epoch, run_seed
            generators = Generators.of(self.dataset).with_globals()
            with generators.preserved():
                generators.seed("set_epoch", run_seed, epoch)
                layout.set_epoch(self.dataset, epoch)
            self._fetch.forget_generators()

    def __getitem__(self, task: _Task) -> Any:
        self.set_epoch(task.epoch, task.run_seed)
        compat.set_worker_info(seed=task.seed)
        return self._fetch(task.seed, task.indices)


class _Fetch:
    """Loads and collates one batch, as torch's DataLoader does."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __call__(self, indices: Any) -> Any:
        if not self._is_batched:
            return self._collate(self._dataset[indices])
        if get_items := getattr(self._dataset, "__getitems__", None):
            return self._collate(get_items(indices))
        return self._collate([self._dataset[index] for index in indices])
