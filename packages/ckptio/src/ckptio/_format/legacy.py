"""Files from before torch 1.6: measured here, then read by torch itself.

Such a file is five pickles (magic number, version, system, the object, storage keys), and then
each storage as an 8-byte count and its bytes. It has no checksums.
"""

import pickle
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ckptio._base.errors import damaged
from ckptio._format.pickles.inert import take_apart
from ckptio._format.pickles.scan import Scan, scan
from ckptio._format.pickles.storages import MapLocation
from ckptio._format.pickles.unpickling import raise_if_damaged, refusal
from ckptio._storage.source import Source
from ckptio._storage.streams import reading

_PICKLES = 5
_COUNT_BYTES = 8
_FIRST_BYTES = 512
_CHUNK_BYTES = 4 << 20


class Measures(NamedTuple):
    """Where a file's object is pickled, where each storage starts, and what that pickle names."""

    pickled: range
    starts: dict[str, int]
    found: Scan


def load(source: Source, map_location: MapLocation, *, weights_only: bool) -> Any:
    found = measure(source).found
    return load_by_torch(source, map_location, weights_only=weights_only, found=found)


def load_tar(source: Source, map_location: MapLocation, *, weights_only: bool) -> Any:
    count_tar_members(source)
    if weights_only:
        reason = pickle.UnpicklingError("torch's first format, a tar archive, has no safe reader")
        raise refusal(source.name, reason)
    return load_by_torch(source, map_location, weights_only=False)


def measure(source: Source) -> Measures:
    """Check, without running the file, that it holds every byte that its pickles claim."""
    file = reading(_growing_chunks(source))
    pickles = []
    sizes: dict[str, int] = {}
    try:
        for _ in range(_PICKLES):
            start = file.tell()
            found = scan(file, source.size)
            sizes |= {claim.key: claim.nbytes for claim in found.claims}
            pickles.append((range(start, file.tell()), found))
        starts = {}
        end = file.tell()
        (pickled, found), (keys, _) = pickles[-2:]
        for key in take_apart(source.read(keys.start, len(keys))):
            starts[key] = end + _COUNT_BYTES
            end = starts[key] + sizes.pop(key)
        if sizes:
            raise ValueError("a storage has no bytes")
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(source.name, "it is cut off or broken inside a pickle") from error
    if end > source.size:
        raise damaged(source.name, f"it is cut off at {source.size:,} of {end:,} bytes")
    return Measures(pickled, starts, found)


def read_pickle(source: Source) -> tuple[bytes, dict[str, int]]:
    """As `measure`, but read the pickle."""
    span, starts, _ = measure(source)
    return source.read(span.start, len(span)), starts


def count_tar_members(source: Source) -> int:
    try:
        with source.as_file() as file, tarfile.open(fileobj=file, mode="r:") as archive:
            return len(archive.getmembers())
    except tarfile.TarError as error:
        raise damaged(source.name, "it is a cut-off or broken tar archive") from error


def load_by_torch(
    source: Source, map_location: Any, *, weights_only: bool, found: Scan | None = None
) -> Any:
    """Call `torch.load`. With what a scan has `found`, tell if the file is damaged."""
    try:
        with source.as_file() as file:
            return torch.load(file, map_location, weights_only=weights_only, mmap=False)
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise refusal(source.name, error) from None
        if found:
            raise_if_damaged(error, found, source.name, map_location)
        raise


def _growing_chunks(source: Source) -> Iterator[bytes]:
    """Read little past the pickles, whose end is not known, and yet make few requests."""
    offset = 0
    while size := min(offset // 2 + _FIRST_BYTES, _CHUNK_BYTES, source.size - offset):
        yield source.read(offset, size)
        offset += size
