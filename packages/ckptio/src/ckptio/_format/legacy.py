"""Files from before torch 1.6: measured here, then read by torch itself.

Such a file is five pickles (magic number, version, system, the object, storage keys), and then
each storage as an 8-byte count and its bytes. It has no checksums.
"""

import pickle
import tarfile
from typing import Any

import torch

from ckptio._base.errors import damaged
from ckptio._format.pickles.inert import take_apart
from ckptio._format.pickles.scan import scan
from ckptio._format.pickles.storages import MapLocation
from ckptio._format.pickles.unpickling import refusal
from ckptio._storage.source import Source

_PICKLES = 5
_COUNT_BYTES = 8
_LINE_BYTES = 1 << 20
_READ_AHEAD_BYTES = 512


def load(source: Source, map_location: MapLocation, *, weights_only: bool) -> Any:
    measure(source)
    try:
        return _torch_load(source, map_location, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if weights_only:
            raise refusal(source.name, error) from None
        raise


def load_tar(source: Source, map_location: MapLocation, *, weights_only: bool) -> Any:
    count_tar_members(source)
    if weights_only:
        reason = pickle.UnpicklingError("torch's first format, a tar archive, has no safe reader")
        raise refusal(source.name, reason)
    return _torch_load(source, map_location, weights_only=False)


def measure(source: Source) -> tuple[bytes, dict[str, int]]:
    """Check, without running the file, that it holds every byte that its pickles claim.

    Returns:
        The object's pickle, and where the bytes of each storage start.
    """
    file, pickles = _Sequential(source), []
    sizes: dict[str, int] = {}
    try:
        for _ in range(_PICKLES):
            start = file.position
            sizes |= {claim.key: claim.nbytes for claim in scan(file, source.size)}
            pickles.append(bytes(file.seen[start : file.position]))
        starts, end = {}, file.position
        for key in take_apart(pickles[-1]):
            starts[key] = end + _COUNT_BYTES
            end = starts[key] + sizes.pop(key)
        if sizes:
            raise ValueError("a storage has no bytes")
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(source.name, "it is cut off or broken inside a pickle") from error
    if end > source.size:
        raise damaged(source.name, f"it is cut off at {source.size:,} of {end:,} bytes")
    return pickles[-2], starts


def count_tar_members(source: Source) -> int:
    try:
        with source.as_file() as file, tarfile.open(fileobj=file, mode="r:") as archive:
            return len(archive.getmembers())
    except tarfile.TarError as error:
        raise damaged(source.name, "it is a cut-off or broken tar archive") from error


def _torch_load(source: Source, map_location: Any, *, weights_only: bool) -> Any:
    with source.as_file() as file:
        return torch.load(file, map_location, weights_only=weights_only, mmap=False)


class _Sequential:
    """A file for `pickletools` that allocates no more than it holds, whatever a length claims."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.seen = bytearray()
        self.position = 0

    def read(self, size: int) -> bytes:
        if self.position + size > self._source.size:
            return b""
        self._see(self.position + size)
        self.position += size
        return bytes(self.seen[self.position - size : self.position])

    def readline(self) -> bytes:
        limit = min(self._source.size, self.position + _LINE_BYTES)
        while (end := self.seen.find(b"\n", self.position)) < 0 and len(self.seen) < limit:
            self._see(len(self.seen) + 1)
        return self.read(max(0, end + 1 - self.position))

    def _see(self, end: int) -> None:
        if (have := len(self.seen)) < min(end, self._source.size):
            end = min(max(end, have + have // 2 + _READ_AHEAD_BYTES), self._source.size)
            self.seen += self._source.read(have, end - have)
