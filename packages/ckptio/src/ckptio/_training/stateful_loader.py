"""Save and restore torchdata's `StatefulDataLoader`, and tell when it won't resume exactly.

It has every private name of torchdata that ckptio uses. They were checked against torchdata 0.11.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckptio._base.crc import crc32
from ckptio._format.pickles.pickling import capture
from ckptio._loader import layout
from ckptio._loader.reachable import attributes
from ckptio._training.rng import RNGState, is_generator

_ADVICE = "Use ckptio.ResumableLoader around a plain DataLoader."
_PROBED_SAMPLES = 16


def state_of(loader: Any) -> Any:
    """Return the state. If it was just loaded, don't build the iterator: `set_epoch` may follow."""
    return pending_state(loader) or loader.state_dict()


def pending_state(loader: Any) -> Any:
    """Return a state that was loaded, until an iterator has been built from it."""
    return vars(loader).get("next_iter_state")


def load(loader: Any, saved: Any, rngs: Sequence[RNGState]) -> None:
    """Load the state, so that building the next iterator leaves the generators as they are.

    Building one draws a seed. The saved run had made that draw before it saved its generators.
    """
    loader.load_state_dict(saved)
    if "next_iter_state" not in vars(loader):
        if any("next_iter_state" in attributes(each) for each in vars(loader).values()):
            start_iterator(loader)  # It is around torchdata's.
        return

    def build_once() -> Any:
        del loader._get_iterator
        with preserving(rngs):
            return loader._get_iterator()

    loader._get_iterator = build_once


def start_iterator(loader: Any) -> None:
    """Make a restored loader build its iterator now, for the next `iter` to return."""
    loader.state_dict()


def drop_unused_iterator(loader: Any) -> None:
    """Forget an iterator that `state_dict` has built, unless a loop has taken it."""
    if loader._initial_iter_for_state_dict:
        loader.load_state_dict({})


def has_finished(saved: Any) -> bool:
    """Tell whether the loop over the saved epoch had ended."""
    return bool(saved.get("_iterator_finished"))


def unfinished(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {"_iterator_finished": False}


def advanced(saved: dict[str, Any], batches: int) -> dict[str, Any]:
    counts = saved.keys() & {"_num_yielded", "_sampler_iter_yielded"}
    return saved | {count: saved[count] + batches for count in counts}


def is_last(loader: Any, saved: Any) -> bool:
    return _batches_done(saved) == layout.length(loader)


def keeps_its_order(samplers: Sequence[Any]) -> bool:
    """Tell whether nested samplers are all torchdata's, which keep a state in their iterators."""
    return all(type(each).__module__.startswith("torchdata.") for each in samplers)


def inexact_reason(
    loader: Any,
    saved: Any,
    rngs: Sequence[RNGState],
    *,
    is_order_known: bool = False,
    is_ahead: bool = False,
) -> str | None:
    """Say why the batches after a restore will differ from the saved run's, if that can be seen."""
    if "next_iter_state" not in vars(loader) or not isinstance(saved, dict):
        return None
    if is_ahead and not loader.num_workers and _has_random_workers(loader):
        return f"its samples are random, and accelerate had loaded a batch ahead. {_ADVICE}"
    if isinstance(loader.dataset, IterableDataset):
        return None
    done = _batches_done(saved)
    is_mid_epoch = done > 0 and not (has_finished(saved) or is_last(loader, saved))
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) or loader.sampler
    own = [each for each in getattr(sampler, "__dict__", {}).values() if is_generator(each)]
    if is_order_known or hasattr(sampler, "state_dict") or keeps_its_order([sampler]):
        own = [each for each in own if each is loader.generator]  # The loader also draws from it.
    elif is_mid_epoch and _draws(lambda: next(iter(copy.copy(sampler))), RNGState(*own)):
        return f"its {type(sampler).__name__} has no state, and draws a new order. {_ADVICE}"
    if any(all(each is not kept for rng in rngs for kept in rng._generators) for each in own):
        return f"its generator is not saved. Pass that to RNGState. Or: {_ADVICE}"
    workers_have_drawn = is_mid_epoch or (done > 0 and loader.persistent_workers)
    if loader.num_workers and workers_have_drawn and _has_random_workers(loader):
        return f"its workers draw random numbers, and their generators can't be saved. {_ADVICE}"
    return None


def _batches_done(saved: Any) -> int:
    done = saved.get("_num_yielded", 0) + saved.get("_steps_since_snapshot", 0)
    return int(done + saved.get("_snapshot", {}).get("_snapshot_step", 0))


@contextlib.contextmanager
def preserving(rngs: Sequence[RNGState]) -> Iterator[None]:
    states = [rng.state_dict() for rng in rngs]
    try:
        yield
    finally:
        for rng, state in zip(rngs, states, strict=True):
            rng.load_state_dict(state)


def _checksum(rng: RNGState) -> list[int]:
    pickled, blobs, _ = capture(rng.state_dict())
    return [crc32(each) for each in (pickled, *blobs)]


def _draws(action: Callable[[], object], rng: RNGState) -> bool:
    with preserving([rng]), contextlib.suppress(StopIteration):
        before = _checksum(rng)
        action()
        return _checksum(rng) != before
    return False


def _has_random_workers(loader: Any) -> bool:
    """Load a few samples in a worker, and see whether that moves one of its generators.

    It is not done in this process, since a dataset may open files that forked workers can't share.
    """
    probe = _WorkerProbe(loader.worker_init_fn, loader.collate_fn)
    with contextlib.suppress(Exception):  # The dataset's keys need not be numbers from 0.
        is_stream = isinstance(loader.dataset, IterableDataset)
        count = _PROBED_SAMPLES if is_stream else min(len(loader.dataset), _PROBED_SAMPLES)
        is_batched = loader.batch_sampler is not None
        options: dict[str, Any] = {
            "batch_size": count if is_batched else None,
            "sampler": None if is_stream else range(count),
            "multiprocessing_context": loader.multiprocessing_context,
            "worker_init_fn": probe.start,
            "collate_fn": probe.has_drawn,
            "generator": torch.Generator(),
        }
        answers = DataLoader(loader.dataset, num_workers=1, **options)
        return any(itertools.islice(answers, 1 if is_batched else count))
    return False


class _WorkerProbe:
    def __init__(self, initialize: Callable[[int], None] | None, collate: Callable[[Any], Any]):
        self._initialize, self._collate = initialize, collate

    def start(self, worker_id: int) -> None:
        if self._initialize is not None:
            self._initialize(worker_id)
        self._before = _checksum(RNGState())

    def has_drawn(self, samples: Any) -> bool:
        self._collate(samples)
        return _checksum(RNGState()) != self._before
