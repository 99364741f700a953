"""`Uploaders`: the ranks that copy their own shards to the mirror, when rank 0's `Mirror` asks.

After each save, every other rank has a job that serves rank 0 until that has nothing left to copy.
So no rank's process ends before its shards are in the mirror.
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from ckptio._base.errors import damaged
from ckptio._base.ranks import ALONE, Ranks, portable
from ckptio._io.jobs import JobQueue
from ckptio._run.folder import RunFolder
from ckptio._step import shard_index
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout


class Uploaders:
    """All ranks call `connect` and `open` together. Only rank 0 calls `copy` and `dismiss`.

    Attributes:
        opened: How many turns of serving have begun.
    """

    def __init__(self, source: RunFolder, target: RunFolder) -> None:
        self.opened = 0
        self._dismissed = 0
        self._source = source
        self._target = target
        self._ranks = ALONE
        self._queue = JobQueue()
        self._is_broken = False

    def connect(self, ranks: Ranks) -> None:
        """Call this on the main thread, so that all ranks connect their lines in one order."""
        if self._ranks.size < ranks.size:
            self._ranks = ranks.on_a_new_line()

    def open(self) -> None:
        self.opened += 1
        if self._ranks.rank:
            turn = self.opened
            self._queue.submit(lambda: self._serve(turn), self._target.control)

    def copy(self, name: str) -> None:
        """Copy a step, or a shared file."""
        layout = self._source.layout(name)
        target = self._target.store.child(name)
        if isinstance(layout, ShardedLayout):
            layout.copy(target, lambda items: self._copy_shards(name, items))
        else:
            layout.copy(target)

    def dismiss(self, turn: int) -> None:
        """Let the others go, unless a later turn than this has begun."""
        if self._ranks.rank or turn <= self._dismissed:
            return
        if self._has_company():
            with contextlib.suppress(ConnectionError):
                self._on_the_line(self._ranks.first, lambda: turn)
        self._dismissed = turn

    def close(self) -> None:
        self._queue.wait()
        self._ranks.disconnect()

    def _has_company(self) -> bool:
        is_first = self._ranks.rank == 0 and self._ranks.size > 1
        return is_first and self.opened > self._dismissed and not self._is_broken

    def _serve(self, turn: int) -> None:
        with contextlib.suppress(ConnectionError):  # Rank 0 is gone, and reports what it can.
            while self._dismissed < turn and not self._is_broken:
                order = self._on_the_line(self._ranks.first, lambda: None)
                if isinstance(order, int):
                    self._dismissed = order
                else:
                    self._on_the_line(self._upload_together, self._ranks, order, [])

    def _copy_shards(self, name: str, items: list[Item]) -> None:
        errors = None
        if self._has_company():
            with contextlib.suppress(ConnectionError):
                self._on_the_line(self._ranks.first, lambda: name)
                errors = self._on_the_line(self._upload_together, self._ranks, name, items)
        if errors is None:
            errors = self._upload_together(ALONE, name, items)
        for error in errors:
            raise error

    def _upload_together(self, ranks: Ranks, name: str, items: list[Item]) -> list[Exception]:
        """Errors travel as results, so that one that is raised here means a lost connection."""
        layout = ShardedLayout(self._source.store.child(name))
        errors: list[Exception] = []

        def files_here() -> list[str]:
            with contextlib.suppress(OSError):
                return layout.store.list_names()
            return []

        def assign(files: list[list[str]]) -> list[list[Item]]:
            shares, missing = _shares(items, files)
            if missing and ranks.size < self._ranks.size:
                errors.append(OSError(f"{missing[0]} of {name} is on another node's disk."))
            elif missing:
                errors.append(damaged(str(layout.store), f"its shard {missing[0]} is missing"))
            return [[] for _ in shares] if missing else shares

        def upload() -> Exception | None:
            try:
                layout.copy_files(self._target.store.child(name), own)
            except Exception as error:
                return portable(error)
            return None

        own = ranks.exchange(files_here, assign)
        return errors + list(filter(None, ranks.each(upload)))

    def _on_the_line(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except RuntimeError as error:  # That is how gloo reports a rank that has ended.
            self._is_broken = True
            self._ranks.disconnect()
            raise ConnectionError from error


def _shares(items: list[Item], files: list[list[str]]) -> tuple[list[list[Item]], list[str]]:
    """Give each file to the rank that wrote it, or else to one that sees it. List the others."""
    seen_by = collections.defaultdict(list)
    for rank, names in enumerate(files):
        for name in names:
            seen_by[name].append(rank)
    uploader = {}
    for name, ranks in seen_by.items():
        token = shard_index.token_of(name)
        writers = (rank for rank in ranks if name == shard_index.shard_name(token, rank))
        uploader[name] = next(writers, ranks[0])
    shares: list[list[Item]] = [[] for _ in files]
    for item in items:
        if item.file in uploader:
            shares[uploader[item.file]].append(item)
    return shares, sorted({item.file for item in items} - uploader.keys())
