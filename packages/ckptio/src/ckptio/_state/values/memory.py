"""Where a tensor or an array lies in memory, so that a view can come back as a view."""

import sys
from typing import Any, NamedTuple

import torch

from ckptio._base import torch_compat
from ckptio._state.deferred import class_of
from ckptio._state.tensors import storage_of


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
    strides: tuple[int, ...]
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


def view_of(whole: Any, like: Any, offset: int, strides: tuple[int, ...]) -> Any:
    """Return a view into `whole` with the shape of `like`, or None if there can be none."""
    if isinstance(whole, torch.Tensor) != isinstance(like, torch.Tensor):
        return None
    if isinstance(whole, torch.Tensor):
        is_alike = is_ordinary(whole) and whole.dtype == like.dtype
        if not (is_alike and place_of(whole).is_whole):
            return None
        return whole.detach().as_strided(like.shape, strides, offset)
    if not place_of(whole).is_whole or whole.dtype.hasobject:
        return None
    return sys.modules["numpy"].ndarray(like.shape, like.dtype, whole.ravel("K"), offset, strides)


def is_ordinary(tensor: torch.Tensor) -> bool:
    return class_of(tensor) is torch.Tensor and torch_compat.has_flat_storage(tensor)
