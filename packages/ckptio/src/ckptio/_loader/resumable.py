"""`ResumableLoader`: keep the place in a loader's epochs, save it and restore it."""

import contextlib
import copy
import operator
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ckptio._loader import compat, layout, stored
from ckptio._loader.epochs import Epochs
from ckptio._loader.generators import Generators
from ckptio._loader.looks import is_certain_look
from ckptio._loader.passes import Pass
from ckptio._loader.source import Record
from ckptio._loader.sources import Setup


class ResumableLoader:
    """Wraps a loader so that it resumes at any batch, random augmentation included.

    It gives the batches that the bare loader would, and has its attributes. Each `iter` starts an
    epoch, for which it calls `set_epoch` on the sampler and the dataset. The first `iter` after a
    restore goes on with the saved epoch.

    Args:
        loader: A `torch.utils.data.DataLoader`, or anything else that can be iterated over again.
        seed: Seed each batch by its position, so that it does not depend on the number of workers.
            A restored state brings its own choice.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> loader = ResumableLoader(DataLoader(range(6), batch_size=2))
        >>> for batch in loader:
        ...     state = loader.state_dict()
        ...     break
        >>> resumed = ResumableLoader(DataLoader(range(6), batch_size=2))
        >>> resumed.load_state_dict(state)
        >>> list(enumerate(resumed, resumed.position)), resumed.epoch
        ([(1, tensor([2, 3])), (2, tensor([4, 5]))], 1)
    """

    _loader: Any
    _seed: int | None
    _setup: Setup
    _epochs: Epochs
    # The state before the latest batch, which is taken once `control` asks for it.
    _previous: Record | None
    _keeps_previous: bool
    _listeners: weakref.WeakSet[Any]  # Their `on_batch` is called with the loader and each batch.
    _is_stand_in = False  # As `control.stand_in` makes it.

    def __init__(self, loader: Any, *, seed: int | None = None) -> None:
        self._loader = loader
        self._seed = None if seed is None else _integer("seed", seed)
        self._setup = Setup(loader, self._seed, is_seeded=seed is not None)
        self._epochs = Epochs(self._setup.source)
        self._previous = None
        self._keeps_previous = False
        self._listeners = weakref.WeakSet()

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It goes up when a loop runs out, or the next one starts.

        Set it to make the next loop start that epoch. A loop that is in that epoch goes on.
        """
        return self._epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        epoch = _integer("epoch", epoch)
        if epoch < 0:
            raise ValueError(f"epoch must be 0 or more, got {epoch}.")
        self._epochs.go_to(epoch)

    @property
    def position(self) -> int:
        """The batches of this epoch that have been handed out, and 0 between two loops.

        `enumerate(loader, loader.position)` counts on after a restore.
        """
        return self._epochs.position

    @property
    def sampler(self) -> Any:
        """The loader's sampler, with a `set_epoch` that sets `epoch`. Lightning calls that."""
        return _Sampler(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"ResumableLoader has no attribute {name!r}.")
        value = getattr(self._loader, name)
        return self.sampler.set_epoch if name == "set_epoch" else value

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    def __len__(self) -> int:
        return len(self._setup.loader)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        if is_certain_look(caller) and (batches_seen := self._epochs.look_again()):
            return iter(batches_seen)
        batches = _Batches(self)
        if not compat.only_tests_iterability(caller):
            batches.begin()
        return batches

    def state_dict(self) -> dict[str, Any]:
        return self._with_header(self._epochs.state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to the saved batch, and put back the generators that loading draws from.

        A state that does not fit raises before anything is changed.
        """
        setup = self._setup_for(state_dict)
        state = copy.deepcopy(stored.read(state_dict, setup))
        state = stored.for_this_rank(state, setup)
        self._setup = setup
        self._previous = None
        self._epochs.source = setup.source
        self._epochs.load(state)

    def _setup_for(self, state_dict: Mapping[str, Any]) -> Setup:
        is_seeded = stored.is_seeded(state_dict)
        if is_seeded == self._setup.is_seeded:
            return self._setup
        try:
            return Setup(self._loader, self._seed, is_seeded=is_seeded)
        except TypeError:
            return self._setup  # It is another kind of loader now, as `stored.read` will say.

    def _with_header(self, state: Record) -> dict[str, Any]:
        return dict(_copied(stored.header(self._setup) | state))

    def __getstate__(self) -> dict[str, Any]:
        return {"loader": self._loader, "seed": self._seed, "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        seed = pickled.get("seed", pickled["state"].get("seed"))
        ResumableLoader.__init__(self, pickled["loader"], seed=seed)
        with Generators.globals().preserved():
            self.load_state_dict(pickled["state"])


class _Batches:
    """An iterator. It follows a restore, and tells the loader when the script lets go of it."""

    def __init__(self, loader: ResumableLoader) -> None:
        self._loader = loader
        self._epochs = loader._epochs
        self._pass: Pass | None = None
        self._restarts = -1
        self._length: int | None = None
        self._has_ended = False
        self._wrappers_loop: contextlib.ExitStack | None = None
        self._process = os.getpid()

    def begin(self) -> Pass:
        self._pass = self._epochs.begin()
        self._restarts = self._epochs.restarts
        self._length = layout.length(self._loader)
        return self._pass

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        loader = self._loader
        current = self._pass
        if current is None or self._restarts != self._epochs.restarts:
            current = self.begin()
        wrapper = loader._setup.wrapper
        if self._wrappers_loop is None:
            self._wrappers_loop = contextlib.ExitStack()
            self._wrappers_loop.enter_context(wrapper.looping())
        if loader._keeps_previous:
            loader._previous = self._epochs.state()
        try:
            batch = self._epochs.fetch(current, sys._getframe(1))
        except StopIteration:
            self._has_ended = True
            self._wrappers_loop.close()
            raise
        for listener in list(loader._listeners) if loader._listeners else ():
            listener.on_batch(loader, batch)
        return wrapper.deliver(batch, is_last=current.number("position") == self._length)

    def __del__(self) -> None:
        if self._process != os.getpid() or sys.is_finalizing():
            return  # A forked worker must not touch its parent's workers.
        if self._wrappers_loop is not None:
            self._wrappers_loop.close()
        if self._pass is not None and self._restarts == self._epochs.restarts:
            self._epochs.drop(self._pass)


class _Sampler:
    """Stands for the loader's sampler, also if that has no `set_epoch`, or there is none."""

    def __init__(self, loader: ResumableLoader) -> None:
        vars(self).update(_resumable=loader, _own=getattr(loader._loader, "sampler", None))

    def set_epoch(self, epoch: int) -> None:
        if self._resumable._is_stand_in and hasattr(self._own, "set_epoch"):
            self._own.set_epoch(epoch)
        self._resumable.epoch = epoch

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._own)  # For `isinstance(loader.sampler, DistributedSampler)`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._own, name, value)

    def __len__(self) -> int:
        return len(self._own)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._own.__reduce_ex__(protocol)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        yield from self._own


def _copied(value: Any) -> Any:
    """Copy the dicts and lists. Nothing changes the rest, and `deepcopy` would be slow on it."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return [_copied(each) for each in value] if type(value) is list else value


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
