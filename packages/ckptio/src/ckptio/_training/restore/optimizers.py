"""Plan the restore of an optimizer, and keep torch from casting its state.

An optimizer's state dict only numbers the parameters. A save therefore records the name, shape and
dtype of each, so that a restore can tell when they have changed places.
"""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ckptio._base import torch_compat
from ckptio._format.pickles.keys import children
from ckptio._training import live_state
from ckptio._training.restore.plan import Plan, describe, refused
from ckptio._training.restore.wrappers import unwrapped

_DEVICES_WITH_GRAPHS = {"cuda"}


class Parameter(NamedTuple):
    """One parameter of an optimizer, as it is recorded. The name starts with its entry's."""

    name: str | None
    shape: list[int] | None
    dtype: str


def named_parameters(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the state's parameters by name. A tied one has several."""
    found: dict[str, torch.Tensor] = {}
    for entry, value in state.items():
        if isinstance(value, torch.nn.Module):
            named = value.named_parameters(remove_duplicate=False)
            found |= {f"{entry}.{unwrapped(name)}": parameter for name, parameter in named}
        elif isinstance(value, torch.Tensor):
            found[str(entry)] = value
    return found


def record_parameters(state: Mapping[str, Any]) -> dict[str, list[Parameter]]:
    """Describe the parameters of each optimizer in the state, in the optimizer's order."""
    optimizers = {name: each for name, each in state.items() if isinstance(each, Optimizer)}
    names = {id(p): name for name, p in named_parameters(state).items()} if optimizers else {}
    return {
        str(entry): [Parameter(names.get(id(p)), _shape(p), str(p.dtype)) for p in _flat(each)]
        for entry, each in optimizers.items()
    }


def plan_optimizer(
    optimizer: Optimizer,
    saved: Any,
    recorded: list[Parameter] | None,
    by_name: Mapping[str, torch.Tensor],
    *,
    strict: bool,
) -> Plan:
    """Plan the restore. `by_name` has the parameters of the modules that are restored with it."""
    is_standard = isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()
    if torch_compat.has_load_hooks(optimizer) or not is_standard:
        if not is_standard and type(optimizer).state_dict is Optimizer.state_dict:
            return refused(f"{describe(saved)} was saved, which is not an optimizer's state")
        return Plan(functools.partial(_load, optimizer, saved))
    if problem := _group_mismatch(optimizer, saved["param_groups"]):
        return refused(problem)
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = dict(zip(numbers, _flat(optimizer), strict=True))
    if recorded is None or len(recorded) != len(parameters):
        mismatches, casts = dict(_state_mismatches(optimizer, parameters, saved["state"])), []
    else:
        pairs = dict(zip(parameters, zip(parameters.values(), recorded, strict=True), strict=True))
        found = {n: _mismatch(n, *pair, by_name, strict=strict) for n, pair in pairs.items()}
        mismatches = {number: text for number, text in found.items() if text}
        casts = [was.name or str(n) for n, (p, was) in pairs.items() if was.dtype != str(p.dtype)]
    if mismatches:
        saved = saved | {"state": {n: v for n, v in saved["state"].items() if n not in mismatches}}
    plan = Plan(functools.partial(_load, optimizer, saved), list(mismatches.values()), casts)
    on_host = [
        state for n, state in saved["state"].items() if n in parameters and parameters[n].is_cpu
    ]
    tensors = [] if casts else list(live_state.tensors_in(on_host))
    return plan._replace(later=tensors) if optimizer.state else plan._replace(kept=tensors)


@contextlib.contextmanager
def keeping_saved_dtypes(state: Mapping[str, Any]) -> Iterator[None]:
    """Undo the cast to each parameter's dtype, for every optimizer that is loaded in the block."""
    loading: dict[int, dict[str, Any]] = {}

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        loading[id(optimizer)] = saved
        states = {
            number: _without_casts(saved["state"][number], parameter)
            for number, parameter in _numbered(optimizer, saved)
        }
        return saved | {"state": saved["state"] | states}

    def after(optimizer: Optimizer) -> None:
        saved = loading.pop(id(optimizer))
        for number, parameter in _numbered(optimizer, saved):
            optimizer.state[parameter] = _uncast(optimizer.state[parameter], saved["state"][number])

    with contextlib.ExitStack() as stack:
        for optimizer in set(live_state.optimizers_in(state)):
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(before))
            stack.enter_context(optimizer.register_load_state_dict_post_hook(after, prepend=True))
        yield


def _load(optimizer: Optimizer, saved: Any) -> None:
    with torch.inference_mode(False):  # Or its next step could not update what it has copied.
        before = _dicts(optimizer)
        optimizer.load_state_dict(saved)
        _keep_gpu_tensors(before, _dicts(optimizer))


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
            if _can_keep(old, new) and sources.setdefault(old, new) is new:
                old.detach().copy_(new)
                loaded[key] = old


def _can_keep(old: Any, new: Any) -> bool:
    return (
        type(old) is type(new) is torch.Tensor
        and old.device.type in _DEVICES_WITH_GRAPHS
        and old.layout is new.layout is torch.strided
        and len({(v.device, v.dtype, v.shape, v.stride()) for v in (old, new)}) == 1
    )


def _flat(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> list[tuple[int, torch.Tensor]]:
    """Return each parameter that has a saved state, with its number there."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    return [
        pair for pair in zip(numbers, _flat(optimizer), strict=False) if pair[0] in saved["state"]
    ]


def _shape(tensor: torch.Tensor) -> list[int] | None:
    return None if torch.nn.parameter.is_lazy(tensor) else list(tensor.shape)


def _group_mismatch(optimizer: Optimizer, saved: list[dict[str, Any]]) -> str | None:
    sizes = [[len(group["params"]) for group in each] for each in (optimizer.param_groups, saved)]
    if sizes[0] != sizes[1]:
        return "its groups have {} parameters, and the saved groups have {}".format(*sizes)
    if not saved or not (unknown := saved[0].keys() - optimizer.param_groups[0].keys()):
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
    if was.shape is not None and (shape := _shape(parameter)) not in (None, was.shape):
        return f"its parameter {number} is {tuple(shape or ())}, and was {tuple(was.shape)}"
    return None


def _state_mismatches(
    optimizer: Optimizer, parameters: dict[int, torch.Tensor], saved: dict[int, Any]
) -> Iterator[tuple[int, str]]:
    """Without a record, compare each parameter's shape with that of its largest state tensor."""
    shapes, expected = {}, {}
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


def _without_casts(state: Any, parameter: torch.Tensor) -> Any:
    """Put empty tensors in place of those that torch would cast, since that copies them all."""
    if not isinstance(state, dict):
        return state
    dense = {k: v for k, v in state.items() if type(v) is torch.Tensor and v.ndim and k != "step"}
    return state | {k: torch.empty(0) for k, v in dense.items() if v.dtype != parameter.dtype}


def _uncast(loaded: Any, saved: Any) -> Any:
    """Return what torch has loaded, with each tensor in its saved dtype and each string intact."""
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        is_intact = loaded.dtype == saved.dtype and loaded.numel() == saved.numel()
        return loaded if is_intact else saved.to(loaded.device)
    if isinstance(saved, str):  # torch takes it for a list, and makes "<generator object>" of it.
        return saved
    if isinstance(loaded, dict | list):
        result, inner = copy.copy(loaded), children(saved)
        for key, value in children(loaded).items():
            if key in inner and key != "step":  # Fused kernels need the cast of "step".
                result[key] = _uncast(value, inner[key])
        return result
    if type(loaded) is tuple:
        return tuple(_uncast(list(loaded), saved))
    return loaded
