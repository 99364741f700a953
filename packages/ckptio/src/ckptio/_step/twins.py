"""Find the live tensor that a saved one should be sharded like, and allocate one like it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ckptio._base import dist_compat
from ckptio._base.trees import KeyPath, children
from ckptio._state.deferred import is_fillable
from ckptio._state.entries import Handler, State
from ckptio._state.tensors import is_sharded
from ckptio._state.wrappers import unwrapped
from ckptio._step.chunks import Sharding, form_of


class LiveTensors:
    """`peeks` has what each object holds now, and `forms` is as in `RanksRecord`."""

    def __init__(
        self, state: State, peeks: Mapping[Handler, Any], forms: Mapping[KeyPath, str]
    ) -> None:
        self._forms = forms
        self._state = state
        self._peeks = peeks
        self._numbered = functools.cache(lambda handler: children(handler.numbered()))
        self._unwrapped: dict[int, dict[Any, Any]] = {}

    def find(self, path: KeyPath, meta: torch.Tensor) -> Any:
        handler = self._state.handler_of(path)
        if handler is None:
            return None
        keys = path[len(handler.path) :]
        live = self._peeks.get(handler)
        for key in keys:
            live = self._child(live, key)
        if live is None and len(keys) > 1 and keys[0] == "state" and meta.ndim:
            return self._numbered(handler).get(keys[1])  # A fresh optimizer has no state.
        return (
            self._stand_in(self._forms[path], meta)
            if live is None and path in self._forms
            else live
        )

    def _stand_in(self, form: str, meta: torch.Tensor) -> Any:
        """An object that has yet to get its DTensor has it on the mesh of a weight of that form."""
        by_shape = self._weights.get(form, {})
        if meta.shape in by_shape or not by_shape:
            return by_shape.get(meta.shape)
        weight = next(iter(by_shape.values()))
        return _empty_dtensor(meta, weight.device_mesh, weight.placements)

    @functools.cached_property
    def _weights(self) -> dict[str, dict[torch.Size, Any]]:
        found: dict[str, dict[torch.Size, Any]] = {}
        for weight in self._state.weights():
            if hasattr(weight, "placements"):
                found.setdefault(form_of(weight), {}).setdefault(weight.shape, weight)
        return found

    def _child(self, node: Any, key: Any) -> Any:
        inner = children(node)
        if key in inner or not inner:
            return inner.get(key)
        if id(node) not in self._unwrapped:
            self._unwrapped[id(node)] = {unwrapped(k): value for k, value in inner.items()}
        return self._unwrapped[id(node)].get(unwrapped(key))


def empty_like(meta: torch.Tensor, live: Any, *, on_host: bool) -> Any:
    """Return a tensor that is laid out like `live`. Only a shard that is not `on_host` is on a GPU.

    A fused optimizer needs its state to have the parameter's strides.
    """
    if dist_compat.is_sharded_tensor(live) and live.shape == meta.shape:
        return dist_compat.empty_sharded_like(live)
    is_dtensor = is_sharded(live) and not dist_compat.is_sharded_tensor(live)
    if (is_dtensor or is_fillable(live)) and live.shape == meta.shape:
        device = live.device if is_dtensor and not on_host else "cpu"
        return torch.empty_like(live, dtype=meta.dtype, device=device, requires_grad=False)
    if is_dtensor:
        return _empty_dtensor(meta, live.device_mesh, None)
    return torch.empty(meta.shape, dtype=meta.dtype, device="cpu")


def sharded_like(whole: torch.Tensor, live: Any) -> torch.Tensor:
    """Return this rank's part of a plain tensor, if `live` is sharded."""
    if type(whole) is not torch.Tensor or not is_sharded(live):
        return whole
    result: torch.Tensor = empty_like(whole, live, on_host=True)
    for corner, part in Sharding().chunks_of(result):
        sides = zip(corner, part.shape, strict=True)
        part.copy_(whole[tuple(slice(start, start + size) for start, size in sides)])
    return result


def _empty_dtensor(meta: torch.Tensor, mesh: Any, placements: Any) -> Any:
    """Without placements, it is replicated."""
    from torch.distributed import tensor as dtensor

    return dtensor.empty(meta.shape, dtype=meta.dtype, device_mesh=mesh, placements=placements)
