"""The table of handlers. To support a kind of object, write its handler and list it here."""

from collections.abc import Mapping
from typing import Any

from ckptio._state.entries import Handler, State
from ckptio._state.handlers import loaders, modules, optimizers, plain, randomness, stateful

# The first one that matches a value handles it.
HANDLERS: tuple[type[Handler], ...] = (
    plain.TensorHandler,
    modules.ModuleHandler,
    optimizers.OptimizerHandler,
    stateful.SchedulerHandler,
    stateful.ScalerHandler,
    randomness.RNGStateHandler,
    randomness.GeneratorHandler,
    loaders.ResumableLoaderHandler,
    loaders.ForeignLoaderHandler,
    loaders.BareLoaderHandler,
    stateful.StatefulHandler,
    plain.PlainHandler,
)


def resolve(mapping: Mapping[str, Any]) -> State:
    """Give each entry its handler. Raise `TypeError` if one can't be in a state."""
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"The state must be a mapping, as {{'model': model}}; got {type(mapping).__name__}."
        )
    entries = []
    for name, value in mapping.items():
        handler = next(each for each in HANDLERS if each.matches(value))
        entries.append(handler(name, value))
    return State(mapping, entries)
