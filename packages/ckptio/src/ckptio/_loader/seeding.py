"""Seed the generators that loading draws from, and leave them as the training loop had them."""

import contextlib
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from ckptio._loader.reachable import reachable

T = TypeVar("T")


def derive(*parts: object) -> int:
    """Return a seed of 63 bits. Checkpoints rely on this function, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


class Generators(dict[str, Any]):
    """Random number generators by name."""

    @classmethod
    def globals(cls) -> "Generators":
        """Return Python's, NumPy's and torch's on the CPU."""
        found = cls(python=random, torch=torch.default_generator)
        if numpy := sys.modules.get("numpy"):
            found["numpy"] = numpy.random
        return found

    @classmethod
    def of(cls, owner: object, *, skip: object = None) -> "Generators":
        """Return those that `owner` holds, such as `self.rng` in one of a dataset's transforms."""
        return cls(item for item in reachable(owner, skip=skip) if _is_own_generator(item[1]))

    def with_globals(self) -> "Generators":
        return Generators(self | self.globals())

    def seed(self, *parts: object) -> None:
        for name, generator in self.items():
            _seed(generator, derive(name, *parts))

    def seed_each(self, seeds: Mapping[str, int], epoch: int) -> None:
        """Seed each one from its own seed, so that those that were equal on two ranks stay so."""
        for name, generator in self.items():
            _seed(generator, derive(seeds.get(name), epoch))

    def own_seeds(self, seed: int | None) -> dict[str, int]:
        """Return a seed for each, which stands for its present state."""
        states = self.states().items()
        plain = {name: each.tolist() if torch.is_tensor(each) else each for name, each in states}
        return {name: derive(seed, pickle.dumps(state, 4)) for name, state in plain.items()}

    def states(self) -> dict[str, Any]:
        return {name: _get_state(generator) for name, generator in self.items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.keys():
            _set_state(self[name], states[name])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo the block's seeding and draws. A worker has no training loop to undo them for."""
        states = {} if get_worker_info() else self.states()
        try:
            yield
        finally:
            self.set_states(states)

    def isolate(self, items: Iterator[T]) -> Iterator[T]:
        """Run `items` as if it had these generators to itself. It must not yield None."""
        states: dict[str, Any] = {}
        while True:
            with self.preserved():
                self.set_states(states)
                if (item := next(items, None)) is None:
                    return
                states = self.states()
            yield item


class Seeded:
    """Calls a function with the global generators and all of its own under a seed."""

    def __init__(self, function: Callable[[Any], Any], owner: object) -> None:
        self._function, self._owner = function, owner
        self._generators: Generators | None = None

    def forget_generators(self) -> None:
        """Look for them again at the next call."""
        self._generators = None

    def __call__(self, seed: int, argument: Any) -> Any:
        if self._generators is not None:
            return self._call(self._generators, seed, argument)
        # Some create their generator on first use, as transformers' collators do. That call ran
        # with an unseeded generator, so it is repeated.
        before = Generators.of(self._owner).with_globals()
        result = self._call(before, seed, argument)
        self._generators = after = Generators.of(self._owner).with_globals()
        return result if after.keys() <= before.keys() else self._call(after, seed, argument)

    def _call(self, generators: Generators, seed: int, argument: Any) -> Any:
        with generators.preserved():
            generators.seed(seed)
            return self._function(argument)


def _is_own_generator(value: Any) -> bool:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, torch.Generator):
        return value.device.type == "cpu" and value is not torch.default_generator
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom) and value.random != random.random
    if numpy and issubclass(kind, numpy.random.RandomState):
        return bool(value.rand != numpy.random.rand)
    return numpy is not None and issubclass(kind, numpy.random.Generator)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "getstate"):
        generator.seed(seed)
    elif hasattr(generator, "get_state"):
        generator.seed(divmod(seed, 2**32))
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
