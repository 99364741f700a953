"""Plan the restore of bare tensors and plain values: fill the tensors, and write the rest back."""

import collections
import copy
import functools
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from ckptio._format.pickles.keys import children
from ckptio._format.zip.mapped import can_fill
from ckptio._training import live_state
from ckptio._training.restore.plan import Plan, Redirect, describe, refused
from ckptio._training.restore.wrappers import with_keys_of

_Pair = tuple[torch.Tensor, torch.Tensor]  # A live tensor, and the saved one at the same place.
_CONTAINERS = dict, list, tuple


def plan_plain_values(
    state: MutableMapping[str, Any], saved: Mapping[str, Any], redirect: Redirect
) -> dict[str, Plan]:
    """Plan all plain entries at once, because they may share tensors. `saved` has only those."""
    pairs = {name: list(_pairs(state[name], saved[name])) for name in saved}
    contested = _contested(state, [pair for each in pairs.values() for pair in each])
    pairs = {n: [p for p in each if _address(p[0]) not in contested] for n, each in pairs.items()}

    def apply(name: str) -> None:
        _fill(pairs[name], redirect)
        filled = {(id(live), id(value)) for live, value in pairs[name]}
        merged = _merged(state[name], saved[name], filled)
        if not _is_same(state[name], merged):
            state[name] = merged

    return {
        name: Plan(functools.partial(apply, name), later=_fillable(pairs[name])) for name in saved
    }


def plan_tensor(live: torch.Tensor, saved: Any, redirect: Redirect) -> Plan:
    if describe(live) != describe(saved):  # `copy_` would silently broadcast or cast.
        return refused(f"it is {describe(live)}, but the file has {describe(saved)}")
    return Plan(
        functools.partial(_fill, [(live, saved)], redirect), later=_fillable([(live, saved)])
    )


@torch.no_grad()
def _fill(pairs: list[_Pair], redirect: Redirect) -> None:
    for (live, _), source in zip(pairs, redirect(pairs), strict=True):
        live.copy_(source)


def _fillable(pairs: list[_Pair]) -> list[torch.Tensor]:
    return [saved for live, saved in pairs if can_fill(live, saved)]


def _aligned(live: Any, saved: Any, parents: tuple[int, ...]) -> tuple[Any, list[Any]]:
    """Return `saved` under the live keys, and the keys that both containers have."""
    if (
        not (isinstance(live, _CONTAINERS) and isinstance(saved, _CONTAINERS))
        or id(live) in parents
    ):
        return saved, []
    if isinstance(live, dict) and any(isinstance(each, torch.Tensor) for each in live.values()):
        saved = with_keys_of(live, saved)
    inner = children(saved)
    return saved, [key for key in children(live) if key in inner]


def _pairs(live: Any, saved: Any, parents: tuple[int, ...] = ()) -> Iterator[_Pair]:
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor) and _fits(live, saved):
        yield live, saved
    saved, keys = _aligned(live, saved, parents)
    for key in keys:
        yield from _pairs(live[key], saved[key], (*parents, id(live)))


def _fits(live: torch.Tensor, saved: torch.Tensor) -> bool:
    def is_dense(tensor: torch.Tensor) -> bool:
        is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
        return tensor.layout is torch.strided and not (is_special or tensor.is_inference())

    if torch.nn.parameter.is_lazy(live) or not (is_dense(live) and is_dense(saved)):
        return False
    is_expanded = any(
        size > 1 and not step for size, step in zip(live.shape, live.stride(), strict=True)
    )
    is_alike = type(live.detach()) is type(saved.detach()) and live.dtype == saved.dtype
    return is_alike and live.shape == saved.shape and not is_expanded


def _address(tensor: torch.Tensor) -> tuple[object, int]:
    return live_state.storage_of(tensor), int(tensor.storage_offset())


def _contested(state: Mapping[str, Any], pairs: list[_Pair]) -> set[tuple[object, int]]:
    """Return the addresses that an object in the state owns, or that would get different values."""
    if not pairs:
        return set()
    owned = live_state.storages_held({k: v for k, v in state.items() if not live_state.is_plain(v)})
    values = collections.defaultdict(list)
    for live, saved in pairs:
        values[_address(live)].append(saved)
    return {
        address
        for address, (first, *others) in values.items()
        if address[0] in owned or not all(_has_same_values(first, other) for other in others)
    }


def _has_same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _address(a) == _address(b) or (a.device == b.device and torch.equal(a, b))


def _merged(
    live: Any, saved: Any, filled: set[tuple[int, int]], parents: tuple[int, ...] = ()
) -> Any:
    """Return `saved` with the live tensor in place of each one that was copied into that."""
    if (id(live), id(saved)) in filled:
        return live
    saved, keys = _aligned(live, saved, parents) if filled else (saved, [])
    inner = {key: _merged(live[key], saved[key], filled, (*parents, id(live))) for key in keys}
    if all(inner[key] is saved[key] for key in keys):
        return saved
    result = list(saved) if isinstance(saved, tuple) else copy.copy(saved)
    for key, value in inner.items():
        result[key] = value
    return getattr(saved, "_make", type(saved))(result) if isinstance(saved, tuple) else result


def _is_same(old: Any, new: Any, parents: tuple[int, ...] = ()) -> bool:
    """Tell whether the mapping can keep `old`, so that the caller's references to it stay right."""
    if old is new or type(old) is not type(new):
        return old is new
    if not isinstance(old, _CONTAINERS):
        return isinstance(old, int | float | str | bytes) and repr(old) == repr(new)
    keys = list(children(old))
    if id(old) in parents or len(old) != len(new) or keys != list(children(new)):
        return False
    return all(_is_same(old[key], new[key], (*parents, id(old))) for key in keys)
