"""Find the generators that loading draws from, and read and set their states."""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import random
import struct
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch

from ckptio._base.generators import get_state, set_state
from ckptio._loader.reachable import LEAVES, Samples, attributes, reachable

T = TypeVar("T")

# A generator's kind, and then bytes and numbers. That is quick to compare and to send to another
# process, and it loads under `weights_only`.
State = tuple[Any, ...]
States = Mapping[str, State]

FEW = 32  # So many generators can be read for each batch, at no cost that shows.
_FEW_OBJECTS = 1000  # So many objects can be checked for a new generator.
_WORDS = struct.Struct("<625I")


class Generators(dict[str, Any]):
    """Random number generators by name."""

    @classmethod
    def globals(cls) -> "Generators":
        """Return Python's, NumPy's and torch's."""
        found = cls(python=random, **cls.of_torch())
        if numpy := sys.modules.get("numpy"):
            found["numpy"] = numpy.random
        return found

    @classmethod
    def of_torch(cls) -> "Generators":
        """Return torch's on the CPU, and on a GPU that is the default device."""
        found = cls(torch=torch.default_generator)
        if default_generator() is not torch.default_generator:
            found["cuda"] = default_generator()
        return found

    @classmethod
    def of_device(cls) -> "Generators":
        """Return the current GPU's, if one is in use."""
        if not torch.cuda.is_initialized():
            return cls()
        return cls(cuda=torch.cuda.default_generators[torch.cuda.current_device()])

    def with_globals(self) -> "Generators":
        return Generators(self | self.globals())

    def nearest(self) -> "Generators":
        return Generators(itertools.islice(self.items(), FEW))

    def under(self, prefix: str) -> "Generators":
        return Generators({prefix + name: generator for name, generator in self.items()})

    def states(self) -> dict[str, State]:
        return {name: packed_state(generator) for name, generator in self.items()}

    def set_states(self, states: States) -> None:
        for name in states.keys() & self.keys():
            set_packed_state(self[name], states[name])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo the block's seeding and draws."""
        states = {name: get_state(generator) for name, generator in self.items()}
        try:
            yield
        finally:
            for name, state in states.items():
                set_state(self[name], state)


class Search:
    """Keeps track of the generators that an object holds, such as `self.rng` in a transform.

    Attributes:
        objects: What the last walk has met, by path.
        awaited: States that were set for generators which don't exist yet. Some objects create
            theirs on first use, as transformers' collators do.
    """

    def __init__(self, root: object, skip: Collection[object] = ()) -> None:
        self.root = root
        self.skip = skip
        self.objects: dict[str, Any] = {}
        self.awaited: dict[str, State] = {}
        self._samples = Samples(_is_generator_class)
        self._found = Generators()
        self._holders: list[object] = []
        self._outline: object = None
        self._first_attributes: dict[str, dict[str, bool]] | None = None

    def find(self) -> Generators:
        """Walk the objects anew."""
        self.objects = dict(reachable(self.root, skip=self.skip, samples=self._samples))
        objects = self.objects.values()
        self._samples.keep_only(objects)
        kinds = set(filter(_is_generator_class, set(map(type, objects))))
        self._found = Generators(
            (path, each)
            for path, each in self.objects.items()
            if type(each) in kinds and _is_own(each)
        )
        self._holders = [*filter(_is_short_container, objects), *map(attributes, objects)]
        self._outline = self._outline_now()
        if self._first_attributes is None:
            self._first_attributes = {path: _unset(each) for path, each in self.objects.items()}
        return self._found

    def current(self) -> Generators:
        """Walk again only if one of the objects has a new part."""
        return self._found if self._outline == self._outline_now() else self.find()

    def forget(self) -> None:
        """Have `current` walk again, as the objects may have changed in any way."""
        self._outline = None

    @property
    def interval(self) -> int:
        """After how many batches it is cheap to read all the states again."""
        return 1 + len(self._found) // FEW + len(self.objects) // _FEW_OBJECTS

    def states(self) -> dict[str, State]:
        return self.awaited | self.current().states()

    def set_states(self, states: States) -> None:
        found = self.current()
        found.set_states(states)
        self.awaited = {name: states[name] for name in states if name not in found}

    def go_back(self, states: States) -> None:
        """Set all the states, and remove any generator that was created after they were read."""
        for path in self.current().keys() - states.keys():
            owner, _, name = path.rpartition(".")
            first = (self._first_attributes or {}).get(owner)
            now = attributes(self.objects.get(owner))
            if first is not None and first.get(name, True) and name in now:
                del now[name]
                now.update({name: None} if name in first else {})
        self.set_states({name: state for name, state in states.items() if name.startswith(".")})

    def run(self, action: Callable[[], T]) -> T:
        """Do `action`. If that creates an awaited generator, set its state and do it again."""
        if not self.awaited:
            return action()
        states = self.states()
        global_states = Generators.globals().states()
        result = action()
        if self.awaited.keys().isdisjoint(self.current()):
            return result
        self.go_back(states)
        Generators.globals().set_states(global_states)
        return action()

    def _outline_now(self) -> object:
        """Return how many parts the objects have, and the generators among those."""
        parts = gc.get_referents(*self._holders)
        counts = collections.Counter(map(type, parts))
        kinds = set(filter(_is_generator_class, counts))
        held = list(itertools.compress(parts, map(kinds.__contains__, map(type, parts))))
        return sum(count for kind, count in counts.items() if not issubclass(kind, LEAVES)), held

    def __reduce__(self) -> tuple[Any, ...]:
        return Search, (self.root, self.skip)


