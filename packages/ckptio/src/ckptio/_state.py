"""Read the state out of a mapping of live objects, and put it back into them."""

import copy
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._rng import RNGState


def collect(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is saved for each entry. Nothing is copied."""
    _check_entries(state)
    saved = {name: _state_of(state[name]) for name in _random_state_last(state)}
    return {name: saved[name] for name in state}


class Placement:
    """A `map_location` that loads to the CPU, and remembers where each storage came from.

    Modules and optimizers copy their state to their own devices, so loading it to the GPU first
    would only hold it there twice. The rest is sent `home`.
    """

    def __init__(self) -> None:
        self._homes: dict[torch.UntypedStorage, str] = {}

    def __call__(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if location != "cpu":
            self._homes[storage] = location
        return storage

    def home(self, value: Any) -> Any:
        """Move the tensors in `value` to the kind of device that they were saved from."""
        for tensor in tensors_in(value) if self._homes else ():
            self._move(tensor)
        return value

    def _move(self, tensor: torch.Tensor) -> None:
        device = torch.device(self._homes.get(_storage_of(tensor), "cpu"))
        backend = getattr(torch, device.type, None)
        if device.type == "cpu" or backend is None or not backend.is_available():
            return
        # With several processes, the saved index is the writer's, and each has a GPU of its own.
        shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_there = not shared and (device.index or 0) < backend.device_count()
        tensor.data = tensor.data.to(device if is_there else device.type)


def check_fit(state: Mapping[str, Any], saved: object, file: object) -> None:
    """Raise for a mismatch that shows without changing anything."""
    _check_entries(state)
    if not isinstance(saved, dict):
        raise ValueError(f"{file} holds a {type(saved).__name__}, not a manager's state.")
    if missing := [name for name in state if name not in saved]:
        raise ValueError(
            f"{file} has no entry for {missing}; it has {list(saved)}. Restore without them, and "
            "add them to the state afterwards."
        )
    for name, target in state.items():
        if isinstance(target, torch.Tensor):
            if (found := _describe(saved[name])) != _describe(target):
                raise ValueError(f"state[{name!r}] is {_describe(target)}, but {file} has {found}.")
        elif not _is_stateful(target) and not isinstance(state, MutableMapping):
            raise TypeError(f"state[{name!r}] is a plain value, so the state must be a dict.")


def restore(
    state: Any, names: Collection[str], saved: dict[str, Any], placement: Placement
) -> None:
    """Put the `names` of `saved` into the objects of `state`, or into the mapping itself."""
    for name in filter(names.__contains__, _random_state_last(state)):
        target, value = state[name], saved[name]
        if isinstance(target, torch.Tensor):
            with torch.no_grad():
                target.copy_(value)
        elif not _is_stateful(target):
            state[name] = placement.home(value)
        elif isinstance(target, (torch.nn.Module, RNGState)):
            target.load_state_dict(value)
        elif isinstance(target, torch.optim.Optimizer):
            # An optimizer adopts the tensors that it is given, and then changes them in place.
            placement.home(value.get("param_groups"))
            others = [saved[other] for other in state if other != name]
            is_shared = _storages_in(value) & _storages_in(others)
            target.load_state_dict(copy.deepcopy(value) if is_shared else value)
        else:
            target.load_state_dict(placement.home(value))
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


def _check_entries(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"The state must be a mapping, as {{'model': model}}; got {type(state).__name__}."
        )
    for name, value in state.items():
        if isinstance(value, torch.Generator):
            raise TypeError(f"state[{name!r}] is a generator. Pass it to RNGState(...) instead.")
        if not _is_stateful(value) and any(map(_is_stateful, _members(value))):
            raise TypeError(
                f"state[{name!r}] holds objects with a state_dict, which would be replaced rather "
                "than restored. Give each a name of its own in the state."
            )


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple)) else []


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _storage_of(tensor: torch.Tensor) -> Any:
    if tensor.layout is torch.strided:
        return tensor.untyped_storage()
    return None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield each tensor in nested dicts, lists and tuples once."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, torch.Tensor):
                yield item
            stack.extend(_members(item))


def _storages_in(value: Any) -> set[object]:
    return set(map(_storage_of, tensors_in(value))) - {None}
