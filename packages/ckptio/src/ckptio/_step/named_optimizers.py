"""Put an optimizer's state from any tool into the order of the live optimizer's parameters.

It may be numbered as by `state_dict`, named as by torch's `get_state_dict`, or flattened further
into `state.<parameter>.<name>` and `param_groups.<parameter>.<option>`, as torchtitan has it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ckptio._state import optimizer_keys
from ckptio._state.entries import State
from ckptio._state.plan import Parameter, first_few
from ckptio._state.wrappers import unwrapped

_NAMES = "param_names"


class Row(NamedTuple):
    """What was saved for one parameter."""

    options: dict[str, Any]
    state: Any


def as_standard(node: Any) -> Any:
    """Undo what flattening has done to a state dict. Any other value stays as it is."""
    if not isinstance(node, dict) or optimizer_keys.is_standard(node):
        return node
    if isinstance(node.get("param_groups"), list) and node.keys() <= {"state", "param_groups"}:
        keys = {str(key): key for group in node["param_groups"] for key in group["params"]}
        return node | {"state": {keys.get(k, k): v for k, v in node.get("state", {}).items()}}
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        part, _, rest = str(key).partition(".")
        parameter, _, name = rest.rpartition(".")
        if part not in parts or not parameter:
            return node
        parts[part].setdefault(parameter, {})[name] = value
    groups = [options | {"params": [name]} for name, options in parts["param_groups"].items()]
    return {"state": parts["state"], "param_groups": groups}


def rows_of(
    node: dict[str, Any], recorded: Sequence[Parameter], rename: Callable[[str], str | None]
) -> dict[str, Row] | None:
    """Return the saved parameters by their live names, or None if they were only numbered."""
    rows = {}
    pairs = zip(node["param_groups"], optimizer_keys.rows_of(node, recorded), strict=True)
    for group, members in pairs:
        options = optimizer_keys.options_in(group)
        for number, (key, parameter) in enumerate(members):
            if isinstance(key, str):
                name = key
            elif parameter and parameter.name:
                name = parameter.name.partition(".")[2] or parameter.name
            elif _NAMES in group:
                name = group[_NAMES][number]
            else:
                return None
            if (new := rename(name)) is not None:
                rows[unwrapped(new)] = Row(options, node["state"].get(key))
    return rows


def live_names(optimizer: torch.optim.Optimizer, state: State) -> list[list[str]] | None:
    """Name each group's parameters, by a module of the state or by the optimizer's own names."""
    groups = optimizer.param_groups
    keys = optimizer_keys.keys_of(optimizer_keys.parameters_of(optimizer), state)
    if all(isinstance(each, str) for each in keys):
        rest = iter(keys)
        return [[str(next(rest)) for _ in group["params"]] for group in groups]
    if all(_NAMES in group for group in groups):
        return [list(map(unwrapped, group[_NAMES])) for group in groups]
    return None


def in_live_order(
    rows: dict[str, Row], optimizer: torch.optim.Optimizer, names: list[list[str]]
) -> tuple[dict[str, Any], str]:
    """Return a state dict for the optimizer, and what does not fit."""
    flat = [name for group in names for name in group]
    problems = [f"{name} was not saved" for name in flat if name not in rows]
    problems += [f"{name} is not in the optimizer" for name in sorted(rows.keys() - set(flat))]
    groups = []
    first = 0
    for live, members in zip(optimizer.param_groups, names, strict=True):
        saved = {repr(sorted(rows[n].options.items())): n for n in members if n in rows}
        if len(saved) > 1:
            problems.append("{} and {} were in groups with other options".format(*saved.values()))
        options = rows[saved.popitem()[1]].options if len(saved) == 1 else live
        groups.append(
            optimizer_keys.with_parameters(options, [*range(first, first + len(members))])
        )
        first += len(members)
    states = {n: rows[name].state for n, name in enumerate(flat) if name in rows}
    found = {number: each for number, each in states.items() if each is not None}
    return {"state": found, "param_groups": groups}, first_few(problems)
