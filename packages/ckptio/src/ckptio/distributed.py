"""Save and restore sharded state (FSDP2, DTensor), whole or not at all and with checksums."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from ckptio._storage.location import PathLike, anchored, locate
from ckptio._training.distributed_state import Stored, Team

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
    team = _team(process_group, per_rank, weights_only)
    folder = anchored(locate(path, storage_options))
    team.write_sharded(folder, team.prepare(state, always_sharded=True), {})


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
    stored = Stored(anchored(locate(path, storage_options)), is_sharded=True)
    _team(process_group, per_rank, weights_only).restore(stored, state)


def _team(group: Any, per_rank: Iterable[str], weights_only: bool) -> Team:
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    return Team(group, per_rank, weights_only=weights_only)
