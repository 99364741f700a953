"""`RNGState`."""

from collections.abc import Mapping
from typing import Any

from ckptio._state import rng
from ckptio._state.handlers.stateful import StatefulHandler


class RNGStateHandler(StatefulHandler):
    is_per_rank = True
    is_random_state = True

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, rng.RNGState)

    def check(self, saved: Mapping[str, Any]) -> None:
        rng.check_state(self.value, saved)

    def generators(self) -> tuple[object, ...]:
        return rng.generators_of(self.value)
