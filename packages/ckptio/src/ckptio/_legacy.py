"""Files from before torch 1.6: measured here, then read by torch itself.

Such a file is five pickles (magic number, version, system, the object, storage keys), and then
each storage as an 8-byte count and its bytes. It has no checksums.
"""

import io
import pickle
import tarfile
from typing import Any

import torch

from ckptio._errors import damaged
from ckptio._scan import scan
from ckptio._source import Source
from ckptio._storages import MapLocation
from ckptio._unpickling import refusal

_PICKLES = 5
_COUNT_BYTES = 8


def load(source: Source, map_location: MapLocation, *, weights_only: bool) -> Any:
    count_storages(source)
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


def count_storages(source: Source) -> int:
    """Check, without running the file, that it holds every byte that its pickles claim."""
    file = _Bounded(source)
    try:
        sizes = {claim.key: claim.nbytes for _ in range(_PICKLES) for claim in scan(file)}
    except ValueError as error:
        raise damaged(source.name, "it is cut off or broken inside a pickle") from error
    claimed = file.position + sum(_COUNT_BYTES + size for size in sizes.values())
    if claimed > source.size:
        raise damaged(source.name, f"it is cut off at {source.size:,} of {claimed:,} bytes")
    return len(sizes)


def count_tar_members(source: Source) -> int:
    try:
        with tarfile.open(fileobj=source.rewound(), mode="r:") as archive:
            return len(archive.getmembers())
    except tarfile.TarError as error:
        raise damaged(source.name, "it is a cut-off or broken tar archive") from error


def _torch_load(source: Source, map_location: Any, *, weights_only: bool) -> Any:
    return torch.load(source.rewound(), map_location, weights_only=weights_only, mmap=False)


class _Bounded:
    """A file for `pickletools` that allocates no more than it holds, whatever a length claims."""

    def __init__(self, source: Source) -> None:
        self._file = source.rewound()
        self._size = source.size
        self.position = 0

    def read(self, size: int) -> bytes:
        return self._advance(self._file.read(min(size, self._size - self.position)))

    def readline(self) -> bytes:
        return self._advance(self._file.readline(io.DEFAULT_BUFFER_SIZE))

    def _advance(self, data: bytes) -> bytes:
        self.position += len(data)
        return data
