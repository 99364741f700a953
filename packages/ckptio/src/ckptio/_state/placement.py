"""Decide which device a saved tensor or generator returns to, as a run may move to other GPUs."""

import weakref
from collections.abc import Callable, Iterable

import torch

from ckptio._base import torch_compat
from ckptio._base.ranks import is_distributed
from ckptio._state.deferred import class_of
from ckptio._state.tensors import storage_of


def gpus_in_use() -> list[int]:
    """Return the CUDA devices on which this process has tensors. It starts no context."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_allocated(index)]


class Placement:
    """The devices of one checkpoint's tensors. `to_host` and `to_device` are `map_location`s.

    Args:
        weights: Returns the live state's weights, which show where the run is now.
    """

    def __init__(self, weights: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._weights = weights
        self._saved_devices: set[str] = set()
        self._saved_on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._targets: dict[str, str] = {}

    @property
    def has_device_tensors(self) -> bool:
        return bool(self._saved_devices)

    def to_host(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        """Leave a storage in host memory, and note where it was saved from."""
        if location != "cpu":
            self._saved_devices.add(location)
        elif torch.cuda.is_initialized():  # Only then does it matter, and noting takes time.
            self._saved_on_host.add(storage)
        return storage

    def to_device(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        """Send a storage to the device that now stands for the one it was saved from."""
        self.to_host(storage, location)
        if location == "cpu":
            return storage
        if location not in self._targets:
            self._targets[location] = self._target_for(torch.device(location))
        return torch_compat.restorer(self._targets[location])(storage, location)

    def note_copy(self, saved: torch.Tensor, copy: torch.Tensor) -> None:
        """Let `copy` count as saved from the same kind of device."""
        if self._is_from_host(saved):
            self._saved_on_host.add(copy.untyped_storage())

    def was_on_host(self, tensor: torch.Tensor) -> bool:
        """Tell whether a run that used a GPU kept this saved tensor in host memory."""
        return self.has_device_tensors and self._is_from_host(tensor)

    def was_on_device(self, tensor: torch.Tensor) -> bool:
        is_noted = self.has_device_tensors and torch.cuda.is_initialized()
        return is_noted and not self._is_from_host(tensor)

    def _is_from_host(self, tensor: torch.Tensor) -> bool:
        is_dense = class_of(tensor) is torch.Tensor and tensor.layout is torch.strided
        return is_dense and storage_of(tensor) in self._saved_on_host

    def _target_for(self, saved: torch.device) -> str:
        backend = getattr(torch, saved.type, None)
        if backend is None or not backend.is_available():
            return "cpu"
        index = saved.index or 0
        # With several processes, the saved index is the writer's, and each has a GPU of its own.
        is_shared = is_distributed()
        is_there = not is_shared and index < backend.device_count()
        if saved.type == "cuda":
            others = [torch.device(each).index or 0 for each in self._saved_devices]
            before = sorted({index, *([] if is_shared else others)})
            live = sorted({each.device.index for each in self._weights() if each.is_cuda})
            if is_there and live and set(live) <= set(before):
                return str(saved)  # The model has not moved.
            for now in live, gpus_in_use():
                if len(now) == len(before):
                    return f"cuda:{now[before.index(index)]}"
        return str(saved) if is_there else saved.type
