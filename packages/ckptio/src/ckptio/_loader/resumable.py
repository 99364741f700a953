"""`ResumableLoader`: keep the place in a DataLoader's epochs, save it and restore it."""

import collections
import copy
import dataclasses
import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ckptio._loader import compat, layout
from ckptio._loader.iterable import IterableStyle, loadable
from ckptio._loader.map_style import MapStyle
from ckptio._loader.prepared import Prepared, prepared
from ckptio._loader.progress import Progress, checksum
from ckptio._loader.workers import handled_signals

_VERSION = 1
_FIELDS = [field.name for field in dataclasses.fields(Progress)]
_KEYS = {"rank", "ranks", "settings", "fixed_seeds", *_FIELDS}


class ResumableLoader:
    """Wraps a DataLoader so that it resumes at any batch, random augmentation included.

    Each batch depends only on the seed, the epoch, the rank and its position. Loading draws nothing
    from the training loop's generators. It calls `set_epoch` on the sampler and the dataset.

    A loop over it gives what is left of the current epoch, also after a `break`. `len` is the
    length of a whole epoch.

    Args:
        loader: An ordinary `torch.utils.data.DataLoader`, or what accelerate's `prepare` or
            Fabric's `setup_dataloaders` has made of one.
        seed: By default `torch.initial_seed()`. A restored state brings its own.

    Examples:
        >>> loader = ResumableLoader(DataLoader(range(6), batch_size=2))
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = ResumableLoader(DataLoader(range(6), batch_size=2))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed), resumed.epoch
        ([tensor([2, 3]), tensor([4, 5])], 1)
    """

    def __init__(self, loader: DataLoader[Any], *, seed: int | None = None) -> None:
        self._given = prepared(loader) or Prepared(loader)
        _check_loader(loader := self._given.own_share())
        seed = None if seed is None else _integer("seed", seed)
        self._loader = loader
        self._settings = layout.settings_of(loader)
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self._epochs = IterableStyle(loader) if self._is_iterable else MapStyle(loader)
        own_seeds = self._epochs.own_generators().own_seeds(seed)
        seeds = self._given.shared((torch.initial_seed() if seed is None else seed, own_seeds))
        self._progress = Progress(*seeds)
        self._before_fetch: Progress | None = None
        self._fixed_seeds = checksum(compat.fixed_generator_states(loader.dataset))
        self._batches: Iterator[Any] | None = None
        self._signals = handled_signals()
        self._current_loop = object()

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It goes up when a loop asks for a batch after the last one.

        Set it to another number to go to the start of that epoch.
        """
        return self._progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if (epoch := _integer("epoch", epoch)) < 0:
            raise ValueError(f"epoch must be 0 or more, got {epoch}.")
        if epoch != self.epoch:
            self._batches = self._progress.previous_stream = None
            self._progress.start(epoch)

    @property
    def sampler(self) -> "_EpochSetter":
        """An object whose `set_epoch` sets `epoch`. Lightning starts each epoch through it."""
        return _EpochSetter(self)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        length = layout.length(self._loader)
        with self._given.looping():
            for batch in self._rest_of_epoch():
                yield self._given.deliver(batch, is_last=self._progress.position == length)

    def _rest_of_epoch(self) -> Iterator[Any]:
        self._current_loop = this_loop = object()
        if self._signals != (signals := handled_signals()):
            self._batches, self._signals = None, signals  # Running workers would die of them.
        while self._current_loop is this_loop:
            # After an error `_batches` stays None, and the next loop loads the same batch again.
            batches, self._batches = self._batches, None
            self._before_fetch = self._progress.copy()
            batches = batches or self._epochs.rest_of_epoch(self._progress)
            try:
                batch = next(batches)
            except StopIteration:
                self._progress.start(self.epoch + 1)
                return
            self._progress.position += 1
            self._batches, batches = batches, None
            yield batch
        raise RuntimeError(
            "Another loop has taken batches from this ResumableLoader, which has only one "
            "position. Use the DataLoader itself for the other loop."
        )

    def state_dict(self) -> dict[str, Any]:
        return self._state_at(self._progress)

    def _state_one_batch_back(self) -> dict[str, Any]:
        """Return the state for a loop that has fetched a batch ahead of the one that it is at."""
        return self._state_at(self._before_fetch or self._progress)

    def _is_same_on_all_ranks(self) -> bool:
        """Tell whether the sampler is one of torch's that knows nothing of ranks."""
        *_, sampler = layout.samplers(self._loader)
        return type(sampler) in (RandomSampler, SequentialSampler, WeightedRandomSampler)

    def _skip_to(self, position: int) -> None:
        """Go on to a batch of this epoch, when there is no saved state to take it from."""
        if position < self._progress.position:
            self._progress.start(self.epoch)
            self._batches = None
        if not self._is_iterable and position != self._progress.position:
            self._progress.position, self._batches = position, None
        skipped = itertools.islice(
            self._rest_of_epoch(), max(0, position - self._progress.position)
        )
        collections.deque(skipped, maxlen=0)

    def _state_at(self, progress: Progress) -> dict[str, Any]:
        rank, ranks = layout.rank_of(self._loader)
        state = {"version": _VERSION, "rank": rank, "ranks": ranks, "settings": self._settings}
        state["fixed_seeds"] = self._fixed_seeds
        streams = [loadable(cursor) for cursor in progress.streams]
        return copy.deepcopy(state | vars(progress) | {"streams": streams})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to the saved batch. A state that does not fit raises before anything is changed."""
        self._check(state_dict)
        saved = Progress(**copy.deepcopy({name: state_dict[name] for name in _FIELDS}))
        rank, ranks = layout.rank_of(self._loader)
        if state_dict["ranks"] != ranks:
            saved = self._on_other_ranks(saved, state_dict, ranks)
        elif state_dict["rank"] != rank:
            saved = self._from_other_rank(saved, state_dict["rank"], rank)
        elif self._is_iterable and state_dict["fixed_seeds"] != self._fixed_seeds:
            warnings.warn(
                "The Hugging Face dataset has other seeds than when it was saved, so the run won't "
                "continue bit for bit. Pass a fixed seed= to shuffle and interleave_datasets.",
                stacklevel=2,
            )
        self._progress, self._batches, self._before_fetch = saved, None, None

    def _on_other_ranks(self, saved: Progress, state: Mapping[str, Any], ranks: int) -> Progress:
        if self._is_reshardable(state):
            saved.offset += saved.position * (state["settings"]["batch size"] or 1) * state["ranks"]
            return dataclasses.replace(saved, position=0, checksum=None)
        warnings.warn(
            f"The loader was saved on {state['ranks']} ranks, and there are {ranks}. Only a "
            f"DistributedSampler's epoch can be divided anew, so epoch {saved.epoch} starts from "
            "its beginning, and the run won't continue bit for bit.",
            stacklevel=3,
        )
        return Progress(self._progress.seed, self._progress.own_seeds, saved.epoch)

    def _from_other_rank(self, saved: Progress, saved_rank: int, rank: int) -> Progress:
        """Take the position from a state that only one rank saved. The rest is that rank's own."""
        mine = self._progress
        if saved.streams or (saved.seed, saved.own_seeds) != (mine.seed, mine.own_seeds):
            warnings.warn(
                f"Rank {rank} was given the loader state of rank {saved_rank}, so the run may not "
                "continue bit for bit. Save each rank's own, as CheckpointManager does with "
                "process_group=.",
                stacklevel=3,
            )
        streams = [cursor | {"shortcut": None} for cursor in saved.streams]
        return dataclasses.replace(
            saved,
            seed=mine.seed,
            own_seeds=mine.own_seeds,
            checksum=None,
            streams=streams,
            previous_stream=None,
        )

    def _is_reshardable(self, state: Mapping[str, Any]) -> bool:
        name = "DistributedSampler"
        return bool(state["settings"][name] and self._settings[name])

    def _check(self, state_dict: Mapping[str, Any]) -> None:
        version = state_dict.get("version") if isinstance(state_dict, Mapping) else None
        if version != _VERSION or not state_dict.keys() >= _KEYS:
            raise ValueError(
                f"Expected the state_dict() of a ResumableLoader, version {_VERSION}; got version "
                f"{version!r}. If a later ckptio wrote it, upgrade."
            )
        saved, given = dict(state_dict["settings"]), dict(self._settings)
        if state_dict["ranks"] != layout.rank_of(self._loader)[1]:
            if not self._is_reshardable(state_dict):
                return  # The epoch starts again, so no position can be misread.
            del given["batch size"]  # The position is kept in samples.
        elif state_dict["position"] and (self._is_iterable or state_dict["streams"]):
            name = "number of workers for an iterable dataset"  # Each has a stream of its own.
            saved[name] = len(state_dict["streams"])
            given[name] = (self._loader.num_workers or 1) if self._is_iterable else None
        if changed := [name for name in given if saved[name] != given[name]]:
            facts = ", and ".join(f"its {n} was {saved[n]} and is now {given[n]}" for n in changed)
            raise ValueError(
                f"The loader has changed since it was saved: {facts}. Build it as before, or "
                f"restore without it and set loader.epoch = {state_dict['epoch']} to start that "
                "epoch again."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"loader": self._given.wrapper, "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        ResumableLoader.__init__(self, pickled["loader"], seed=pickled["state"]["seed"])
        self.load_state_dict(pickled["state"])


class _EpochSetter:
    def __init__(self, loader: ResumableLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.epoch = epoch


def _check_loader(loader: Any) -> None:
    if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
        raise TypeError(
            f"ResumableLoader takes a plain torch DataLoader, got {type(loader).__name__}. It does "
            "the iterating itself, so a subclass's own __iter__ would be left out."
        )
    if isinstance(loader.dataset, IterDataPipe):
        raise TypeError("ResumableLoader can't shard a DataPipe. Use an IterableDataset.")
    if loader.num_workers and not loader.in_order:
        raise ValueError(
            "With in_order=False the order of the batches depends on timing, so it can't be "
            "resumed. Leave in_order at True."
        )


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
