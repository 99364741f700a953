"""Bare tensors and plain values: fill the tensors in place, and write the rest back."""

import collections
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch

from ckptio._base.trees import CONTAINERS, KeyPath, children, rebuild
from ckptio._format.zip.mapped import can_fill
from ckptio._state.entries import Context, Handler
from ckptio._state.handlers.stateful import StatefulHandler
from ckptio._state.plan import Plan, Saved, describe, refused
from ckptio._state.tensors import storage_of, tensors_in
from ckptio._state.wrappers import with_keys_of

_Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]  # A live tensor, and the saved one for it.
_Address: TypeAlias = tuple[object, int]  # A storage, and an offset in it.


class TensorHandler(Handler):
    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def capture(self) -> Any:
        return self.value.detach()

    def plan(self, saved: Any, context: Context) -> Plan:
        if describe(self.value) != describe(saved):  # `copy_` would silently broadcast or cast.
            return refused(f"it is {describe(self.value)}, but the file has {describe(saved)}")
        pairs = [(self.value, saved)]
        return Plan(functools.partial(_fill, pairs, context.saved), reread=_fillable(pairs))

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return []

    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        return [(str(self.name), self.value)]


class PlainHandler(Handler):
    """Any other value, which is saved as it is."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        if any(map(StatefulHandler.matches, children(value).values())):
            raise TypeError(
                f"state[{name!r}] holds objects with a state_dict, which would be replaced rather "
                "than restored. Give each a name of its own in the state."
            )

    @staticmethod
    def matches(value: object) -> bool:
        return True

    def capture(self) -> Any:
        return self.value

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        filled = {id(each) for live, each in _pairs(self.value, saved) if not live.is_cpu}
        return [] if filled.issuperset(map(id, tensors_in(saved))) else [()]

    @classmethod
    def plan_all(cls, entries: Sequence[Handler], context: Context) -> dict[str, Plan]:
        """Plan them at once, because they may share tensors."""
        if not isinstance(context.state.mapping, MutableMapping):
            name = entries[0].name
            raise TypeError(f"state[{name!r}] is a plain value, so the state must be a dict.")
        pairs = {}
        for entry in entries:
            found = _pairs(entry.value, context.saved.entries[entry.name])
            pairs[entry] = [(live, saved) for live, saved in found if not saved.is_meta]
        contested = _contested([pair for each in pairs.values() for pair in each], context)
        plans = {}
        for entry, found in pairs.items():
            own = [(live, saved) for live, saved in found if _address(live) not in contested]
            apply = functools.partial(_write_back, entry, found, own, context)
            plans[entry.name] = Plan(apply, reread=_fillable(own))
        return plans


def _write_back(entry: Handler, pairs: list[_Pair], filled: list[_Pair], context: Context) -> None:
    """Fill what can be filled, and put the saved value into the mapping if that is not all."""
    _fill(filled, context.saved)
    restored = context.saved.entries[entry.name]
    if pairs:
        chosen = {(id(live), id(saved)): live for live, saved in filled}
        for live, saved in pairs:
            is_unplaced = saved.is_cpu and not context.saved.placement.was_on_host(saved)
            if is_unplaced and (id(live), id(saved)) not in chosen:
                chosen[id(live), id(saved)] = saved.to(live.device)
        restored = _merged(entry.value, restored, lambda a, b: chosen.get((id(a), id(b)), b))
    if not _is_same(entry.value, restored):
        entry.value = restored
        context.state.mapping[entry.name] = restored  # type: ignore[index]


@torch.no_grad()
def _fill(pairs: list[_Pair], saved: Saved) -> None:
    for (live, _), source in zip(pairs, saved.read_into(pairs), strict=True):
        live.copy_(source)


def _fillable(pairs: list[_Pair]) -> list[torch.Tensor]:
    return [saved for live, saved in pairs if can_fill(live, saved)]


def _merged(live: Any, saved: Any, choose: Callable[[Any, Any], torch.Tensor]) -> Any:
    """Return `saved` with `choose(live tensor, saved tensor)` wherever both have a tensor."""

    def replace(path: KeyPath, saved: Any, live: Any) -> Any:
        if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
            return choose(live, saved)
        if isinstance(live, dict) and any(isinstance(v, torch.Tensor) for v in live.values()):
            return with_keys_of(live, saved)
        return saved

    return rebuild(saved, live, replace)


def _pairs(live: Any, saved: Any) -> list[_Pair]:
    pairs: list[_Pair] = []

    def note(live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        if _fits(live, saved):
            pairs.append((live, saved))
        return saved

    _merged(live, saved, note)
    return pairs


def _fits(live: torch.Tensor, saved: torch.Tensor) -> bool:
    """`saved` may be a meta tensor, which stands for shards that have yet to be read."""
    if (
        torch.nn.parameter.is_lazy(live)
        or live.is_meta
        or not (_is_dense(live) and _is_dense(saved))
    ):
        return False
    dimensions = zip(live.shape, live.stride(), strict=True)
    is_expanded = any(size > 1 and not stride for size, stride in dimensions)
    is_alike = type(live.detach()) is type(saved.detach()) and live.dtype == saved.dtype
    return is_alike and live.shape == saved.shape and not is_expanded


def _is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and not (is_special or tensor.is_inference())


def _address(tensor: torch.Tensor) -> _Address:
    return storage_of(tensor), int(tensor.storage_offset())


def _contested(pairs: list[_Pair], context: Context) -> set[_Address]:
    """Return the addresses that an object in the state owns, or that would get different values."""
    if not pairs:
        return set()
    plain = [each.name for each in context.state if isinstance(each, PlainHandler)]
    owned = context.state.without(plain).storages()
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


def _is_same(old: Any, new: Any, parents: tuple[int, ...] = ()) -> bool:
    """Tell whether the mapping can keep `old`, so that the caller's references to it stay right."""
    if old is new or type(old) is not type(new):
        return old is new
    if not isinstance(old, CONTAINERS):
        return isinstance(old, int | float | str | bytes) and repr(old) == repr(new)
    keys = list(children(old))
    if id(old) in parents or len(old) != len(new) or keys != list(children(new)):
        return False
    return all(_is_same(old[key], new[key], (*parents, id(old))) for key in keys)
