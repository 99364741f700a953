"""Optimizers.

An optimizer's state dict only numbers the parameters. A save therefore records the name, shape and
dtype of each, so that a restore can follow them when they have changed places.
"""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ckptio._base import torch_compat
from ckptio._base.trees import KeyPath, at, children, updated, with_node
from ckptio._state import optimizer_keys
from ckptio._state.deferred import Deferred, is_fillable, settle
from ckptio._state.entries import Context, Role, State
from ckptio._state.handlers.stateful import StatefulHandler
from ckptio._state.optimizer_loading import can_reuse, numbered
from ckptio._state.plan import Parameter, Plan, Saved, describe, refused
from ckptio._state.tensors import has_tensors, storages_in, tensors_in


class OptimizerHandler(StatefulHandler):
    noun = "optimizer"

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, Optimizer)

    @property
    def holder(self) -> Any:
        """The optimizer that has this rank's state."""
        return self.value

    def by_name(self, node: Any, state: State) -> Any:
        return optimizer_keys.by_name(node, optimizer_keys.keys_of(self.numbered(), state))

    def is_divisible(self, node: Any) -> bool:
        return optimizer_keys.is_standard(node)

    def can_defer(self, keys: KeyPath) -> bool:
        return len(keys) == 3 and keys[0] == "state" and keys[2] != "step"

    def role_of(self, keys: KeyPath, tensor: torch.Tensor) -> Role:
        return Role.WEIGHT

    def arrange(self, saved: Saved, state: State) -> None:
        path = saved.first_place(self.path)
        node = at(saved.entries, path)
        has_noted_numbers = any(each[: len(path) + 1] == (*path, "state") for each in saved.notes)
        if has_noted_numbers or not optimizer_keys.is_standard(node):
            return
        rows = optimizer_keys.rows_of(node, saved.parameters.get(str(self.name), []))
        chosen = self._choose(rows, state)
        if chosen is None and path[0] in saved.pieced_together and self._fits_by_count(rows):
            saved.problems[self.path] = "its parameters have other names than the saved ones"
            saved.left_out.add(self.path)
        chosen = chosen or rows
        saved.entries = with_node(saved.entries, path, optimizer_keys.renumbered(node, chosen))
        recorded = [parameter for group in chosen for _, parameter in group if parameter]
        saved.parameters[str(self.name)] = recorded

    def _choose(self, rows: optimizer_keys.Rows, state: State) -> optimizer_keys.Rows | None:
        """Return the saved parameters in the order of the live ones, if their names agree."""
        # LBFGS lays them end to end, and a hook may do its own rearranging.
        if isinstance(self.value, torch.optim.LBFGS) or torch_compat.has_load_hooks(self.value):
            return None
        return optimizer_keys.in_live_order(rows, self.holder, state)

    def _fits_by_count(self, rows: optimizer_keys.Rows) -> bool:
        return [len(each["params"]) for each in self.holder.param_groups] == list(map(len, rows))

    def plan(self, saved: Any, context: Context) -> Plan:
        optimizer = self.holder
        saved = self._unshared(saved, context)
        is_standard = isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()
        if not is_standard and type(optimizer).state_dict is Optimizer.state_dict:
            return refused(f"{describe(saved)} was saved, which is not an optimizer's state")
        if not is_standard or torch_compat.has_load_hooks(optimizer):
            return Plan(functools.partial(_load, optimizer, saved, context.saved))
        if problem := _group_mismatch(optimizer, saved["param_groups"]):
            return refused(problem)
        parameters = numbered(optimizer, saved)
        mismatches, casts = self._compare(parameters, saved["state"], context)
        states = {n: state for n, state in saved["state"].items() if n not in mismatches}
        on_host = [states[n] for n, each in parameters.items() if n in states and each.is_cpu]
        return Plan(
            functools.partial(_load, optimizer, saved | {"state": states}, context.saved),
            list(mismatches.values()),
            casts,
            adopted=[] if casts or optimizer.state else list(tensors_in(on_host)),
        )

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        has_tensor_options = has_tensors(children(saved).get("param_groups"))  # As a rate may be.
        return [("param_groups",)] if has_tensor_options else []

    def trained(self) -> list[torch.Tensor]:
        return optimizer_keys.parameters_of(self.value)

    def _unshared(self, saved: Any, context: Context) -> Any:
        """Copy what another entry has too, as an optimizer changes the tensors that it is given."""
        others = with_node(context.saved.entries, context.saved.first_place(self.path), None)
        their_values = [others.get(each.name) for each in context.state.entries()]
        if storages_in(saved).isdisjoint(storages_in(their_values)):
            return saved
        with torch.inference_mode(False):
            own = copy.deepcopy(saved)
        for original, duplicate in zip(tensors_in(saved), tensors_in(own), strict=True):
            context.saved.placement.note_copy(original, duplicate)
        return own

    def _compare(
        self, parameters: dict[int, torch.Tensor], states: dict[int, Any], context: Context
    ) -> tuple[dict[int, str], list[str]]:
        """Return what does not fit, by the parameter's number, and the parameters to be cast."""
        recorded = context.saved.parameters.get(str(self.name))
        if recorded is None or len(recorded) != len(parameters):
            return dict(_state_mismatches(self.holder, parameters, states)), []
        by_name = context.state.parameters()
        mismatches = {}
        casts = []
        for (number, parameter), was in zip(parameters.items(), recorded, strict=True):
            if problem := _mismatch(number, parameter, was, by_name, strict=context.strict):
                mismatches[number] = problem
            if was.dtype != str(parameter.dtype):
                casts.append(was.name or str(number))
        return mismatches, casts


