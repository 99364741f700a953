"""Builds a schedule from the plain data that `config` gives."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from schedcb import _additions, _composites, _schedulers
from schedcb._schedule import Schedule
from schedcb._values import listed

_CLASSES: dict[str, Callable[..., Schedule]] = {
    name: value
    for module in (_additions, _composites, _schedulers)
    for name, value in vars(module).items()
    if isinstance(value, type) and "_scheduler_class" in vars(value)
}


def from_config(config: Mapping[str, Any]) -> Schedule:
    """Build a schedule from its `name` and its arguments. It imports nothing.

    Examples:
        >>> from_config({"name": "StepLR", "step_size": "3 epochs", "gamma": "5e-1"})
        StepLR(step_size='3ep', gamma=0.5, last_epoch=-1)

    Args:
        config: What `Schedule.config` returned, or the same from a YAML file. The members of a
            `SequentialLR` or a `ChainedScheduler` are such mappings too.
    """
    if not isinstance(config, Mapping) or not isinstance(config.get("name"), str):
        raise ValueError(
            "A schedule's config is a mapping with a name, such as "
            f"{{'name': 'StepLR', 'step_size': 3}}, not {config!r}."
        )
    arguments = dict(config)
    name = arguments.pop("name")
    if name not in _CLASSES:
        close = difflib.get_close_matches(name, _CLASSES, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The names are {sorted(_CLASSES)}."
        raise ValueError(f"There is no schedule called {name!r}. {hint}")
    if "schedulers" in arguments:
        members = listed("schedulers", arguments["schedulers"])
        arguments["schedulers"] = [from_config(member) for member in members]
    return _CLASSES[name](**arguments)
