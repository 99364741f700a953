"""Seed generators by position, for `seed=`, and leave them as the training loop had them."""

import contextlib
import dataclasses
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from ckptio._base.generators import get_state, set_state
from ckptio._loader.generators import Generators, Search, State
from ckptio._loader.tape import Tape

T = TypeVar("T")


def derive(*parts: object) -> int:
    """Return a seed of 63 bits. Checkpoints rely on this function, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


@dataclasses.dataclass
class Seeds:
    """What a seeded run derives its seeds from. The field names are part of the stored format.

    Attributes:
        seed: The seed of the global generators, and of those that a batch draws from.
        own_seeds: The seed of each generator that the sampler or an iterable dataset holds.
        twins: For a generator that started equal to another, the other's name. They get the same
            seeds. It is None in a run whose state was of version 1, where each gets its own.
    """

    seed: int
    own_seeds: dict[str, int]
    twins: dict[str, str] | None

    @classmethod
    def new(cls, seed: int | None, own: Generators, of_batches: Generators) -> "Seeds":
        """Derive them. `seed` is None if only a restored state has made this a seeded run."""
        own_seeds = {}
        for name, generator in own.items():
            state = get_state(generator)
            plain = state.tolist() if torch.is_tensor(state) else state
            own_seeds[name] = derive(seed, pickle.dumps(plain, 4))
        return cls(
            torch.initial_seed() if seed is None else seed, own_seeds, twins_among(of_batches)
        )

    def seed_own(self, generators: Generators, epoch: int) -> None:
        """Seed each one from its own seed, so that those that were equal on two ranks stay so."""
        for name, generator in generators.items():
            _seed(generator, derive(self.own_seeds.get(name), epoch))


def seed_all(
    generators: Generators, *parts: object, twins: Mapping[str, str] | None = None
) -> None:
    for name, generator in generators.items():
        _seed(generator, derive((twins or {}).get(name, name), *parts))


def twins_among(generators: Generators) -> dict[str, str]:
    first_with: dict[State, str] = {}
    firsts = {n: first_with.setdefault(state, n) for n, state in generators.states().items()}
    return {name: first for name, first in firsts.items() if first != name}


def undone(generators: Generators) -> contextlib.AbstractContextManager[None]:
    """Undo the block's seeding and draws. A worker has no training loop to undo them for."""
    return contextlib.nullcontext() if get_worker_info() else generators.preserved()


class Isolation(Tape):
    """Runs its steps as if they had the generators to themselves, so there is nothing to record."""

    def __init__(self, generators: Generators) -> None:
        super().__init__(generators)
        self._states: dict[str, Any] = {}

    def run(self, action: Callable[[], T]) -> T:
        with undone(self.generators):
            for name in self._states.keys() & self.generators.keys():
                set_state(self.generators[name], self._states[name])
            result = action()
            self._states = {name: get_state(each) for name, each in self.generators.items()}
        return result

    def skip(self, items: Iterator[Any], count: int) -> None:
        self.run(lambda: next(itertools.islice(items, count - 1, None)))

    def record(self) -> None:
        return None


class Seeded:
    """Calls a function with the global generators and those of its owner under a seed."""

    def __init__(self, function: Callable[[Any], Any], owner: Search, seeds: Seeds) -> None:
        self._function = function
        self._owner = owner
        self._twins = seeds.twins
        self._generators: Generators | None = None

    def add_twins(self) -> None:
        """Take in the generators that `worker_init_fn` has made equal."""
        if self._twins is not None:
            self._twins = self._twins | twins_among(self._owner.find())

    def forget_generators(self) -> None:
        """Look for them again at the next call."""
        self._generators = None

    def __call__(self, seed: int, argument: Any) -> Any:
        if self._generators is not None:
            return self._call(self._generators, seed, argument)
        # Some create their generator on first use, as transformers' collators do. That call ran
        # with an unseeded generator, so it is repeated.
        before = self._owner.find().with_globals()
        result = self._call(before, seed, argument)
        after = self._owner.current().with_globals()
        self._generators = after
        return result if after.keys() <= before.keys() else self._call(after, seed, argument)

    def _call(self, generators: Generators, seed: int, argument: Any) -> Any:
        with undone(generators):
            seed_all(generators, seed, twins=self._twins)
            return self._function(argument)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "getstate"):
        generator.seed(seed)
    elif hasattr(generator, "get_state"):
        generator.seed(divmod(seed, 2**32))
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