def record_parameters(state: State) -> dict[str, list[Parameter]]:
    """Describe the parameters of each optimizer in the state, in the optimizer's order."""
    found = {}
    for each in state:
        if parameters := each.numbered():
            names = (state.names.get(id(p), (None,))[0] for p in parameters)
            keys = optimizer_keys.keys_of(parameters, state)
            found[str(each.name)] = [
                Parameter(name, _shape(p), str(p.dtype), key)
                for p, name, key in zip(parameters, names, keys, strict=True)
            ]
    return found


def _load(optimizer: Optimizer, saved: Any, file: Saved) -> None:
    with torch.inference_mode(False):  # Or its next step could not update what it has copied.
        before = _dicts(optimizer)
        optimizer.load_state_dict(_with_twins_filled(optimizer, saved, file))
        _keep_gpu_tensors(before, _dicts(optimizer))


@torch.no_grad()
def _with_twins_filled(optimizer: Optimizer, saved: Any, file: Saved) -> Any:
    """Read each deferred tensor that has a twin into the one that it replaces, or a new one.

    The others are as they were saved. Those that stay on the host are read once the old are freed.
    """
    if not optimizer_keys.is_standard(saved):
        return saved
    states = dict(saved["state"])
    pairs = []
    for number, parameter in numbered(optimizer, saved).items():
        for key, value in children(states.get(number)).items():
            if type(value) is Deferred and value.stored.twin is not None:
                live = optimizer.state.get(parameter, {}).get(key)
                target = _target_for(value, live, parameter)
                if target is not None:
                    pairs.append((target, value))
                states[number] = updated(
                    states[number], {key: settle(value) if target is None else target}
                )
    file.fill(pairs)
    return saved | {"state": states}


def _target_for(saved: torch.Tensor, live: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if is_fillable(live) and describe(live) == describe(saved):
        target: torch.Tensor = live
        return target
    if is_fillable(parameter) and parameter.shape == saved.shape and saved.ndim:
        # A fused optimizer needs its state to have the parameter's strides.
        return torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False)
    return None


def _dicts(optimizer: Optimizer) -> dict[object, Any]:
    """Return the param groups by number, and each parameter's state."""
    found = {**children(optimizer.param_groups), **children(getattr(optimizer, "state", None))}
    return {owner: each for owner, each in found.items() if isinstance(each, dict)}


