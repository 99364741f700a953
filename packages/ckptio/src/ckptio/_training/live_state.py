"""Read the state out of a mapping of live objects, and find the tensors in it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._base import torch_compat
from ckptio._format.pickles.keys import KeyPath, children
from ckptio._training import stateful_loader
from ckptio._training.rng import RNGState

_SELF_PLACING = (torch.Tensor, torch.nn.Module, RNGState, DataLoader)


def collect(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is saved for each entry. Nothing is copied."""
    check_state(state)
    saved = {name: _state_of(state[name]) for name in random_state_last(state)}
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
        if name not in saved:
            continue
        if isinstance(target, torch.optim.Optimizer):
            if _has_tensors(children(saved[name]).get("param_groups")):  # As a rate may be.
                parts.append((name, "param_groups"))
        elif not isinstance(target, _SELF_PLACING) and _has_tensors(saved[name]):
            parts.append((name,))
    return parts


def random_state_last(state: Mapping[str, Any]) -> list[str]:
    """Order the names so that no other entry's draws come after the generators' turn."""
    return sorted(state, key=lambda name: isinstance(state[name], RNGState))


def is_plain(value: object) -> bool:
    """Tell whether an entry is saved as it is, being neither a tensor nor a stateful object."""
    return not (isinstance(value, torch.Tensor) or _is_stateful(value))


def check_state(state: Mapping[str, Any]) -> None:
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


def walk(value: Any) -> Iterator[Any]:
    """Yield `value` and everything in its nested dicts, lists and tuples, each object once."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item, list | tuple | Mapping):
                stack.extend(item.values() if isinstance(item, Mapping) else item)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (item for item in walk(value) if isinstance(item, torch.Tensor))


def storage_of(tensor: torch.Tensor) -> object:
    """Return what a tensor shares with its aliases. A wrapper subclass keeps that further in."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    has_storage = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage() if has_storage else id(tensor)


def storages_in(value: Any) -> set[object]:
    return set(map(storage_of, tensors_in(value)))


def storages_held(state: Mapping[str, Any]) -> set[object]:
    """Return the storages that a save of `state` would write."""
    found = set()
    for value in state.values():
        if not isinstance(value, DataLoader):  # Asking for its state would start its workers.
            with contextlib.suppress(
                Exception
            ):  # Some objects have no state before their first use.
                found |= storages_in(_state_of(value))
    return found


def _is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not _is_stateful(value):
        return value
    return stateful_loader.state_of(value) if isinstance(value, DataLoader) else value.state_dict()


def _has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None
