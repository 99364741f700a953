"""Find out by trying whether a sampler or a dataset draws random numbers."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ckptio._loader.generators import new_generator
from ckptio._state.checksums import checksum
from ckptio._state.rng import RNGState, preserving

_PROBED_SAMPLES = 16


def draws_an_order(sampler: Any, generators: Sequence[object]) -> bool:
    rng = RNGState(*generators)
    with preserving([rng]):
        before = checksum(rng.state_dict())
        next(iter(copy.copy(sampler)), None)
        return checksum(rng.state_dict()) != before


def has_random_samples(loader: Any) -> bool:
    """Load a few samples in a worker, and see whether that moves one of its generators.

    It is not done in this process, since a dataset may open files that forked workers can't share.
    """
    probe = _WorkerProbe(loader.worker_init_fn, loader.collate_fn)
    with contextlib.suppress(Exception):  # The dataset's keys need not be numbers from 0.
        is_stream = isinstance(loader.dataset, IterableDataset)
        count = _PROBED_SAMPLES if is_stream else min(len(loader.dataset), _PROBED_SAMPLES)
        is_batched = loader.batch_sampler is not None
        answers = DataLoader(
            loader.dataset,
            batch_size=count if is_batched else None,
            sampler=None if is_stream else range(count),
            num_workers=1,
            multiprocessing_context=loader.multiprocessing_context,
            worker_init_fn=probe.start,
            collate_fn=probe.has_drawn,
            generator=new_generator(),
        )
        return any(itertools.islice(answers, 1 if is_batched else count))
    return False


class _WorkerProbe:
    def __init__(self, initialize: Callable[[int], None] | None, collate: Callable[[Any], Any]):
        self._initialize = initialize
        self._collate = collate

    def start(self, worker_id: int) -> None:
        if self._initialize is not None:
            self._initialize(worker_id)
        self._before = checksum(RNGState().state_dict())

    def has_drawn(self, samples: Any) -> bool:
        self._collate(samples)
        return checksum(RNGState().state_dict()) != self._before
