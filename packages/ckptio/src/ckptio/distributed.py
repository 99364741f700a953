"""Save and restore sharded state (FSDP2, DTensor), whole or not at all and with checksums."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from ckptio._format.pickles.pickling import capture
from ckptio._storage.locate import locate
from ckptio._storage.store import PathLike
from ckptio._training.distributed_state import DistributedState
from ckptio._training.sharded_layout import ShardedLayout

__all__ = ["restore", "save"]


def save(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    process_group: "dist.ProcessGroup | None" = None,
    per_rank: Iterable[str] = (),
    weights_only: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write `state` so that the folder `path` holds the old checkpoint or the new one.

    Every rank calls it. `torch.distributed.checkpoint.load` also opens the result.

    Args:
        state: As for `CheckpointManager`: names mapped to stateful objects, tensors or values.
        path: A folder or an fsspec URL that all ranks reach.
        process_group: The ranks; by default all, or this process if there is no group.
        per_rank: The entries that differ between ranks. An `RNGState` always counts as one.
        weights_only: Refuse what `restore` would refuse with the same setting.
        storage_options: Arguments for a URL's fsspec file system.
    """
    distributed = _distributed_state(process_group, per_rank, weights_only)
    step = ShardedLayout(locate(path, storage_options))
    _, staged, records = distributed.collect(state, ShardedLayout)
    manifest = step.write(staged, distributed.ranks)
    distributed.ranks.first(lambda: step.commit(capture(staged.archived), records, manifest))


def restore(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    process_group: "dist.ProcessGroup | None" = None,
    per_rank: Iterable[str] = (),
    weights_only: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Load what `save` wrote into `state`, on any number of ranks. The arguments are `save`'s.

    Raises:
        CorruptCheckpointError: On every rank, if one finds damage. `state` is then unchanged.
    """
    step = ShardedLayout(locate(path, storage_options))
    _distributed_state(process_group, per_rank, weights_only).restore(step, state)


def _distributed_state(group: Any, per_rank: Iterable[str], weights_only: bool) -> DistributedState:
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    return DistributedState(group, per_rank, weights_only=weights_only)
