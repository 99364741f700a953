"""Read the state out of a mapping of live objects, and find the tensors in it."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._base import torch_compat
from ckptio._format.pickles.keys import children
from ckptio._loader.prepared import prepared
from ckptio._training import prepared_loader, stateful_loader
from ckptio._training.rng import RNGState

_LEAVES = {torch.Tensor, torch.nn.Parameter, int, float, str}  # Asking `Mapping` is slow.
# How far to look for the optimizers inside an entry, such as a wrapper or a trainer object.
_SEARCH_DEPTH, _SEARCH_WIDTH = 3, 200


def collect(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is saved for each entry. Nothing is copied."""
    check_state(state)
    saved = {name: _state_of(state[name]) for name in random_state_last(state)}
    return {name: saved[name] for name in state}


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
        if prepared(value) and not _is_stateful(value):
            raise stateless_loader_error(name)
        if not _is_stateful(value) and any(map(_is_stateful, children(value).values())):
            raise TypeError(
                f"state[{name!r}] holds objects with a state_dict, which would be replaced rather "
                "than restored. Give each a name of its own in the state."
            )


def is_loader(value: object) -> bool:
    """Tell whether `value` is a DataLoader, perhaps in accelerate's or Fabric's wrapper."""
    return isinstance(value, DataLoader) or prepared(value) is not None


def stateless_loader_error(name: str) -> TypeError:
    return TypeError(
        f"state[{name!r}] is a DataLoader, which has no state to save. Wrap it in "
        "ckptio.ResumableLoader, and iterate over that."
    )


def walk(value: Any) -> Iterator[Any]:
    """Yield `value` and everything in its nested dicts, lists and tuples, each object once."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item, list | tuple):
                stack.extend(item)
            elif type(item) not in _LEAVES and isinstance(item, Mapping):
                stack.extend(item.values())


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (item for item in walk(value) if isinstance(item, torch.Tensor))


def optimizers_in(state: Mapping[str, Any]) -> Iterator[torch.optim.Optimizer]:
    """Yield the optimizers that the stateful entries are or hold, perhaps more than once."""

    def search(value: Any, depth: int) -> Iterator[torch.optim.Optimizer]:
        if torch_compat.is_initialized_optimizer(value):
            yield value
            depth = min(depth, 1)  # It may hold another optimizer, but not inside its state.
        if depth and not isinstance(value, torch.Tensor | type):
            if not isinstance(value, dict | list | tuple):
                value = getattr(value, "__dict__", ())
            items = value.values() if isinstance(value, dict) else value
            for item in itertools.islice(items, _SEARCH_WIDTH):
                yield from search(item, depth - 1)

    for value in filter(_is_stateful, state.values()):
        yield from search(value, _SEARCH_DEPTH)


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself, or the first plain one in a wrapper subclass such as DTensor."""
    while type(tensor) not in _LEAVES and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def storage_of(tensor: torch.Tensor) -> object:
    """Return what a tensor shares with its aliases."""
    tensor = innermost(tensor)
    has_storage = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage() if has_storage else id(tensor)


def storages_in(value: Any) -> set[object]:
    return set(map(storage_of, tensors_in(value)))


def storages_held(state: Mapping[str, Any]) -> set[object]:
    """Return the storages that a save of `state` would write."""
    found = set()
    for value in state.values():
        if not is_loader(value):  # Asking for its state would start its workers.
            with contextlib.suppress(Exception):  # Some have no state before their first use.
                found |= storages_in(_state_of(value))
    return found


def _is_stateful(value: object) -> bool:
    value = loader.inner if (loader := prepared(value)) else value
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not _is_stateful(value):
        return value
    if loader := prepared(value):
        return prepared_loader.state_of(loader)
    return stateful_loader.state_of(value) if isinstance(value, DataLoader) else value.state_dict()
