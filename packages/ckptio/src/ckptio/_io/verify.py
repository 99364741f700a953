"""`verify`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from ckptio._format import legacy, safetensors
from ckptio._format.formats import Format, identify
from ckptio._format.pickles.storages import find_record
from ckptio._format.pickles.unpickling import claims_in
from ckptio._format.zip import spec
from ckptio._format.zip.reader import open_archive
from ckptio._io.jobs import open_source
from ckptio._storage.locate import locate_file
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.source import Source
from ckptio._storage.store import File, PathLike

_COUNT_UNCHECKED: dict[Format, Callable[[Source], int]] = {
    Format.LEGACY: lambda source: len(legacy.measure(source).starts),
    Format.LEGACY_TAR: legacy.count_tar_members,
    Format.SAFETENSORS: safetensors.count_tensors,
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
        CorruptCheckpointError: The file is damaged, or is not a checkpoint.
    """
    return verify_file(locate_file(path_or_url, storage_options, "read"))


def total(reports: Iterable[Verification]) -> Verification:
    reports = list(reports)
    return Verification(
        records=sum(each.records for each in reports),
        unchecked=sum(each.unchecked for each in reports),
    )


def verify_file(file: File) -> Verification:
    def attempt() -> Verification:
        with open_source(file) as source:
            return verify_source(source)

    return retrying(attempt, on=ReplacedError)


def verify_source(source: Source) -> Verification:
    kind = identify(source)
    if kind is not Format.ZIP:
        count = _COUNT_UNCHECKED[kind](source)
        return Verification(records=count, unchecked=count)
    with open_archive(source) as reader:
        if spec.TORCHSCRIPT_RECORD not in reader.records:
            for claim in claims_in(reader):
                find_record(reader, claim)
        reader.expect(sorted(reader.unread, key=lambda record: record.offset))
        reader.check_expected()
        unchecked = sum(not reader.has_checksum(record) for record in reader.records.values())
        return Verification(records=len(reader.records), unchecked=unchecked)
