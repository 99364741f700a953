"""The `.metadata` file of a sharded folder, which lists the items in its shard files.

It holds torch's pickle, then our archive, then that archive's length. torch reads only the pickle,
and ckptio never unpickles it.
"""

import json
import re
import struct
from typing import Any, NamedTuple

from ckptio._base.crc import crc32
from ckptio._base.errors import damaged
from ckptio._format.zip.reader import open_archive
from ckptio._storage.source import Slice, Source

NAME = ".metadata"  # It sorts before the shards, so a renamed folder loses its commit first.
SHARD_FILE = re.compile(r"shard-([0-9a-f]{16})-([0-9]+|[0-9]+-spare|part)\.distcp")
_FORMAT = 2
_RECORD = "ckptio/shards.json"
_FOOTER = struct.Struct("<Q8s")
FOOTER_MAGIC = b"ckptio\r\n"


class Item(NamedTuple):
    """A chunk of a tensor, or a pickled value. It is one torch archive inside a shard file."""

    name: str
    offsets: list[int] | None
    sizes: list[int] | None
    file: str
    start: int
    length: int

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        """What its copies have in common."""
        return self.name, tuple(self.offsets or ())


def shard_name(token: str, rank: int, *, is_spare: bool = False) -> str:
    return f"shard-{token}-{rank}{'-spare' * is_spare}.distcp"


def part_name(token: str) -> str:
    """Name the file that lists the items on one node's disk, if that has only some of them."""
    return f"shard-{token}-part.distcp"


def token_of(file: str) -> str:
    """Return the token of the save that has written a shard file, or "" for any other file."""
    match = SHARD_FILE.fullmatch(file)
    return match[1] if match else ""


def as_records(torch_metadata: bytes, items: list[Item]) -> dict[str, bytes]:
    index = {"format": _FORMAT, "metadata_crc": crc32(torch_metadata), "items": items}
    return {_RECORD: json.dumps(index).encode()}


def footer(archive_size: int) -> bytes:
    return _FOOTER.pack(archive_size, FOOTER_MAGIC)


def parse(whole: Source) -> tuple[Source, list[Item]]:
    """Return our archive in the file, and the items."""
    end = whole.size - _FOOTER.size
    size, magic = _FOOTER.unpack(Slice(whole, end, _FOOTER.size).read(0, _FOOTER.size))
    if magic != FOOTER_MAGIC:
        raise damaged(whole.name, "it is cut off")
    source = Slice(whole, end - size, size)
    with open_archive(source) as reader:
        if _RECORD not in reader.records:
            raise damaged(whole.name, "is missing", _RECORD)
        index = json.loads(reader.read_alone(reader.records[_RECORD]))
    version = index["format"]
    if version > _FORMAT:
        raise ValueError(f"{whole.name} is in sharded format {version}. Upgrade ckptio.")
    if crc32(whole.read(0, end - size)) != index["metadata_crc"]:
        raise damaged(whole.name, "torch's part of it fails its checksum")
    return source, as_items(index["items"], whole.name)


def as_items(rows: list[list[Any]], file: str) -> list[Item]:
    items = [Item(*fields) for fields in rows]
    if not all(SHARD_FILE.fullmatch(item.file) for item in items):
        raise damaged(file, "it names a file that is not a shard")
    return items
