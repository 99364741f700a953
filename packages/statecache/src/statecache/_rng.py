"""Save and restore the random number generators that a training step uses."""

import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch


def capture(generators: Iterable[object], *, with_globals: bool) -> list[Callable[[], object]]:
    """Return functions that reset the generators to their current state. They can be reused."""
    sources = list(generators)
    if with_globals:
        sources += [random, torch.default_generator]
        if numpy := sys.modules.get("numpy"):
            sources.append(numpy.random)
        if torch.cuda.is_initialized():
            sources += torch.cuda.default_generators
    steps = [_capture_one(source) for source in sources]
    return steps + _capture_other_accelerator() if with_globals else steps


def is_generator(value: object) -> bool:
    """Tell whether it is a generator that has a state. SystemRandom has none."""
    kinds = [torch.Generator, random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    return isinstance(value, tuple(kinds)) and not isinstance(value, random.SystemRandom)


def _capture_other_accelerator() -> list[Callable[[], object]]:
    # In a CUDA build, asking for the accelerator could start the driver, which breaks a later fork.
    if torch.backends.cuda.is_built() or not torch.accelerator.is_available():
        return []
    kind = str(getattr(torch.accelerator.current_accelerator(), "type", ""))
    backend: Any = getattr(torch, kind, None)
    if (
        not hasattr(backend, "get_rng_state")
        or not getattr(backend, "is_initialized", lambda: True)()
    ):
        return []
    devices = range(backend.device_count())
    return [functools.partial(backend.set_rng_state, backend.get_rng_state(n), n) for n in devices]


def _capture_one(source: Any) -> Callable[[], object]:
    if hasattr(source, "bit_generator") and hasattr(source.bit_generator, "state"):  # NumPy.
        return functools.partial(setattr, source.bit_generator, "state", source.bit_generator.state)
    if hasattr(source, "get_state"):  # torch.Generator and numpy.random.RandomState.
        return functools.partial(source.set_state, source.get_state())
    if hasattr(source, "getstate"):
        return functools.partial(source.setstate, source.getstate())
    raise TypeError(
        "generators takes a torch.Generator, random.Random, numpy.random.Generator or "
        f"numpy.random.RandomState, got {type(source).__name__}."
    )
