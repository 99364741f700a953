"""Random number generators."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptio._state import rng
from ckptio._state.entries import Handler
from ckptio._state.handlers.stateful import StatefulHandler


class RNGStateHandler(StatefulHandler):
    is_per_rank = True
    is_random_state = True

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, rng.RNGState)

    def check(self, saved: Mapping[str, Any]) -> None:
        rng.check_state(self.value, saved)


class GeneratorHandler(Handler):
    """Refuses a bare generator, which a restore would replace and not set."""

    def __init__(self, name: str, value: Any) -> None:
        raise TypeError(f"state[{name!r}] is a generator. Pass it to RNGState(...) instead.")

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, torch.Generator)
