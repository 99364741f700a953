"""Save and restore sharded state (FSDP2, DTensor), whole or not at all and with checksums."""

import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ckptio import _exports  # noqa: F401 (it gives the public classes their public names)
from ckptio._base import torch_compat
from ckptio._base.ranks import Ranks, is_distributed
from ckptio._state.entries import State
from ckptio._state.tensors import storages_in, tensors_in
from ckptio._state.watch import Watch
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.layout import FileLayout
from ckptio._step.plain_shards import write_shards
from ckptio._step.ranks_record import Seat
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.locate import locate
from ckptio._storage.store import PathLike

__all__ = ["restore", "save"]

# Connecting the ranks takes time, so each process group's connections are kept.
_ranks: weakref.WeakKeyDictionary[object, Ranks] = weakref.WeakKeyDictionary()
# With no manager to remember a restore, this holds the latest state's watch. That state is
# recognized by the memory of its tensors.
_latest: list[tuple[Watch, weakref.WeakSet[torch.UntypedStorage]]] = []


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
        state: As for `CheckpointManager`: names mapped to any ordinary objects.
        path: A folder or an fsspec URL that all ranks reach.
        process_group: The ranks; by default all, or this process if there is no group.
        per_rank: Entries that each rank saves whole, and that a new rank keeps as they are.
        weights_only: Refuse what `restore` would refuse with the same setting.
        storage_options: Arguments for a URL's fsspec file system.
    """
    checkpointer = Checkpointer(per_rank, weights_only=weights_only)
    ranks = _ranks_of(process_group)
    layout = ShardedLayout(locate(path, storage_options))
    resolved = checkpointer.resolve(ranks, state, is_restoring=False)
    watch, progress = _watch_for(resolved)
    ranks.together(watch.require_current, resolved, progress)
    ranks.first(_require_no_loss, watch, resolved, layout)
    contents = checkpointer.collect(ranks, resolved)
    step = checkpointer.capture(ranks, resolved, contents, ShardedLayout)
    write_shards(ranks, layout, step)
    for problem in watch.after_save(resolved, progress):
        warnings.warn(problem, stacklevel=2)


def restore(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    process_group: "dist.ProcessGroup | None" = None,
    per_rank: Iterable[str] = (),
    weights_only: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    strict: bool = True,
) -> None:
    """Load what `save` wrote into `state`, on any number of ranks. The arguments are `save`'s.

    It also takes a manager's single file, and a folder of `torch.distributed.checkpoint`.
    With `strict=False` it loads the parts that fit, and warns with those that it has left out.

    Raises:
        CorruptCheckpointError: On every rank, if one finds damage. `state` is then unchanged.
        ValueError: On every rank, if an entry does not fit. `state` is then unchanged.
    """
    checkpointer = Checkpointer(per_rank, weights_only=weights_only)
    ranks = _ranks_of(process_group)
    store = locate(path, storage_options)
    layout = FileLayout(store) if ranks.first(store.kind) == "file" else ShardedLayout(store)
    resolved = checkpointer.resolve(ranks, state, is_restoring=True)
    seat = Seat(ranks.rank, ranks.size)
    _, restoration = checkpointer.restore(ranks, seat, layout, resolved, strict=strict)
    watch, progress = _watch_for(resolved)
    watch.after_restore(resolved, restoration, progress)
    for message in restoration.warnings:
        warnings.warn(message, stacklevel=2)


def _require_no_loss(watch: Watch, state: State, layout: ShardedLayout) -> None:
    dropped = watch.dropped(state)
    if dropped and watch.file == str(layout.store) and layout.commit_file().kind():
        raise ValueError(
            f"{watch.file} has the entries {dropped}, which this save would delete. Save to "
            "another path, or remove that folder first."
        )


def _watch_for(state: State) -> tuple[Watch, int]:
    """Return the state's watch, and a count that goes up as its tensors are trained."""
    tensors = list(tensors_in([state.mapping, state.weights(), state.values.tensors]))
    storages = weakref.WeakSet(
        each for each in storages_in(tensors) if isinstance(each, torch.UntypedStorage)
    )
    watch = next((each for each, known in _latest if not known.isdisjoint(storages)), Watch())
    _latest[:] = [(watch, storages)]
    return watch, sum(map(torch_compat.version_of, tensors))


def _ranks_of(group: Any) -> Ranks:
    if group is None and is_distributed():
        group = dist.group.WORLD
    ranks = Ranks(group)
    return ranks if group is None else _ranks.setdefault(group, ranks)
