"""Find out what a buffer's value depends on, by building the module again."""

import copy
import enum
import inspect
import logging
from typing import Any

import torch

from tunecb import _lightning_compat, _random

_logger = logging.getLogger("tunecb")


class Cause(enum.Enum):
    """Why two attempts have built a buffer differently."""

    CONFIG = enum.auto()
    CHANCE = enum.auto()
    UNSEEDABLE = enum.auto()  # It is drawn from a generator that no global seed reaches.


class Rebuilds:
    """Builds the module from its hyperparameters, as `load_from_checkpoint` does, when asked."""

    def __init__(self, module: Any, old_hyperparameters: Any) -> None:
        self._module = module
        self._recipes = {
            "new": (module.hparams, 0),
            "new again": (module.hparams, 0),
            "other seed": (module.hparams, 1),
            "old": (old_hyperparameters, 0),
        }
        self._buffers: dict[str, dict[str, torch.Tensor]] = {}

    def cause(self, name: str, built: torch.Tensor) -> Cause | None:
        """Return None if the builds don't tell, as for a buffer that the module's `setup` fills."""
        new = self._buffer("new", name)
        if new is None:
            return None
        if _equal(new, built):
            return Cause.CONFIG
        if not _equal(new, self._buffer("new again", name)):
            return Cause.UNSEEDABLE
        is_random = not _equal(new, self._buffer("other seed", name))
        if is_random and _equal(new, self._buffer("old", name)):
            return Cause.CHANCE
        return None

    def _buffer(self, recipe: str, name: str) -> torch.Tensor | None:
        if recipe not in self._buffers:
            self._buffers[recipe] = self._build(*self._recipes[recipe])
        return self._buffers[recipe].get(name)

    def _build(self, hyperparameters: Any, seed: int) -> dict[str, torch.Tensor]:
        cls = type(self._module)
        try:
            # A copy, because the hyperparameters may hold a part of the live model.
            given = _lightning_compat.init_arguments(self._module, copy.deepcopy(hyperparameters))
            arguments = _arguments_for(cls, given)
            with _random.seeded(seed):
                return dict(cls(**arguments).named_buffers())
        except Exception:
            _logger.debug("%s can't be built from its hyperparameters.", cls, exc_info=True)
            return {}


def _arguments_for(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """Raise KeyError for an argument that was not saved, as its default may not be its value."""
    arguments = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments.update(given)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            arguments[name] = given[name]
    return arguments


def _equal(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    return second is not None and torch.equal(first.cpu(), second.cpu())
