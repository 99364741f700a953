"""`Filler`: decide which live tensors and arrays take the saved values in their own memory."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._state.deferred import Deferred, class_of, settle
from ckptio._state.plan import Saved
from ckptio._state.tensors import storage_of
from ckptio._state.values import arrays
from ckptio._state.values.leaves import Note
from ckptio._state.values.memory import place_of, view_of


class Filler:
    """No memory gets two values, and none that a module or another part of the state owns.

    Args:
        saved: What has been read.
        covered: The roots in memory of which the live state has the whole.
        owned: Returns the storages of the live state's parts, each with its place if it will stay.
    """

    def __init__(
        self, saved: Saved, covered: Container[int], owned: Callable[[], Mapping[object, object]]
    ) -> None:
        self._saved = saved
        self._covered = covered
        self._owned = functools.cache(owned)
        self._claims: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._arrays: list[tuple[Any, Any]] = []

    def choose(
        self, live: Any, tensor: torch.Tensor, note: Note, whole: Any, *, is_free: bool
    ) -> Any:
        """Return what stands for a saved tensor or array. If that was a view, it was of `whole`."""
        if note.get("kind") == "array" and is_free and self._streams_into(live, tensor, note):
            return live
        saved = arrays.from_tensor(tensor, note) if note.get("kind") == "array" else tensor
        is_tensor = saved is tensor
        if not is_tensor and _is_constant(live, saved):
            return live
        fits = _fits(live, saved)
        if fits and is_tensor and storage_of(live) in self._owned():
            is_alias = self._owned()[storage_of(live)] == note.get("owner", ())
            return live if is_alias else self._placed_like(live, saved)
        view = None if whole is None else view_of(whole, saved, *note["view"][1:])
        if view is not None and fits and place_of(live) == place_of(view):
            return live
        is_filled = fits and is_free and self._claim(live, saved, note)
        if is_filled and (is_tensor or _can_share(live)):
            self._tensors.append((live if is_tensor else arrays.as_tensor(live)[0], tensor))
        elif is_filled:
            self._arrays.append((live, saved))
        if view is not None:
            return view
        if is_filled:
            return live
        return self._placed_like(live, saved) if fits and is_tensor else saved

    def apply(self) -> None:
        self._saved.fill(self._tensors)
        for live, saved in self._arrays:
            live[...] = saved
        self._tensors.clear()
        self._arrays.clear()

    def _streams_into(self, array: Any, tensor: torch.Tensor, note: Note) -> bool:
        """Plan to fill a whole array from a deferred tensor, which is then never in memory."""
        if type(tensor) is not Deferred or "view" in note or not arrays.is_array(type(array)):
            return False
        if array.dtype.hasobject or not (array.flags.writeable and _can_share(array)):
            return False
        live, details = arrays.as_tensor(array)
        is_alike = details == {key: note[key] for key in ("dtype", "shape") if key in note}
        if not (is_alike and tensor_fits(live, tensor) and self._claim(array, tensor, note)):
            return False
        self._tensors.append((live, tensor))
        return True

    def _claim(self, live: Any, saved: Any, note: Note) -> bool:
        place = place_of(live)
        is_tensor = isinstance(live, torch.Tensor)
        if not place.is_whole:
            # A view that has moved, as a window over a dataset does, would overwrite other data.
            has_stayed = note["view"][1] == place.offset if "view" in note else is_tensor
            if place.root in self._covered or not has_stayed:
                return False
        first, value = self._claims.setdefault((place.root, place.offset), (live, saved))
        if value is saved:
            return True
        if "view" in note:
            return first is not live
        # A sharded step of 0.2.0 stores tied weights as equal tensors.
        return is_tensor and first is not live and _fits(value, saved) and torch.equal(value, saved)

    def _placed_like(self, live: torch.Tensor, saved: torch.Tensor) -> Any:
        is_unplaced = saved.is_cpu and not self._saved.placement.was_on_host(saved)
        return settle(saved.to(live.device) if is_unplaced else saved)


def tensor_fits(live: Any, saved: torch.Tensor) -> bool:
    """`saved` may be a meta tensor, which stands for shards that have yet to be read."""
    if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
        return False
    if not torch_compat.has_flat_storage(live) or live.is_inference():
        return False
    if not (saved.is_meta or torch_compat.has_flat_storage(saved)):
        return False
    dimensions = zip(live.shape, live.stride(), strict=True)
    is_expanded = any(size > 1 and not stride for size, stride in dimensions)
    is_alike = class_of(live) is class_of(saved) and live.dtype == saved.dtype
    return is_alike and live.shape == saved.shape and not is_expanded


def _fits(live: Any, saved: Any) -> bool:
    if isinstance(saved, torch.Tensor):
        return tensor_fits(live, saved) and not saved.is_meta
    is_alike = arrays.is_array(type(live)) and live.dtype == saved.dtype
    return bool(is_alike and live.shape == saved.shape and live.flags.writeable)


def _is_constant(live: Any, saved: Any) -> bool:
    """Tell whether `live` is a read-only array that has the saved values already."""
    if not arrays.is_array(type(live)) or live.flags.writeable:
        return False
    return bool((live.dtype, live.shape) == (saved.dtype, saved.shape) and (live == saved).all())


def _can_share(array: Any) -> bool:
    """Tell whether `as_tensor` gives a tensor over the array's own memory."""
    return bool(array.flags.c_contiguous and min(array.strides, default=0) >= 0 and array.size)
