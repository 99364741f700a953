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
    return [_capture_one(source) for source in sources]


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
