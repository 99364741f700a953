"""Read a zip archive's index, and check every count and offset in it against the file.

`zipfile` checks neither the counts nor the extents up front, and is several times slower.
"""

import struct
from typing import NamedTuple

from ckptio._base.errors import damaged, unreadable
from ckptio._format.zip import spec
from ckptio._storage.source import Source

# Deflate can reach 1000:1, so a small file could otherwise claim all memory.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 256 << 20
_END_BYTES = spec.END64.size + spec.LOCATOR.size + spec.END.size
_TRUSTED_INDEX_BYTES = 16 << 20  # Check a larger index's magic before allocating for it.


class Record(NamedTuple):
    """One file inside the archive. Its header and bytes lie between `offset` and `limit`."""

    name: str
    zip_name: bytes
    offset: int
    limit: int
    stored_size: int
    size: int
    crc: int
    is_deflated: bool


class _Entry(NamedTuple):
    offset: int
    zip_name: bytes
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int


def read_index(source: Source) -> dict[str, Record]:
    """Return the checkpoint's records in file order, by their names below the top folder."""
    count, index_offset, index_size = _find_index(source)
    try:
        entries = sorted(_parse(source.read(index_offset, index_size), count))
    except (struct.error, ValueError) as error:
        raise damaged(source.name, "its index can't be read") from error
    folder = _find_top_folder(source, entries)
    limits = [entry.offset for entry in entries[1:]] + [index_offset]
    records: dict[str, Record] = {}
    for entry, limit in zip(entries, limits, strict=True):
        offset, zip_name, flags, method, crc, stored_size, size = entry
        if not zip_name.startswith(folder) or zip_name.endswith(b"/"):
            continue  # Zip tools add entries for folders, and macOS adds __MACOSX/.
        name = zip_name[len(folder) :].decode(errors="replace")
        is_deflated = method == spec.DEFLATED
        if flags & spec.FLAG_ENCRYPTED or not (is_deflated or method == spec.STORED):
            how = "encrypted" if flags & spec.FLAG_ENCRYPTED else f"packed by zip method {method}"
            problem = f"can't be read: record {name} is {how}. Unzip it, and zip it with `zip -0`."
            raise unreadable(source.name, problem, name)
        if offset + spec.LOCAL.size + len(zip_name) + stored_size > min(limit, index_offset) or (
            size != stored_size and not is_deflated
        ):
            raise damaged(source.name, "claims more bytes than the file has for it", name)
        if name in records:
            raise damaged(source.name, "is listed twice", name)
        records[name] = Record(name, zip_name, offset, limit, stored_size, size, crc, is_deflated)
    _check_expansion(source, records)
    return records


def _find_index(source: Source) -> tuple[int, int, int]:
    """Return the index's number of entries, offset and size."""
    # The end records are the last bytes, unless a zip tool has added a comment.
    for comment_size in 0, spec.MAX16:
        tail_size = min(source.size, _END_BYTES + comment_size)
        tail = source.read(source.size - tail_size, tail_size)
        last = max(0, tail_size - spec.END.size + len(spec.END_MAGIC))
        end = tail.rfind(spec.END_MAGIC, 0, last)
        if end >= _END_BYTES - spec.END.size:
            break
    if end < 0:
        raise damaged(source.name, "it is cut off before its index, as by an unfinished write")
    _, _, count, size, offset, _ = spec.END.unpack_from(tail, end)
    end64 = end - spec.LOCATOR.size - spec.END64.size
    if end64 >= 0 and tail.startswith(spec.END64_MAGIC, end64):
        *_, count, size, offset = spec.END64.unpack_from(tail, end64)
        end = end64
    # This also catches a cut-off file that ends in a zip which one of its tensors holds.
    if offset + size != source.size - tail_size + end:
        raise damaged(source.name, "its index is not where it says, so bytes were lost or added")
    if count * spec.ENTRY.size > size:
        raise damaged(source.name, f"it claims {count} records, more than its index can hold")
    if (
        size > _TRUSTED_INDEX_BYTES
        and source.read(offset, len(spec.ENTRY_MAGIC)) != spec.ENTRY_MAGIC
    ):
        raise damaged(source.name, "its index can't be read")
    return count, offset, size


def _parse(index: bytes, count: int) -> list[_Entry]:
    entries = []
    position = 0
    for _ in range(count):
        magic, flags, method, _, crc, stored_size, size, name_size, extra_size, rest, offset = (
            spec.ENTRY.unpack_from(index, position)
        )
        if magic != spec.ENTRY_MAGIC:
            raise ValueError("an entry is out of place")
        name_end = position + spec.ENTRY.size + name_size
        # Some Windows tools write backslashes, against the format.
        name = index[name_end - name_size : name_end].replace(b"\\", b"/")
        if spec.MAX32 in (size, stored_size, offset):
            extra = index[name_end : name_end + extra_size]
            size, stored_size, offset = _widen([size, stored_size, offset], extra)
        entries.append(_Entry(offset, name, flags, method, crc, stored_size, size))
        position = name_end + extra_size + rest
    if position != len(index):
        raise ValueError("the entries don't fill the index")
    return entries


def _widen(values: list[int], extra: bytes) -> list[int]:
    """Replace each value that overflowed by its 64-bit value from the zip64 extra field."""
    position = 0
    tag, size = spec.EXTRA.unpack_from(extra, position)
    while tag != spec.ZIP64_TAG:
        position += spec.EXTRA.size + size
        tag, size = spec.EXTRA.unpack_from(extra, position)
    layout = f"<{values.count(spec.MAX32)}Q"
    wide = iter(struct.unpack_from(layout, extra, position + spec.EXTRA.size))
    return [next(wide) if value == spec.MAX32 else value for value in values]


def _find_top_folder(source: Source, entries: list[_Entry]) -> bytes:
    """Return the prefix of the checkpoint's records, or say what else the archive holds."""
    pickle_name = spec.PICKLE_RECORD.encode()
    names = [entry.zip_name for entry in entries]
    pickles = [name for name in names if name.rpartition(b"/")[2] == pickle_name]
    if len(pickles) != 1:
        shown = ", ".join(name.decode(errors="replace")[:80] for name in names[:3]) or "nothing"
        raise unreadable(
            source.name,
            f"is a zip archive, but not one checkpoint: it has {len(pickles)} records called "
            f"data.pkl, and holds {shown}{', ...' if len(names) > 3 else ''}. "
            "If a checkpoint is among them, unzip it first.",
        )
    return pickles[0].removesuffix(pickle_name)


def _check_expansion(source: Source, records: dict[str, Record]) -> None:
    total = sum(record.size for record in records.values())
    if total > max(MAX_EXPANSION * source.size, ALWAYS_ALLOWED_BYTES):
        largest = max(records.values(), key=lambda record: record.size - record.stored_size)
        raise unreadable(
            source.name,
            f"would expand from {source.size:,} to {total:,} bytes, most of all in record "
            f"{largest.name}. The limit is {MAX_EXPANSION} times the file's size, or "
            f"{ALWAYS_ALLOWED_BYTES >> 20} MiB if that is more. If you trust the file, unzip it, "
            "and zip it with `zip -0`.",
            largest.name,
        )
