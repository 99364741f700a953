"""The indices of one loop's batches: draw them, draw them again, and check them."""

import collections
import contextlib
import copy
import functools
import reprlib
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from ckptio._loader import layout
from ckptio._loader.checksum import checksum
from ckptio._loader.reachable import attributes
from ckptio._loader.source import NotRepeatable, Record
from ckptio._loader.tape import Tape

HEAD = 32  # A record has the checksums of so many first batches, and of the last that was drawn.


class Order:
    """Runs the sampler on a tape. It is ahead of the loop by what the workers prefetch."""

    def __init__(self, loader: DataLoader[Any], tape: Tape, offset: int, *, twice: bool) -> None:
        """Start a pass. With `twice`, start another at the first draw, as torch does."""
        self._loader = loader
        self._tape = tape
        self._summary = sampler_summary(loader)
        self._epochs = [each.epoch for each in layout.numbered_samplers(loader)]
        self._new_pass: Callable[[], Iterator[Any]] = functools.partial(
            iter, sampler_from(loader, offset)
        )
        self._indices = tape.run(self._new_pass)
        self._twice = self._needs_second_pass = twice
        self._drawn = 0
        self._is_used_up = False
        self._head: list[Any] = []
        self._head_checksum: int | None = None
        self._last: Any = None
        self._ahead: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        while self._ahead or self._draw():
            yield self._ahead.popleft()

    def has_changed_sampler(self) -> bool:
        """Tell whether the next pass may depend on this one, as after an in-place shuffle."""
        return sampler_summary(self._loader) != self._summary

    def record(self) -> Record:
        if self._head_checksum is None:
            self._head_checksum = checksum(self._head)
        return {
            "tape": self._tape.record(),
            "epochs": self._epochs,
            "twice": self._twice,
            "drawn": self._drawn,
            "is_used_up": self._is_used_up,
            "head": self._head_checksum,
            "last": checksum(self._last),
        }

    def seek(self, first: int, record: Record) -> None:
        """Draw as far as a loop had, and keep the batches from `first` on."""
        saved = record.get("order", {})
        drawn = max(record["position"], saved.get("drawn", 0))
        while self._drawn < min(drawn, HEAD) and self._draw():
            pass
        self._skip_to(min(first, drawn - 1))
        while (self._drawn < drawn or saved.get("is_used_up")) and self._draw():
            pass
        while self._ahead and self._drawn - len(self._ahead) < first:
            self._ahead.popleft()
        now = self.record()
        is_same = all(saved.get(name) in (None, now[name]) for name in ("head", "last"))
        if saved and (self._drawn < record["position"] or not is_same):
            raise NotRepeatable(
                f"The sampler's order for epoch {record['epoch']} is not the one that was saved, "
                "so some samples would be repeated and others missed. Build the sampler as before, "
                "and let its order depend only on set_epoch and on seeded or lasting generators. "
                + NotRepeatable.WAY_OUT
            )

    def _draw(self) -> bool:
        """Draw one more batch, and tell whether there was one."""
        if self._is_used_up:
            return False
        if self._needs_second_pass:
            self._needs_second_pass = False
            self._indices = self._tape.run(self._new_pass)
        try:
            indices = self._tape.run(self._indices.__next__)
        except StopIteration:
            self._is_used_up = True
            return False
        # A batch sampler may fill the same list again.
        self._last = indices.copy() if isinstance(indices, list) else indices
        self._ahead.append(self._last)
        self._drawn += 1
        if self._drawn <= HEAD:
            self._head.append(self._last)
            self._head_checksum = None
        return True

    def _skip_to(self, position: int) -> None:
        if position > self._drawn and not self._is_used_up:
            self._ahead.clear()
            with contextlib.suppress(StopIteration):
                self._tape.skip(self._indices, position - self._drawn)
                self._drawn = position


def sampler_summary(loader: DataLoader[Any]) -> list[str]:
    """Describe the samplers' attributes briefly, but for the epoch that `set_epoch` sets."""
    return [
        reprlib.repr(value)
        for sampler in layout.samplers(loader)
        for name, value in attributes(sampler).items()
        if value is not loader.dataset and not ("epoch" in name and hasattr(sampler, "set_epoch"))
    ]


def sampler_from(loader: DataLoader[Any], offset: int) -> Any:
    """Return the index sampler of an epoch whose first `offset` samples have been handed out."""
    sampler = layout.index_sampler(loader)
    if not offset:
        return sampler
    shared = layout.distributed_sampler(loader)
    rest = Rest(sampler.sampler, offset) if shared is None else _share_of_rest(shared, offset)
    if loader.batch_sampler is None:
        return rest
    return BatchSampler(rest, sampler.batch_size, sampler.drop_last)


class Rest:
    """A sampler's order from sample `offset` on. It draws only when the sampler would."""

    def __init__(self, sampler: Any, offset: int) -> None:
        self.sampler = sampler
        self._offset = offset

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self._offset, None)

    def __len__(self) -> int:
        return max(len(self.sampler) - self._offset, 0)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


def _share_of_rest(sampler: Any, offset: int) -> list[int]:
    """Return this rank's share of a DistributedSampler's epoch, from sample `offset` on."""
    whole = copy.copy(sampler)
    whole.rank = 0
    whole.num_replicas = 1
    whole.num_samples = whole.total_size = len(sampler.dataset)
    order = list(whole)
    rest = order[offset:]
    if sampler.drop_last:
        del rest[len(rest) - len(rest) % sampler.num_replicas :]
    rest += islice(cycle(order), -len(rest) % sampler.num_replicas)
    return rest[sampler.rank :: sampler.num_replicas]
