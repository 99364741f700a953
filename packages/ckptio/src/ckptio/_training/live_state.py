"""Read the state out of a mapping of live objects, and put it back into them."""

import copy
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._base import torch_compat
from ckptio._format.pickles.keys import KeyPath, children
from ckptio._training.rng import RNGState

_SELF_PLACING = (torch.Tensor, torch.nn.Module, RNGState, DataLoader)


def collect(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is saved for each entry. Nothing is copied."""
    _check_state(state)
    saved = {name: _state_of(state[name]) for name in _random_state_last(state)}
    return {name: saved[name] for name in state}


class ToHost:
    """A `map_location` that loads to the CPU, and notes whether anything was saved elsewhere."""

    has_moved = False

    def __call__(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        self.has_moved |= location != "cpu"
        return storage


def to_saved_device(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
    """A `map_location` to the kind of device that a storage was saved from, if there is one."""
    device = torch.device(location)
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not backend.is_available():
        return storage
    # With several processes, the saved index is the writer's, and each has a GPU of its own.
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_there = not is_shared and (device.index or 0) < backend.device_count()
    return torch_compat.restorer(location if is_there else device.type)(storage, location)


def parts_kept_as_loaded(state: Mapping[str, Any], saved: dict[str, Any]) -> list[KeyPath]:
    """Return the saved parts whose tensors stay on the device that they are loaded to.

    The rest is copied to its owner's device, so loading it to a GPU would hold it there twice.
    """
    parts: list[KeyPath] = []
    for name, target in state.items():
        if isinstance(target, torch.optim.Optimizer):
            if _has_tensors(children(saved[name]).get("param_groups")):  # As a rate may be.
                parts.append((name, "param_groups"))
        elif not isinstance(target, _SELF_PLACING) and _has_tensors(saved[name]):
            parts.append((name,))
    return parts


def check_entries(state: Mapping[str, Any], saved: object, file: object) -> None:
    """Raise unless `saved` has an entry for each of `state`'s, and each can be put back."""
    _check_state(state)
    if not isinstance(saved, dict):
        raise ValueError(f"{file} holds a {type(saved).__name__}, not a manager's state.")
    if missing := [name for name in state if name not in saved]:
        raise ValueError(
            f"{file} has no entry for {missing}; it has {list(saved)}. Restore without them, and "
            "add them to the state afterwards."
        )
    for name, target in state.items():
        is_plain = not (isinstance(target, torch.Tensor) or _is_stateful(target))
        if is_plain and not isinstance(state, MutableMapping):
            raise TypeError(f"state[{name!r}] is a plain value, so the state must be a dict.")


def check_tensors(state: Mapping[str, Any], saved: dict[str, Any], file: object) -> None:
    """Raise for a bare tensor that `copy_` would silently broadcast or cast into."""
    for name, target in state.items():
        if isinstance(target, torch.Tensor) and _describe(target) != _describe(saved[name]):
            raise ValueError(
                f"state[{name!r}] is {_describe(target)}, but {file} has {_describe(saved[name])}."
            )


def restore(state: Any, names: Collection[str], saved: dict[str, Any]) -> None:
    """Put the `names` of `saved` into the objects of `state`, or into the mapping itself."""
    for name in filter(names.__contains__, _random_state_last(state)):
        target, value = state[name], saved[name]
        if isinstance(target, torch.Tensor):
            with torch.no_grad():
                target.copy_(value)
        elif not _is_stateful(target):
            state[name] = value
        elif isinstance(target, torch.optim.Optimizer):
            # An optimizer adopts the tensors that it is given, and then changes them in place.
            others = [saved[other] for other in state if other != name]
            is_shared = _storages_in(value) & _storages_in(others)
            target.load_state_dict(copy.deepcopy(value) if is_shared else value)
        else:
            target.load_state_dict(value)
            if isinstance(target, DataLoader):
                start_iterator(target)


def start_iterator(loader: Any) -> None:
    """Make a restored StatefulDataLoader build its iterator now, for the next `iter` to return.

    Building one draws from the global generator. The saved run had made that draw already, so it
    has to come before the random state is restored.
    """
    loader.state_dict()


def _random_state_last(state: Mapping[str, Any]) -> list[str]:
    """Order the names so that no other entry's draws come after the generators' turn."""
    return sorted(state, key=lambda name: isinstance(state[name], RNGState))


def _is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()
    return value.state_dict() if _is_stateful(value) else value


def _check_state(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"The state must be a mapping, as {{'model': model}}; got {type(state).__name__}."
        )
    for name, value in state.items():
        if isinstance(value, torch.Generator):
            raise TypeError(f"state[{name!r}] is a generator. Pass it to RNGState(...) instead.")
        if not _is_stateful(value) and any(map(_is_stateful, children(value).values())):
            raise TypeError(
                f"state[{name!r}] holds objects with a state_dict, which would be replaced rather "
                "than restored. Give each a name of its own in the state."
            )


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield each tensor in nested dicts, lists and tuples once."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, torch.Tensor):
                yield item
            stack.extend(children(item).values())


def _has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def _storages_in(value: Any) -> set[object]:
    return {each.untyped_storage() for each in tensors_in(value) if each.layout is torch.strided}
