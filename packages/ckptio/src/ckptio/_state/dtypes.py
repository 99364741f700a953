"""Keep torch from casting an optimizer's state to its parameters' dtypes as it loads it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ckptio._base.trees import KeyPath, rebuild


@contextlib.contextmanager
def keeping_saved_dtypes(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Undo the cast for each of these optimizers that is loaded in the block."""
    loading: dict[int, dict[str, Any]] = {}

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        loading[id(optimizer)] = saved
        states = {
            number: _without_casts(saved["state"][number], parameter)
            for number, parameter in numbered(optimizer, saved).items()
            if number in saved["state"]
        }
        return saved | {"state": saved["state"] | states}

    def after(optimizer: Optimizer) -> None:
        saved = loading.pop(id(optimizer))
        for number, parameter in numbered(optimizer, saved).items():
            if number in saved["state"]:
                loaded = optimizer.state[parameter]
                optimizer.state[parameter] = rebuild(loaded, saved["state"][number], _uncast)

    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(before))
            stack.enter_context(optimizer.register_load_state_dict_post_hook(after, prepend=True))
        yield


def numbered(optimizer: Optimizer, saved: dict[str, Any]) -> dict[int, torch.Tensor]:
    """Return the optimizer's parameters by their numbers in the saved state."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return dict(zip(numbers, parameters, strict=False))


def _without_casts(state: Any, parameter: torch.Tensor) -> Any:
    """Put empty tensors in place of those that torch would cast, since that copies them all."""
    if not isinstance(state, dict):
        return state
    dense = {k: v for k, v in state.items() if type(v) is torch.Tensor and v.ndim and k != "step"}
    return state | {k: torch.empty(0) for k, v in dense.items() if v.dtype != parameter.dtype}


def _uncast(path: KeyPath, loaded: Any, saved: Any) -> Any:
    """Return a value that torch has loaded: a tensor in its saved dtype, or a string intact."""
    if "step" in path:  # Fused kernels need its cast.
        return loaded
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        is_intact = loaded.dtype == saved.dtype and loaded.numel() == saved.numel()
        return loaded if is_intact else saved.to(loaded.device)
    # torch takes a string for a list, and makes "<generator object>" of it.
    return saved if isinstance(saved, str) else loaded
