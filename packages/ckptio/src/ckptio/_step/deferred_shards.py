"""The tensors of a sharded step that have been checked, and stay in its files until `apply`."""

from collections.abc import Sequence
from typing import Any

import torch

from ckptio._state.deferred import Backlog, Deferred, Stored
from ckptio._state.plan import Saved
from ckptio._step.chunk_reading import ChunkReader
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.twins import empty_like


class _ShardedTensor(Stored):
    def __init__(self, backlog: "DeferredShards", name: str, meta: torch.Tensor, twin: Any) -> None:
        self.name = name
        self.twin = twin
        self._backlog = backlog
        self._meta = meta

    def storage(self) -> torch.UntypedStorage:
        return self._meta.untyped_storage()

    def copy_into(self, target: torch.Tensor) -> None:
        self._backlog.fill_by_name([(self.name, target)])

    def read(self) -> torch.Tensor:
        new: torch.Tensor = empty_like(self._meta, self.twin, on_host=False)
        self.copy_into(new)
        return new


class DeferredShards(Backlog):
    """Their items have been checked, and are read a second time."""

    def __init__(self, step: ShardedLayout, items: list[Item], saved: Saved) -> None:
        super().__init__()
        self._step = step
        self._items = items
        self._placement = saved.placement

    def defer(self, name: str, meta: torch.Tensor, twin: Any) -> Deferred:
        return self.add(meta, _ShardedTensor(self, name, meta, twin))

    def fill(self, pairs: Sequence[tuple[torch.Tensor, Any]]) -> None:
        self.fill_by_name([(saved.stored.name, live) for live, saved in pairs])

    def fill_by_name(self, targets: list[tuple[str, torch.Tensor]]) -> None:
        reader = ChunkReader(self._placement, is_checked=True)
        for name, target in targets:
            reader.add(name, target, is_kept=False)
        reader.read(self._step, self._items)
        for name, target in targets:
            if reader.targets[name] is not target:  # Several take the same values.
                target.detach().copy_(reader.targets[name])
            torch.autograd.graph.increment_version(target)
