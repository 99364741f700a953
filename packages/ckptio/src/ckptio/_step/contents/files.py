"""`Contents`, and those of a single file in any format."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptio._base.errors import unreadable
from ckptio._base.threads import ThreadPool
from ckptio._format import legacy, safetensors
from ckptio._format.formats import Format, identify
from ckptio._format.pickles import inert
from ckptio._format.pickles.inert import StorageRef
from ckptio._format.pickles.unpickling import read_pickle, stand_ins
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._step.chunks import Chunk
from ckptio._step.contents.leaves import Dense
from ckptio._step.contents.ranges import Ranges, Records, Storages, reading_pool
from ckptio._storage.source import Source


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds.

    Attributes:
        name: What messages call it.
        tree: The saved object, in stand-ins.
        storages: For each `file` that the tree's storages name, their reader.
        protocol: The pickle protocol in which to write any of it again.
        archive: The torch archive that has the tree, and a step's further records.
        notes: Those that a sharded step keeps in its first rank's part.
    """

    name: str
    tree: Any
    storages: dict[str, Storages]
    protocol: int = 2
    archive: Reader | None = None
    notes: dict[Any, Any] = field(default_factory=dict)

    def read(self, ref: StorageRef) -> torch.UntypedStorage:
        return self.storages[ref.file].read(ref)

    def check(self, tensor: Dense, chunk: Chunk) -> None:
        self.storages[tensor.storage.file].check(tensor, chunk)

    def fill(self, tensor: Dense, chunk: Chunk) -> None:
        self.storages[tensor.storage.file].fill(tensor, chunk)

    def tensor(self, tensor: Dense) -> torch.Tensor:
        """Read a tensor into new memory, with the strides that it was saved with."""
        return tensor.on(self.read(tensor.storage))


@contextlib.contextmanager
def contents_of(
    source: Source, *, verify: bool = True, pool: ThreadPool | None = None
) -> Iterator[Contents]:
    """Files that are open at the same time should share a `pool`."""
    with contextlib.ExitStack() as stack:
        kind = identify(source)
        if kind is Format.LEGACY_TAR:
            problem = "is in torch's first format, a tar archive, which only torch.load can open."
            raise unreadable(source.name, problem)
        pool = pool or stack.enter_context(reading_pool())
        if kind is Format.SAFETENSORS:
            tree, starts = safetensors.describe(source)
            ranges = Ranges(source, pool, lambda ref: starts[ref.claim.key])
            yield Contents(source.name, tree, {source.name: ranges})
            return
        archive = None
        storages: Storages
        if kind is Format.ZIP:
            archive = stack.enter_context(open_archive(source, verify=verify))
            pickled = read_pickle(archive)
            storages = Records(archive, pool)
        else:
            pickled, starts = legacy.read_pickle(source)
            storages = Ranges(source, pool, lambda ref: starts[ref.claim.key])
        tree = stand_ins(source.name, pickled)
        protocol = inert.protocol_of(pickled)
        del pickled  # It may be large.
        yield Contents(source.name, tree, {source.name: storages}, protocol, archive)
