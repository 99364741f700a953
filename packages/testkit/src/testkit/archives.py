"""Inspect and damage checkpoint archives with `zipfile` alone, independently of ckptio."""

import struct
import zipfile
from collections.abc import Callable
from pathlib import Path


def record_spans(path: Path) -> dict[str, range]:
    """Return where each record's bytes lie in the file, by its name below the top folder."""
    spans = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for info in archive.infolist():
            file.seek(info.header_offset + 26)
            start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            spans[info.filename.partition("/")[2]] = range(start, start + info.compress_size)
    return spans


def flip_bit(path: Path, offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def damage_record(path: Path, name: str = "data/0") -> None:
    flip_bit(path, record_spans(path)[name][-1])


def rezip(
    path: Path,
    edit: Callable[[dict[str, bytes]], object] = lambda records: None,
    *,
    folder: str = "archive/",
    method: int = zipfile.ZIP_STORED,
) -> None:
    """Write an archive again, with true CRCs, after `edit` has changed its records in place."""
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    edit(records)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in sorted(records, reverse=True):
            archive.writestr(folder + name, records[name])
