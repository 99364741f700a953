"""Find out by trying whether a sampler draws random numbers."""

import copy
from collections.abc import Sequence
from typing import Any

from ckptio._state.checksums import checksum
from ckptio._state.rng import RNGState, preserving


def draws_an_order(sampler: Any, generators: Sequence[object]) -> bool:
    rng = RNGState(*generators)
    with preserving([rng]):
        before = checksum(rng.state_dict())
        next(iter(copy.copy(sampler)), None)
        return checksum(rng.state_dict()) != before
