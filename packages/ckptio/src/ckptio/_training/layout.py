"""`Layout`: how one step of a run is stored. `FileLayout` stores it as one torch file.

Listing a run's steps must not import torch, so a layout imports that only to write or to verify.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

from ckptio._io.jobs import open_source
from ckptio._storage.source import Source
from ckptio._storage.store import Store

if TYPE_CHECKING:
    from ckptio._base.memory import Capture
    from ckptio._io.verify import Verification
    from ckptio._training.ranks import Ranks

# Given the archive's contents and the live state, it reads any tensors that are stored elsewhere.
Fill: TypeAlias = Callable[[dict[str, Any], Mapping[str, Any]], dict[str, Any]]


class Staged(NamedTuple):
    """One rank's state, divided for writing. Nothing in it has been copied.

    Attributes:
        archived: What `commit` stores in the step's archive.
        shards: The parts that this rank may have to store in `write`.
        plan: What the layout needs to know about those.
        tensor_names: The names of the sharded tensors. All ranks must have the same.
    """

    archived: dict[str, Any]
    shards: list[Capture]
    plan: Any
    tensor_names: list[str]


class Layout(Protocol):
    """One step at one place.

    To save it, every rank calls `stage` and then `write`, and then rank 0 calls `commit`. Until
    `commit` returns, readers find the step that was there before, or none. Only `stage` needs the
    live state, so the other two can run in the background on a snapshot.

    Attributes:
        store: The step's file or folder.
        suffix: How the name of a manager's step ends.
    """

    store: Store
    suffix: ClassVar[str]

    def __init__(self, store: Store) -> None:
        """Name a step. This does no I/O."""

    @staticmethod
    def stage(contents: dict[str, Any], own_names: Collection[str]) -> Staged:
        """Divide this rank's entries. `own_names` are those that differ between ranks."""

    def write(self, shards: list[Capture], plan: Any, ranks: Ranks) -> Any:
        """Store this rank's part. On rank 0, return the manifest that `commit` needs."""

    def commit(self, archived: Capture, extras: Mapping[str, bytes], manifest: Any) -> None:
        """Store the archive, with `extras` as further records. That makes the step appear."""

    def commit_file(self) -> Store:
        """Return the file that `commit` writes."""

    def is_committed(self) -> bool:
        """Tell whether the existing file or folder is a step, and not what a killed save left."""

    def open(self) -> contextlib.AbstractContextManager[tuple[Source, Fill]]:
        """Open the step's archive."""

    def peek(self) -> contextlib.AbstractContextManager[Source]:
        """Open the archive without waiting for a pending write, which a job may be a part of."""

    def copy(self, target: Store) -> None:
        """Copy the step to any store, where it appears whole or not at all."""

    def verify(self) -> Verification:
        """Check every record of the step."""

    def remove(self) -> None:
        """Delete the step. A kill leaves it either whole or uncommitted."""


@dataclass
class FileLayout(Layout):
    """A single torch file. Rank 0 writes all of it in `commit`."""

    store: Store
    suffix = ".pt"

    @staticmethod
    def stage(contents: dict[str, Any], own_names: Collection[str]) -> Staged:
        return Staged(contents, [], None, [])

    def write(self, shards: list[Capture], plan: None, ranks: Ranks) -> None:
        """Do nothing, because nothing is sharded."""

    def commit(self, archived: Capture, extras: Mapping[str, bytes], manifest: None) -> None:
        from ckptio._io.save import ArchiveWriter

        ArchiveWriter(self.store)(archived, extras)

    def commit_file(self) -> Store:
        return self.store

    def is_committed(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Source, Fill]]:
        with open_source(self.store) as source:
            yield source, lambda contents, state: contents

    def peek(self) -> contextlib.AbstractContextManager[Source]:
        return self.store.open()

    def copy(self, target: Store) -> None:
        self.store.copy(target)

    def verify(self) -> Verification:
        from ckptio._io.verify import verify_file

        return verify_file(self.store)

    def remove(self) -> None:
        self.store.remove()
