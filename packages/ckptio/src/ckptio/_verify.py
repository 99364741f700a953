"""`verify`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from ckptio import _legacy, _safetensors
from ckptio._formats import Format, identify
from ckptio._location import PathLike
from ckptio._reader import open_archive
from ckptio._source import open_source
from ckptio._storages import find_record
from ckptio._unpickling import scan_archive

_COUNT_UNCHECKED = {
    Format.LEGACY: _legacy.count_storages,
    Format.LEGACY_TAR: _legacy.count_tar_members,
    Format.SAFETENSORS: _safetensors.count_tensors,
}


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found in a file that has no sign of damage.

    Attributes:
        records: How many records the file has: one for each storage, and a few more.
        unchecked: How many of them carry no checksum, so that damage there would go unnoticed.
    """

    records: int
    unchecked: int


def verify(
    path_or_url: PathLike | IO[bytes], *, storage_options: Mapping[str, Any] | None = None
) -> Verification:
    """Check a file's structure and every CRC, in bounded memory and without unpickling it.

    Raises:
        CorruptCheckpointError: The file is damaged, or is no checkpoint.
    """
    with open_source(path_or_url, storage_options) as source:
        if (kind := identify(source)) is not Format.ZIP:
            count = _COUNT_UNCHECKED[kind](source)
            return Verification(records=count, unchecked=count)
        with open_archive(source, verify=True) as reader:
            for claim in scan_archive(reader):
                find_record(reader, claim)
            reader.check_unread()
            unchecked = sum(not reader.has_checksum(record) for record in reader.records.values())
            return Verification(records=len(reader.records), unchecked=unchecked)
