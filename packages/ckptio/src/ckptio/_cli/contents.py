"""A file of any format as a tree of inert stand-ins, with its storages read on demand."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ckptio._base import memory
from ckptio._base.errors import unreadable
from ckptio._format import legacy, safetensors
from ckptio._format.formats import Format, identify
from ckptio._format.pickles import inert
from ckptio._format.pickles.inert import StorageRef
from ckptio._format.pickles.storages import find_record, is_swapped, read_storage
from ckptio._format.pickles.unpickling import read_pickle, stand_ins
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._step.frozen_index import FrozenIndex
from ckptio._storage.source import Source


@dataclass(frozen=True)
class Contents:
    """What a file holds.

    Attributes:
        name: What messages call the file.
        tree: The saved object, in stand-ins.
        protocol: The pickle protocol in which to write any of it again.
        read: Reads one of the tree's storages.
        frozen: What a manager's step has left to a shared file.
    """

    name: str
    tree: Any
    protocol: int
    read: Callable[[StorageRef], torch.UntypedStorage]
    frozen: FrozenIndex | None = None


@contextlib.contextmanager
def contents_of(source: Source) -> Iterator[Contents]:
    with contextlib.ExitStack() as stack:
        kind = identify(source)
        frozen = None
        if kind is Format.LEGACY_TAR:
            problem = "is in torch's first format, a tar archive, which only torch.load can open."
            raise unreadable(source.name, problem)
        if kind is Format.ZIP:
            reader = stack.enter_context(open_archive(source))
            pickled = read_pickle(reader)
            frozen = FrozenIndex.read(reader)
            read = functools.partial(_read_record, reader, swapped=is_swapped(reader))
        else:
            describe = legacy.read_pickle if kind is Format.LEGACY else safetensors.as_pickle
            pickled, starts = describe(source)
            read = functools.partial(_read_range, source, starts)
        tree = stand_ins(source.name, pickled)
        protocol = inert.protocol_of(pickled)
        del pickled  # It may be large.
        yield Contents(source.name, tree, protocol, read, frozen)


def _read_record(reader: Reader, ref: StorageRef, *, swapped: bool) -> torch.UntypedStorage:
    record = find_record(reader, ref.claim)
    reader.expect([record])
    storage = read_storage(reader, record)
    if swapped:
        storage.byteswap(ref.claim.dtype)
    return storage


def _read_range(source: Source, starts: dict[str, int], ref: StorageRef) -> torch.UntypedStorage:
    start = starts[ref.claim.key]
    size = ref.claim.nbytes
    storage: torch.UntypedStorage = torch.UntypedStorage(size)[:]
    source.expect([(start, start + size)])
    source.read_into(memory.view_of(storage, size), start)
    return storage
