"""Turn the numbers in an optimizer's state dict into its parameters' names, and back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from ckptio._state.entries import State
from ckptio._state.plan import Parameter

Key: TypeAlias = str | int
# For each saved group, what the state calls each of its parameters, and the record of that.
Rows: TypeAlias = list[list[tuple[Key, Parameter | None]]]

_NAMES = "param_names"  # torch's own list, which must stay in step with "params".


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return them in the order in which its state dict numbers them."""
    return [each for group in optimizer.param_groups for each in group["params"]]


def options_in(group: dict[str, Any]) -> dict[str, Any]:
    """Return a param group without its parameters."""
    return {name: value for name, value in group.items() if name not in ("params", _NAMES)}


def is_standard(node: Any) -> bool:
    if not (isinstance(node, dict) and node.keys() == {"state", "param_groups"}):
        return False
    groups = node["param_groups"]
    if not (isinstance(groups, list) and isinstance(node["state"], dict)):
        return False
    if not all(isinstance(each, dict) and isinstance(each.get("params"), list) for each in groups):
        return False
    return node["state"].keys() <= {key for group in groups for key in group["params"]}


def keys_of(parameters: Sequence[torch.Tensor], state: State) -> list[Key]:
    """Return their names in their module, as torch's `get_state_dict` has them.

    If those clash, each gets its entry's name in front. If one has no name, all keep their numbers.
    """
    names = [state.names.get(id(each)) for each in parameters]
    for keys in [each[1] for each in names if each], [each[0] for each in names if each]:
        if len(set(keys)) == len(parameters):
            return list(keys)
    return list(range(len(parameters)))


def by_name(node: Any, keys: Sequence[Key]) -> Any:
    if not is_standard(node):
        return node
    numbers = [number for group in node["param_groups"] for number in group["params"]]
    if len(numbers) != len(keys):
        return node
    key_of = dict(zip(numbers, keys, strict=True))
    return {
        "state": {key_of[number]: each for number, each in node["state"].items()},
        "param_groups": [
            group | {"params": [key_of[number] for number in group["params"]]}
            for group in node["param_groups"]
        ],
    }


def rows_of(node: dict[str, Any], recorded: Sequence[Parameter]) -> Rows:
    groups = [each["params"] for each in node["param_groups"]]
    keys = [key for group in groups for key in group]
    by_key: dict[Any, Parameter] = {each.key: each for each in recorded}
    if not by_key.keys() >= set(keys):  # A file has numbers, in the order of the record.
        by_key = dict(zip(keys, recorded, strict=True)) if len(keys) == len(recorded) else {}
    return [[(key, by_key.get(key)) for key in group] for group in groups]


def in_live_order(rows: Rows, optimizer: torch.optim.Optimizer, state: State) -> Rows | None:
    """Sort the rows as the optimizer has its parameters, if each group has the same ones."""
    if len(rows) != len(optimizer.param_groups):
        return None
    live = state.parameters()
    ordered = []
    for saved, group in zip(rows, optimizer.param_groups, strict=True):
        by_id = {id(live.get(row[1].name or "")): row for row in saved if row[1]}
        if len(saved) != len(group["params"]) or by_id.keys() != set(map(id, group["params"])):
            return None
        ordered.append([by_id[id(each)] for each in group["params"]])
    return ordered


def renumbered(node: dict[str, Any], rows: Rows) -> dict[str, Any]:
    """Return the state of the parameters in `rows`, which get their numbers in that order."""
    keys = [key for group in rows for key, _ in group]
    has_same_order = keys == [key for group in node["param_groups"] for key in group["params"]]
    if has_same_order and not any(isinstance(key, str) for key in keys):
        return node
    number_of = {key: number for number, key in enumerate(keys)}
    groups = zip(node["param_groups"], rows, strict=True)
    return {
        "state": {number_of[key]: each for key, each in node["state"].items() if key in number_of},
        "param_groups": [
            with_parameters(group, [number_of[key] for key, _ in own]) for group, own in groups
        ],
    }


def with_parameters(group: dict[str, Any], keys: list[Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != _NAMES} | {"params": keys}