def default_generator() -> torch.Generator:
    """Return the generator that torch draws from if it is given no device."""
    device = torch.get_default_device()
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def new_generator() -> torch.Generator:
    """Return one that a DataLoader can draw from, which it does on the default device."""
    return torch.Generator(default_generator().device)


def all_states(search: Search) -> dict[str, State]:
    """Return the states of the generators that were found, and of the global ones."""
    return search.states() | Generators.globals().states()


def set_all_states(search: Search, states: States) -> None:
    Generators.globals().set_states(states)
    search.go_back(states)


def packed_state(generator: Any) -> State:
    state = get_state(generator)
    if isinstance(state, tuple):
        return "python", _WORDS.pack(*state[1]), state[2]
    if isinstance(state, dict):
        return tuple(_leaves(state))  # The first is the name of NumPy's bit generator.
    return "torch", ctypes.string_at(state.data_ptr(), len(state))


def set_packed_state(generator: Any, packed: State) -> None:
    """Set the state, unless the script now has another kind of generator in that place."""
    kind = packed[0]
    present = get_state(generator)
    if isinstance(present, tuple) and kind == "python":
        set_state(generator, (present[0], _WORDS.unpack(packed[1]), packed[2]))
    elif isinstance(present, dict) and kind == present["bit_generator"]:
        set_state(generator, _refilled(present, iter(packed)))
    elif torch.is_tensor(present) and kind == "torch":
        set_state(generator, torch.frombuffer(bytearray(packed[1]), dtype=torch.uint8))


def _leaves(state: dict[str, Any]) -> Iterator[object]:
    for value in state.values():
        if isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield value.tobytes() if hasattr(value, "tobytes") else value


def _refilled(model: dict[str, Any], leaves: Iterator[Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, value in model.items():
        if isinstance(value, dict):
            state[name] = _refilled(value, leaves)
        elif hasattr(value, "tobytes"):
            state[name] = sys.modules["numpy"].frombuffer(next(leaves), value.dtype)
        else:
            state[name] = next(leaves)
    return state


@functools.lru_cache(maxsize=4096)
def _is_generator_class(kind: type) -> bool:
    if issubclass(kind, torch.Generator | random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(kind, numpy.random.RandomState | numpy.random.Generator)


def _is_own(generator: Any) -> bool:
    """Tell whether a generator is on the CPU or the default device, and is no global one."""
    if isinstance(generator, torch.Generator):
        is_global = generator is torch.default_generator or generator is default_generator()
        return generator.device.type in ("cpu", torch.get_default_device().type) and not is_global
    if isinstance(generator, random.Random):
        return generator.random != random.random
    return bool(getattr(generator, "rand", None) != sys.modules["numpy"].random.rand)


def _is_short_container(value: Any) -> bool:
    return type(value) in (list, dict) and len(value) < _FEW_OBJECTS


def _unset(value: object) -> dict[str, bool]:
    return {name: each is None for name, each in attributes(value).copy().items()}
