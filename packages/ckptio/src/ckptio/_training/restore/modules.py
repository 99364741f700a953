"""Plan the restore of a module."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckptio._base import torch_compat
from ckptio._format.zip.mapped import can_fill
from ckptio._training.restore.plan import Plan, Redirect, describe, refused
from ckptio._training.restore.wrappers import unwrapped, with_keys_of


def plan_module(module: nn.Module, saved: Any, redirect: Redirect) -> Plan:
    live = module.state_dict()
    if not isinstance(live, Mapping):  # The module has a format of its own.
        return Plan(functools.partial(module.load_state_dict, saved))
    if not isinstance(saved, Mapping):
        return refused(f"{describe(saved)} was saved in place of a state dict")
    saved = with_keys_of(live, saved)
    mismatches = dict(_mismatches(live, saved))
    customized = tuple(
        unwrapped(f"{path}.".lstrip("."))
        for path, each in module.named_modules(remove_duplicate=False)
        if torch_compat.customizes_loading(each)
    )
    if mismatches and _may_convert(customized, live, saved, mismatches) and _accepts(module, saved):
        mismatches = {}
    fitting = [key for key in live if key in saved and key not in mismatches]
    casts = [key for key in fitting if _dtype(live[key]) != _dtype(saved[key])]
    if mismatches:
        saved = _updated(live, {key: saved[key] for key in fitting})
    # A hook may want the old values, or may not load the new ones, so its tensors are left to it.
    keys = [k for k in fitting if not (customized and str(unwrapped(k)).startswith(customized))]
    pairs = {key: (live[key], saved[key]) for key in keys if can_fill(live[key], saved[key])}

    def apply() -> None:
        sources = dict(zip(pairs, redirect(list(pairs.values())), strict=True))
        module.load_state_dict(_updated(saved, sources))

    return Plan(apply, list(mismatches.values()), casts, later=[each for _, each in pairs.values()])


def _mismatches(live: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, tensor in live.items():
        if key not in saved:
            yield key, f"{key} was not saved"
        elif not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            continue
        elif _class(tensor) is not _class(saved[key]):
            classes = _class(tensor).__name__, _class(saved[key]).__name__
            yield key, "{} is of class {}, and was saved as {}".format(key, *classes)
        elif tensor.shape != saved[key].shape:
            shapes = tuple(tensor.shape), tuple(saved[key].shape)
            yield key, "size mismatch for {}, which is {} and was saved as {}".format(key, *shapes)
    yield from ((key, f"{key} is not in the module") for key in saved if key not in live)


def _may_convert(
    prefixes: tuple[str, ...],
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    keys: Mapping[str, str],
) -> bool:
    """Tell whether loading might resolve all these mismatches, as a hook for old keys does."""

    def is_copyable(key: str) -> bool:
        """`copy_` converts between some tensor classes, and torch squeezes a scalar's shape."""
        a, b = live.get(key), saved.get(key)
        are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        return are_tensors and a.numel() == b.numel()  # type: ignore[union-attr]

    return all(str(unwrapped(key)).startswith(prefixes) or is_copyable(key) for key in keys)


def _accepts(module: nn.Module, saved: Mapping[str, Any]) -> bool:
    """Try to load `saved`, and then put the module's own state back."""
    live = module.state_dict()
    backup = _updated(live, {key: _host_copy(value) for key, value in live.items()})
    try:
        module.load_state_dict(copy.copy(saved))
    except Exception:
        return False
    finally:
        module.load_state_dict(backup)
    return True


def _updated(state_dict: Any, values: Mapping[str, Any]) -> Any:
    result = copy.copy(state_dict)  # This keeps its `_metadata`.
    result.update(values)
    return result


def _host_copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if type(value) is torch.Tensor else copy.deepcopy(value)


def _class(value: object) -> type:
    return torch.Tensor if type(value) is nn.Parameter else type(value)


def _dtype(value: object) -> object:
    return getattr(value, "dtype", None)
