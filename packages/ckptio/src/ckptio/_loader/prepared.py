"""The wrappers that accelerate and Fabric put around a DataLoader, behind one interface.

It has every private name of theirs that ckptio uses, and imports neither. They were checked against
accelerate 1.10 to 1.16, and Lightning 2.6.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

T = TypeVar("T")


class Prepared:
    """A DataLoader as a loop iterates over it. This base class is for one with no wrapper.

    Attributes:
        inner: The DataLoader inside the wrapper.
        is_dispatcher: Whether rank 0 reads for all ranks.
        passes_on: Whether it gives one batch for each of `inner`'s.
    """

    is_dispatcher = False
    passes_on = True

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = self.inner = wrapper

    def own_share(self) -> Any:
        """Return a DataLoader that gives this rank its batches without the wrapper's help."""
        return self.inner

    def shared(self, value: T) -> T:
        """Return rank 0's value, if the wrapper relies on all ranks drawing one order."""
        return value

    def looping(self) -> contextlib.AbstractContextManager[None]:
        """Do what the wrapper does before and after a loop over it."""
        return contextlib.nullcontext()

    def deliver(self, batch: Any, *, is_last: bool) -> Any:
        """Do what the wrapper does to a batch, such as moving it to the device."""
        return batch


class Fabric(Prepared):
    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.inner = wrapper._dataloader

    def deliver(self, batch: Any, *, is_last: bool) -> Any:
        move = sys.modules[type(self.wrapper).__module__].move_data_to_device
        return batch if self.wrapper.device is None else move(batch, self.wrapper.device)

    def place(self, *, has_finished: bool) -> tuple[int, bool]:
        """Return the wrapper's epoch, and whether a loop is in it. `has_finished` is `inner`'s."""
        loops = self.wrapper._num_iter_calls
        return (loops, False) if has_finished or not loops else (loops - 1, True)

    def go_to(self, epoch: int, *, is_used_up: bool) -> None:
        """Make the next loop one over `epoch`. If that `is_used_up`, it will have no batches."""
        self.wrapper._num_iter_calls = epoch


class Accelerate(Prepared):
    """It loads a batch before it hands out the one before."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.inner = wrapper.base_dataloader
        self.is_dispatcher = type(wrapper).__name__ == "DataLoaderDispatcher"
        self.passes_on = not self.is_dispatcher or wrapper.state.num_processes == 1
        self._device = wrapper.state.device if self.is_dispatcher else wrapper.device

    def own_share(self) -> Any:
        if self.passes_on:
            return self.inner
        state = self.wrapper.state
        # A dispatcher reads on rank 0 and sends out the parts. Here each rank reads for itself.
        loader = copy.copy(self.inner)
        splits = self.wrapper.split_batches
        if not (isinstance(loader.dataset, IterableDataset) and loader.batch_size):
            raise TypeError(
                "ResumableLoader can stand in for accelerate's dispatch_batches only over an "
                "iterable dataset with a batch size. Pass dispatch_batches=False."
            )
        vars(loader)["dataset"] = sys.modules["accelerate.data_loader"].IterableDatasetShard(
            loader.dataset,
            loader.batch_size,
            loader.drop_last,
            state.num_processes,
            state.process_index,
            splits,
        )
        vars(loader)["batch_size"] //= state.num_processes if splits else 1
        return loader

    def shared(self, value: T) -> T:
        first: T = sys.modules["accelerate.utils"].broadcast_object_list([value])[0]
        return first

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self.wrapper.begin()
        try:
            yield
        finally:
            self.wrapper.end()

    def deliver(self, batch: Any, *, is_last: bool) -> Any:
        self.wrapper.end_of_dataloader = is_last  # `accumulate` then steps the optimizer.
        if self._device is None:
            return batch
        send = sys.modules["accelerate.utils"].send_to_device
        return send(batch, self._device, non_blocking=self.wrapper._non_blocking)

    def state_in_loop(self) -> tuple[Any, int, bool]:
        """Return its state, the batches that this state lacks, and whether none is left."""
        missing = 0
        if not (self.is_dispatcher or "adjust_state_dict_for_prefetch" in vars(type(self.wrapper))):
            # Older versions take off a batch for each other rank, as only a dispatcher must.
            missing = sys.modules["accelerate"].PartialState().num_processes - 1
        return self.wrapper.state_dict(), missing, self.wrapper.end_of_dataloader

    def place(self, *, has_finished: bool) -> tuple[int, bool]:
        open_loaders = self.wrapper.gradient_state.dataloader_references
        return self.wrapper.iteration, any(each is self.wrapper for each in open_loaders)

    def go_to(self, epoch: int, *, is_used_up: bool) -> None:
        self.wrapper.iteration = epoch + is_used_up  # It does not count an empty loop.


def prepared(value: object) -> Accelerate | Fabric | None:
    """Return the interface to `value` if it is one of those wrappers."""
    kind = type(value)  # accelerate's pose as the DataLoader inside, through `__class__`.
    if kind.__module__ == "accelerate.data_loader" and hasattr(value, "base_dataloader"):
        return Accelerate(value)
    return Fabric(value) if kind.__name__ == "_FabricDataLoader" else None


def is_split_by_reading(dataset: object) -> bool:
    """Tell whether every rank reads this whole stream, and keeps its own part of it."""
    return type(dataset).__name__ == "IterableDatasetShard"


def is_seeded_by_epoch(sampler: object) -> bool:
    return type(sampler).__name__ == "SeedableRandomSampler"


def wrapped_sampler(sampler: object) -> object:
    """Return the user's sampler inside the wrapper that Lightning adds under DDP, or None."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def place_of_sampler(nested: list[Any]) -> tuple[object, str]:
    """Return the object and the attribute that hold the innermost of these nested samplers."""
    if type(nested[-1]).__name__ == "DistributedSamplerWrapper":  # Lightning's, around the user's.
        return nested[-1].dataset, "_sampler"
    return nested[-2] if len(nested) > 1 else None, "sampler"
