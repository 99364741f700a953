"""Where a tensor or an array lies in memory, so that a view can come back as a view."""

import operator
import sys
from typing import Any, NamedTuple, TypeAlias

import torch

from ckptio._base import torch_compat
from ckptio._state.deferred import class_of
from ckptio._state.tensors import storage_of

Strides: TypeAlias = tuple[int, ...]


class Place(NamedTuple):
    """The memory of a tensor or an array.

    Attributes:
        root: The `id` of the storage or the array that owns the memory.
        offset: Where it starts there, in elements for a tensor and in bytes for an array.
        strides: In the same unit.
        is_whole: Whether it covers all of that memory, without gaps.
    """

    root: int
    offset: int
    strides: Strides
    is_whole: bool


def place_of(value: Any) -> Place:
    if isinstance(value, torch.Tensor):
        if not is_ordinary(value):
            return Place(id(value), 0, (), True)
        storage: Any = storage_of(value)
        is_whole = value.nbytes == storage.nbytes() and 0 not in value.stride()
        return Place(id(storage), int(value.storage_offset()), value.stride(), is_whole)
    root = value
    while isinstance(root.base, sys.modules["numpy"].ndarray):
        root = root.base
    flags = value.flags
    is_whole = value.nbytes == root.nbytes and (flags.c_contiguous or flags.f_contiguous)
    offset = 0 if root is value else value.ctypes.data - root.ctypes.data
    return Place(id(root), offset, value.strides, is_whole)


def view_of(
    whole: Any, like: Any, offset: int, strides: Strides, whole_strides: Strides | None = None
) -> Any:
    """Return a view into `whole` with the shape of `like`, or None if there can be none.

    `offset` and `strides` were taken when `whole` had `whole_strides`.
    """
    is_tensor = isinstance(whole, torch.Tensor)
    if is_tensor != isinstance(like, torch.Tensor):
        return None
    is_usable = (
        is_ordinary(whole) and whole.dtype == like.dtype if is_tensor else not whole.dtype.hasobject
    )
    if not (is_usable and place_of(whole).is_whole):
        return None
    if whole_strides not in (None, place_of(whole).strides):
        moved = _in_new_order(whole, whole_strides, like, offset, strides)
        if moved is None:
            return None
        offset, strides = moved
    if is_tensor:
        return whole.detach().as_strided(like.shape, strides, offset)
    return sys.modules["numpy"].ndarray(like.shape, like.dtype, whole.ravel("K"), offset, strides)


def _in_new_order(
    whole: Any, old: Any, like: Any, offset: int, strides: Strides
) -> tuple[int, Strides] | None:
    """Find the same elements in a `whole` that has another memory order, such as channels last."""
    if whole.dtype != like.dtype or len(old) != whole.ndim:
        return None
    axes = [axis for axis, size in enumerate(whole.shape) if size > 1]
    axes.sort(key=lambda axis: old[axis], reverse=True)

    def as_index(distance: int) -> list[int]:
        index = [0] * whole.ndim
        rest = abs(distance)
        for axis in axes:
            count, rest = divmod(rest, old[axis])
            index[axis] = -count if distance < 0 else count
        return index

    def as_distance(index: list[int]) -> int:
        return sum(map(operator.mul, index, place_of(whole).strides))

    start = as_index(offset)
    steps = [as_index(each) for each in strides]
    for axis in axes:
        moves = [step[axis] * (size - 1) for step, size in zip(steps, like.shape, strict=True)]
        first = start[axis] + sum(each for each in moves if each < 0)
        last = start[axis] + sum(each for each in moves if each > 0)
        if first < 0 or last >= whole.shape[axis]:  # It runs from one row into the next.
            return None
    return as_distance(start), tuple(map(as_distance, steps))


def is_ordinary(tensor: torch.Tensor) -> bool:
    return class_of(tensor) is torch.Tensor and torch_compat.has_flat_storage(tensor)
