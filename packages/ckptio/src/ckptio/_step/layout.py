"""`Layout`: how one step of a run is stored. `FileLayout` stores it as one torch file.

Listing a run's steps must not import torch, so a layout imports that only to write or to verify.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from ckptio._format.formats import Format, identify
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io.jobs import open_source
from ckptio._step.metadata import StepMetadata
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.source import Source
from ckptio._storage.store import Store

if TYPE_CHECKING:
    from ckptio._base.memory import Capture
    from ckptio._base.ranks import Ranks
    from ckptio._io.verify import Verification
    from ckptio._step.shard_index import Item

_T = TypeVar("_T")


class Layout(Protocol):
    """One step at one place, as a run's folder sees it.

    Attributes:
        store: The step's file or folder.
    """

    store: Store

    def commit_file(self) -> Store:
        """Return the file whose writing makes the step appear."""

    def is_committed(self) -> bool:
        """Tell whether the existing file or folder is a step, and not what a killed save left."""

    def metadata(self) -> StepMetadata | None:
        """Return what retention goes by, or None for a step that must never be deleted."""

    def copy(self, target: Store) -> None:
        """Copy the step to any store, where it appears only if it is whole and sound."""

    def verify(self) -> Verification:
        """Check every record of the step."""

    def remove(self) -> None:
        """Delete the step. A kill leaves it either whole or uncommitted."""


@dataclass
class CapturedStep:
    """One rank's part of a step, ready to be written.

    Attributes:
        layout: The layout that it needs.
        captures: The step's archive, which is empty on all ranks but the first, and then any
            shards. They are live memory, or a snapshot of it.
        shard_plan: What the layout needs to know about the shards.
        records: On rank 0, further records for the archive.
    """

    layout: type[StateLayout]
    captures: list[Capture]
    shard_plan: Any = None
    records: dict[str, bytes] = field(default_factory=dict)


@dataclass
class StateLayout(Layout):
    """A step that holds a state, around a torch archive.

    To save it, every rank calls `write`, and then rank 0 calls `commit`. Until `commit` returns,
    readers find the step that was there before, or none. Both can run in the background on a
    snapshot.

    Attributes:
        suffix: How the name of a manager's step ends.
        shared: Its file of frozen parameters, if that is not to be looked for beside it.
    """

    store: Store
    suffix: ClassVar[str]
    shared: StateLayout | None = None

    def write(self, step: CapturedStep, ranks: Ranks) -> Any:
        """Store this rank's shards, if any. On rank 0, return the index that `commit` needs."""

    @abc.abstractmethod
    def commit(self, step: CapturedStep, index: Any) -> None:
        """Store the archive. That makes the step appear."""

    @abc.abstractmethod
    def open(
        self, *, waits: bool = True
    ) -> contextlib.AbstractContextManager[tuple[Source, list[Item]]]:
        """Open the step's archive, and list the items that are stored outside it.

        A job must not wait for a pending write of the archive, as it may be a part of that write.
        """

    def metadata(self) -> StepMetadata | None:
        return self.read_record(StepMetadata.read)

    def read_record(self, read: Callable[[Reader], _T]) -> _T | None:
        """Return what `read` finds in the archive, or None if the file is of another format."""

        def attempt() -> _T | None:
            with self.open(waits=False) as (source, _):
                if identify(source) is not Format.ZIP:
                    return None
                with open_archive(source) as reader:
                    return read(reader)

        return retrying(attempt, on=ReplacedError)


class FileLayout(StateLayout):
    """A single torch file. Rank 0 writes all of it in `commit`."""

    suffix = ".pt"

    def commit(self, step: CapturedStep, index: None) -> None:
        from ckptio._io.save import ArchiveWriter

        ArchiveWriter(self.store)(step.captures[0], step.records)

    def commit_file(self) -> Store:
        return self.store

    def is_committed(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self, *, waits: bool = True) -> Iterator[tuple[Source, list[Item]]]:
        opened = open_source(self.store) if waits else self.store.open()
        with opened as source:
            yield source, []

    def copy(self, target: Store) -> None:
        from ckptio._io.verify import verify_source

        self.store.copy(target, verify_source)

    def verify(self) -> Verification:
        from ckptio._io.verify import verify_file

        return verify_file(self.store)

    def remove(self) -> None:
        self.store.remove()