def _keep_gpu_tensors(before: dict[object, Any], after: dict[object, Any]) -> None:
    """Move the loaded values into the tensors that they replace, which a CUDA graph may use."""
    sources: dict[torch.Tensor, torch.Tensor] = {}  # Groups may share one tensor as their rate.
    for owner, loaded in after.items():
        for key, old in before.get(owner, {}).items():
            new = loaded.get(key)
            is_alike = can_reuse(old, new) and old.device == new.device
            if is_alike and sources.setdefault(old, new) is new:
                old.detach().copy_(new)
                loaded[key] = old


def _shape(tensor: torch.Tensor) -> list[int] | None:
    return None if torch.nn.parameter.is_lazy(tensor) else list(tensor.shape)


def _group_mismatch(optimizer: Optimizer, saved: list[dict[str, Any]]) -> str | None:
    sizes = [[len(group["params"]) for group in each] for each in (optimizer.param_groups, saved)]
    if sizes[0] != sizes[1]:
        return "its groups have {} parameters, and the saved groups have {}".format(*sizes)
    unknown = saved[0].keys() - optimizer.param_groups[0].keys() if saved else set()
    if not unknown:
        return None
    # Let a copy fill in the options that a state from an older version lacks.
    upgraded = object.__new__(type(optimizer))
    vars(upgraded).update(vars(optimizer))
    groups: list[dict[str, Any]] = [{**group, "params": []} for group in saved]
    with contextlib.suppress(Exception):
        upgraded.__setstate__({"state": collections.defaultdict(dict), "param_groups": groups})
    if missing := (optimizer.defaults.keys() & optimizer.param_groups[0].keys()) - groups[0].keys():
        return (
            f"it needs the options {sorted(missing)}, and the saved optimizer is of another kind, "
            f"with {sorted(unknown)}"
        )
    return None


def _mismatch(
    number: int,
    parameter: torch.Tensor,
    was: Parameter,
    by_name: Mapping[str, torch.Tensor],
    *,
    strict: bool,
) -> str | None:
    namesake = by_name.get(was.name or "")
    if namesake is not None and namesake is not parameter:
        return f"its parameter {number} was {was.name}, and is now another"
    if strict and namesake is parameter:
        return None  # The module's plan checks the shape, and its load hooks may change that.
    shape = _shape(parameter)
    if was.shape is not None and shape is not None and shape != was.shape:
        return f"its parameter {number} is {tuple(shape)}, and was {tuple(was.shape)}"
    return None


def _state_mismatches(
    optimizer: Optimizer, parameters: dict[int, torch.Tensor], saved: dict[int, Any]
) -> Iterator[tuple[int, str]]:
    """Without a record, compare each parameter's shape with that of its largest state tensor."""
    shapes = {}
    expected = {}
    for number, parameter in parameters.items():
        tensors = [v for v in children(saved.get(number)).values() if isinstance(v, torch.Tensor)]
        if any(tensor.ndim for tensor in tensors) and _shape(parameter) is not None:
            shapes[number] = tuple(max(tensors, key=lambda t: (t.numel(), t.ndim)).shape)
            expected[number] = tuple(parameter.shape)
    # Factored and quantized states have other shapes. Only torch's own optimizers are known not to,
    # except that Adafactor has sizes of 1 and LBFGS flattens.
    is_reordered = sorted(shapes.values()) == sorted(expected.values())
    is_known = type(optimizer).__module__.startswith("torch.optim")
    for number, shape in shapes.items():
        sizes = itertools.zip_longest(shape, expected[number])
        is_wrong = any(a != b and (a != 1 or b is None) for a, b in sizes)
        if (is_reordered and shape != expected[number]) or (
            is_known and is_wrong and not isinstance(optimizer, torch.optim.LBFGS)
        ):
            yield number, f"its parameter {number} is {expected[number]}, with a state of {shape}"
