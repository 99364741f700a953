"""The table of handlers. To support a kind of object, write its handler and list it here."""

from collections.abc import Mapping
from typing import Any

from ckptio._state.entries import Handler, State
from ckptio._state.handlers import (
    hooks,
    loaders,
    modules,
    optimizers,
    randomness,
    stateful,
    values,
    zero,
)
from ckptio._state.values.encoding import Encoder

# The first one that matches a value handles it.
HANDLERS: tuple[type[Handler], ...] = (
    values.TensorHandler,
    modules.ModuleHandler,
    zero.ZeroHandler,
    optimizers.OptimizerHandler,
    stateful.SchedulerHandler,
    stateful.ScalerHandler,
    randomness.RNGStateHandler,
    hooks.HookStateHandler,
    loaders.ResumableLoaderHandler,
    loaders.ForeignLoaderHandler,
    stateful.StatefulHandler,
    values.ValueHandler,
)


def resolve(mapping: Mapping[str, Any]) -> State:
    """Give each entry, and each part of one, its handler.

    Raise `TypeError` if one can't be in a state.
    """
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"The state must be a mapping, as {{'model': model}}; got {type(mapping).__name__}."
        )
    plain = {name: value for name, value in mapping.items() if not _is_part(value)}
    others = {name: value for name, value in mapping.items() if name not in plain}
    encoder = Encoder(_is_part)
    trees = encoder.encode_entries(plain, others)
    handlers: list[Handler] = []
    for name, value in mapping.items():
        if name in plain:
            handlers.append(values.ValueHandler((name,), value, trees[name], encoder.parts))
            parts = {path: part for path, part in encoder.parts.items() if path[0] == name}
        else:
            parts = {(name,): value}
        handlers += [_kind_of(part)(path, part) for path, part in parts.items()]
    return State(mapping, handlers, encoder)


def _kind_of(value: object) -> type[Handler]:
    return next(each for each in HANDLERS if each.matches(value))


def _is_part(value: object) -> bool:
    return _kind_of(value) is not values.ValueHandler
