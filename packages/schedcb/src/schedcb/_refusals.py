"""Raises before an optimizer step that a schedule can't give the right value."""

from collections.abc import Callable
from typing import Any

from torch import cuda
from torch.optim import Optimizer

from schedcb._groups import Group, Slot, is_tensor


def is_capturing() -> bool:
    """Tell whether a CUDA graph is recording this step. Its replays will run no Python."""
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def check_capture(optimizer: Optimizer, scheduled: list[Slot], *, counts_steps: bool) -> None:
    if counts_steps:
        raise RuntimeError(
            "A CUDA graph is capturing optimizer.step(). Its replays run no Python, so the "
            "schedule would not advance. Capture only the forward and backward pass."
        )
    for slot in scheduled:
        values = [slot.get(group) for group in optimizer.param_groups]
        is_used = slot.key in optimizer.defaults
        if is_used and not all(is_tensor(value) and value.is_cuda for value in values):
            raise RuntimeError(
                f"A CUDA graph is capturing optimizer.step(), and would keep the present {slot} "
                f"for good. Give the optimizer its {slot} as a tensor on the GPU."
            )


def check_not_spent(
    slot: Slot,
    initial_groups: list[Group],
    values: list[Any],
    first_values: Callable[[list[Group]], list[Any]],
) -> None:
    """Raise if a new scheduler's `values` are 0 only because an earlier one has left them there."""
    for group, value in zip(initial_groups, values, strict=True):
        if "initial_lr" not in group:
            return
        rounding = 1e-12 * abs(group["initial_lr"])
        if abs(group["lr"]) > rounding or abs(value) > rounding:
            return
    # Some schedulers go on from the present value. Others start from 0 in any case.
    if any(first_values([group | {"lr": group["initial_lr"]} for group in initial_groups])):
        raise ValueError(
            f"An earlier schedule has taken the optimizer's {slot} to 0, and this one would go on "
            f"from there. Set {slot} in each param group before the schedule starts, or load the "
            "earlier schedule's state to continue it."
        )
