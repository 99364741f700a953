"""Correct how torch loads an optimizer's state.

torch casts each tensor to its parameter's dtype, moves it to that parameter's device, and holds the
old state there until the new one is complete.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ckptio._base.trees import KeyPath, children, rebuild, updated
from ckptio._state.deferred import class_of
from ckptio._state.optimizer_keys import parameters_of
from ckptio._state.placement import Placement
from ckptio._state.tensors import tensors_in


@contextlib.contextmanager
def loading_as_saved(
    optimizers: Iterable[Optimizer],
    placement: Placement | None = None,
) -> Iterator[None]:
    """Have these optimizers load in the block with the saved dtypes, and in place on a GPU.

    With a `placement`, each tensor also returns to the kind of device that it was saved from.
    """
    placement = placement or Placement(tuple)
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            hooks = _Hooks(placement)
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(hooks.before))
            stack.enter_context(
                optimizer.register_load_state_dict_post_hook(hooks.after, prepend=True)
            )
        yield


def numbered(optimizer: Optimizer, saved: dict[str, Any]) -> dict[int, torch.Tensor]:
    """Return the optimizer's parameters by their numbers in the saved state."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    return dict(zip(numbers, parameters_of(optimizer), strict=False))


def can_reuse(live: Any, saved: Any) -> bool:
    """Tell whether `live` is a tensor on a GPU that can take the saved one's values as they are."""
    if type(live) is not class_of(saved) or not isinstance(live, torch.Tensor) or not live.is_cuda:
        return False
    if type(live) is not torch.Tensor and not hasattr(live, "placements"):  # As a DTensor has.
        return False
    if live.layout is not torch.strided or saved.layout is not torch.strided:
        return False
    forms = {(v.dtype, v.shape, v.stride(), getattr(v, "placements", ())) for v in (live, saved)}
    return len(forms) == 1


class _Hooks:
    """The two hooks around one optimizer's `load_state_dict`."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._states: dict[torch.Tensor, Any] = {}  # By parameter.
        self._for_host: set[torch.Tensor] = set()
        self._reused: set[torch.Tensor] = set()

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        given = dict(saved["state"])
        for number, parameter in numbered(optimizer, saved).items():
            if number in given:
                state = given[number]
                if not parameter.is_cpu:
                    self._for_host.update(self._kept_on_host(optimizer, state))
                    state = rebuild(state, optimizer.state.get(parameter), self._reuse)
                    state = self._with_step_placed(state, parameter)
                self._states[parameter] = state
                given[number] = self._without_copies(state, parameter)
        return saved | {"state": given}

    def after(self, optimizer: Optimizer) -> None:
        while self._states:
            parameter, saved = self._states.popitem()
            optimizer.state[parameter] = rebuild(optimizer.state[parameter], saved, self._as_saved)
        self._for_host.clear()
        self._reused.clear()

    def _kept_on_host(self, optimizer: Optimizer, state: Any) -> list[torch.Tensor]:
        found = list(filter(self._placement.was_on_host, tensors_in(state)))
        # torch's own optimizers keep only scalars there, unless the parameter itself was there.
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        return [] if is_torchs and any(each.ndim for each in found) else found

    def _reuse(self, path: KeyPath, saved: Any, live: Any) -> Any:
        """Fill the live tensor. That spares the GPU's memory, and a CUDA graph may be using it."""
        if not can_reuse(live, saved) or live in self._reused or saved in self._for_host:
            return saved
        self._reused.add(live)  # Several parameters may share one.
        live.detach().copy_(saved)
        return live

    def _with_step_placed(self, state: Any, parameter: torch.Tensor) -> Any:
        """Put the step count on its device, since torch leaves it where it finds it."""
        step = children(state).get("step")
        if isinstance(step, torch.Tensor) and step.is_cpu and self._placement.was_on_device(step):
            return updated(state, {"step": step.to(parameter.device)})
        return state

    def _without_copies(self, state: Any, parameter: torch.Tensor) -> Any:
        """Put empty tensors in place of those that torch would cast or move in vain."""
        spared = {
            key: torch.empty(0, device="cpu")
            for key, value in children(state).items()
            if class_of(value) is torch.Tensor and value.ndim and key != "step"
            if value.dtype != parameter.dtype or value in self._for_host
        }
        return state | spared if spared and isinstance(state, dict) else state

    def _as_saved(self, path: KeyPath, loaded: Any, saved: Any) -> Any:
        if "step" in path:  # Fused kernels need its cast.
            return loaded
        if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
            if saved in self._for_host:
                return saved
            is_intact = loaded.dtype == saved.dtype and loaded.numel() == saved.numel()
            return loaded if is_intact else saved.to(loaded.device)
        # torch takes a string for a list, and makes "<generator object>" of it.
        return saved if isinstance(saved, str) else loaded
