"""The folders of `ModelParallelStrategy` and `FSDPStrategy`, which pass over any plugin.

Such a folder has the shards of `torch.distributed.checkpoint`, and the rest in `meta.pt`. A new one
is built beside its place and renamed. In one that is replaced, the two can't change in one step.
So the shards' commit holds a copy of `meta.pt`, and a load puts that in place first.
"""

import dataclasses
import io
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from ckptio._base.errors import unreadable
from ckptio._base.memory import Capture, collector_paused
from ckptio._base.ranks import Ranks
from ckptio._format.pickles.pickling import capture
from ckptio._format.zip.reader import Reader
from ckptio._integrations.lightning import compat
from ckptio._io import jobs
from ckptio._io.save import ArchiveWriter, queue_snapshot
from ckptio._io.verify import verify_file
from ckptio._step import shard_index
from ckptio._step.layout import CapturedStep
from ckptio._step.plain_shards import capture_shards, verify_shards, write_shards
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.local import LocalStore
from ckptio._storage.store import Store
from ckptio._storage.streams import Stream

_RECORD = "ckptio/meta.pt"


class ShardedFolders:
    """All ranks call each method. The writes go through `queue`."""

    def __init__(self, queue: jobs.JobQueue) -> None:
        self._queue = queue
        self._ranks = Ranks(dist.group.WORLD)

    def save(
        self,
        strategy: Any,
        checkpoint: dict[str, Any],
        path: str,
        writing: Callable[[], AbstractContextManager[None]],
        *,
        in_background: bool,
    ) -> None:
        """The write runs inside `writing()`."""
        ranks = self._ranks
        folder = LocalStore(ranks.first(os.path.abspath, path))
        writers = ranks.in_background if in_background else ranks
        with collector_paused():
            step = capture_shards(ranks, compat.take_shards(strategy, checkpoint), strategy.model)
            step.records[_RECORD] = ranks.together(lambda: b"" if ranks.rank else _file(checkpoint))
        live = step.captures
        step.captures = []  # The job must not keep live tensors.

        def write(captures: list[Capture]) -> None:
            with writing():
                _write(writers, folder, dataclasses.replace(step, captures=captures))

        if in_background:
            queue_snapshot(live, write, folder, self._queue, max_snapshots=2, ranks=ranks)
        else:
            self._queue.wait()
            write(live)
            self._queue.raise_error()

    def check(self, path: str) -> None:
        """Raise on all ranks if the checkpoint is damaged. Lightning then reads it."""
        ranks = self._ranks
        store = LocalStore(ranks.first(os.path.abspath, path))
        jobs.wait_for(store)
        if ranks.first(_check_all_but_shards, store):
            verify_shards(ranks, ShardedLayout(store))

    def close(self) -> None:
        self._ranks.disconnect()


def _file(checkpoint: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    ArchiveWriter(Stream(file))(capture(checkpoint))
    return file.getvalue()


def _write(ranks: Ranks, folder: Store, step: CapturedStep) -> None:
    staging = folder.parent().child(f".{os.path.basename(folder.address)}.partial")

    def is_replaced_in_place() -> bool:
        staging.remove()
        return _is_ours(folder)

    def finish() -> None:
        _put(target.child(compat.META_FILE), step.records[_RECORD])
        if target is staging:
            folder.remove()  # A file, or a folder of Lightning's own.
            staging.rename(folder)

    target = folder if ranks.first(is_replaced_in_place) else staging
    write_shards(ranks, ShardedLayout(target), step)
    ranks.first(finish)


def _check_all_but_shards(store: Store) -> bool:
    """Tell whether it is a folder that ckptio has written."""
    if store.kind() == "file":
        verify_file(store)
    if not _is_ours(store):
        return False
    data = ShardedLayout(store).read_record(_meta_in)
    if data is None:
        raise unreadable(str(store), "is a sharded step, but not one of Lightning's.")
    file = store.child(compat.META_FILE)
    if file.kind():
        with file.open() as source:
            if source.read(0, source.size) == data:
                return True
    _put(file, data)
    return True


def _meta_in(reader: Reader) -> bytes | None:
    record = reader.records.get(_RECORD)
    return None if record is None else bytes(reader.read_alone(record))


def _is_ours(store: Store) -> bool:
    return store.kind() == "directory" and any(map(shard_index.token_of, store.list_names()))


def _put(file: Store, data: bytes) -> None:
    file.put(len(data), lambda write: write([data]))
