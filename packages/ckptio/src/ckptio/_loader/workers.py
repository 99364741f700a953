"""Run torch's DataLoader workers for a reader, shielded from the stop signals."""

import multiprocessing
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ckptio._base.shielding import WorkerInit, handled_signals, starting_workers
from ckptio._loader import compat
from ckptio._loader.reader import Answer, Reader, Task


class Workers:
    """A DataLoader with the settings of the user's, which hands tasks to readers in turn."""

    def __init__(
        self, like: DataLoader[Any], reader: Reader, generator: Any, *, is_persistent: bool
    ) -> None:
        self.signals = handled_signals()
        self._tasks = _Tasks()
        self._context = like.multiprocessing_context
        if like.num_workers and self.signals:
            self._context = self._context or multiprocessing.get_context()
            if self._context.get_start_method() == "forkserver":
                # The signal would end the server, and torch ends a worker whose parent is gone.
                self._context = multiprocessing.get_context("spawn")
        self._loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            generator=generator,
            worker_init_fn=WorkerInit(self.signals, _init_worker),
            multiprocessing_context=self._context,
            num_workers=like.num_workers,
            persistent_workers=is_persistent,
            prefetch_factor=like.prefetch_factor,
            timeout=like.timeout,
            pin_memory=like.pin_memory,
            pin_memory_device=like.pin_memory_device,
        )

    def start(self, tasks: Iterator[Task]) -> Iterator[Answer]:
        """Return the answers, in the order of the tasks. The first task goes to worker 0."""
        self._tasks.left = tasks
        if not (self._loader.num_workers and self.signals):
            return iter(self._loader)
        with starting_workers(self.signals, self._context):
            return iter(self._loader)


class _Tasks:
    """The inner DataLoader's sampler. With persistent workers, it lasts for many loops."""

    left: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.left)


def _unchanged(answer: object) -> object:
    return answer


def _init_worker(worker: int) -> None:
    info: Any = get_worker_info()
    reader = info.dataset
    compat.set_worker_info(dataset=reader.dataset)
    reader.init_worker(worker)
