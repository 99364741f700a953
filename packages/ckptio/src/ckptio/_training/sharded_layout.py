"""The folder of a sharded checkpoint, which `torch.distributed.checkpoint` can also open.

Each save gives its shard files new names, and then replaces `.metadata`, which names them. That one
replacement is the commit. `.metadata` is torch's pickle, then an archive of ours, then that
archive's length. torch's unpickling stops before the archive, and ckptio never unpickles the rest.
"""

import contextlib
import io
import itertools
import json
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ckptio._base.crc import crc32
from ckptio._base.errors import damaged, unreadable
from ckptio._format.pickles.pickling import Capture
from ckptio._format.zip.batches import Write
from ckptio._format.zip.reader import open_archive
from ckptio._format.zip.writer import Archive
from ckptio._io.verify import Verification, verify_source
from ckptio._storage import files
from ckptio._storage.location import Url
from ckptio._storage.opening import open_source
from ckptio._storage.source import FileSource, Slice, Source

METADATA = ".metadata"

_FORMAT = 1
_INDEX_RECORD = "ckptio/shards.json"
_FOOTER = struct.Struct("<Q8s")
_FOOTER_MAGIC = b"ckptio\r\n"
_SHARD_FILE = re.compile(r"shard-[0-9a-f]{16}-[0-9]+\.distcp")


class Item(NamedTuple):
    """A chunk of a tensor, or a pickled value: one torch archive inside a shard file."""

    name: str
    offsets: list[int] | None
    sizes: list[int] | None
    file: str
    start: int
    length: int


def new_shard_names(count: int) -> list[str]:
    token = os.urandom(8).hex()
    return [f"shard-{token}-{rank}.distcp" for rank in range(count)]


def is_committed(folder: str | Url) -> bool:
    try:
        return METADATA in files.list_names(folder)
    except NotADirectoryError:
        return False


def commit(
    folder: str | Url,
    torch_metadata: bytes,
    items: list[Item],
    skeleton: Capture,
    extras: Mapping[str, bytes],
) -> None:
    """Make the shards that `items` name the folder's checkpoint, and delete all others."""
    index = {"format": _FORMAT, "metadata_crc": crc32(torch_metadata), "items": items}
    archive = Archive(skeleton, {**extras, _INDEX_RECORD: json.dumps(index).encode()})

    def produce(write: Write) -> None:
        write([torch_metadata])
        archive.write_to(write)
        write([_FOOTER.pack(archive.size, _FOOTER_MAGIC)])

    size = len(torch_metadata) + archive.size + _FOOTER.size
    files.put(files.child(folder, METADATA), size, produce)
    remove_shards(folder, keep={item.file for item in items})


def remove_shards(folder: str | Url, keep: Iterable[str] = ()) -> None:
    for name in set(filter(_SHARD_FILE.fullmatch, files.list_names(folder))) - set(keep):
        files.remove(files.child(folder, name))


def remove(folder: str | Url) -> None:
    """Delete our files, the commit first, and the folder if nothing else is in it."""
    files.remove(files.child(folder, METADATA))
    remove_shards(folder)
    files.remove_if_empty(folder)


def move(old: str | Url, new: str | Url) -> None:
    if not isinstance(old, Url):
        files.rename(old, new)
        return
    # The commit goes first, so that a kill leaves no step whose shards have gone.
    for name in sorted(files.list_names(old), key=lambda name: name != METADATA):
        files.rename(files.child(old, name), files.child(new, name))


@contextlib.contextmanager
def open_commit(folder: str | Url) -> Iterator[tuple[Source, list[Item]]]:
    """Open our archive in `.metadata`, and list the items of the shards."""
    with open_source(files.child(folder, METADATA)) as whole:
        end = whole.size - _FOOTER.size
        size, magic = _FOOTER.unpack(Slice(whole, end, _FOOTER.size).read(0, _FOOTER.size))
        if magic != _FOOTER_MAGIC:
            problem = "is cut off, or ckptio did not write it. Try torch.distributed.checkpoint."
            raise unreadable(whole.name, problem)
        source = Slice(whole, end - size, size)
        with open_archive(source) as reader:
            if _INDEX_RECORD not in reader.records:
                raise damaged(whole.name, "is missing", _INDEX_RECORD)
            index = json.loads(reader.read_alone(reader.records[_INDEX_RECORD]))
        if index["format"] > _FORMAT:
            raise ValueError(f"{folder} is in sharded format {index['format']}. Upgrade ckptio.")
        if crc32(whole.read(0, end - size)) != index["metadata_crc"]:
            raise damaged(whole.name, "torch's part of it fails its checksum")
        items = [Item(*fields) for fields in index["items"]]
        if not all(_SHARD_FILE.fullmatch(item.file) for item in items):
            raise damaged(whole.name, "names a file that is no shard", _INDEX_RECORD)
        yield source, items


def read_items(folder: str | Url, items: Iterable[Item]) -> Iterator[tuple[Item, Source]]:
    """Yield the items in the order of their files, each as bytes in memory."""
    for file, group in itertools.groupby(sorted(items, key=_place), key=lambda item: item.file):
        wanted, location = list(group), files.child(folder, file)
        with contextlib.ExitStack() as stack:
            try:
                shard = stack.enter_context(open_source(location))
            except FileNotFoundError:
                raise damaged(str(folder), f"its shard {file} is missing") from None
            shard.expect((item.start, item.start + item.length) for item in wanted)
            for item in wanted:
                data = Slice(shard, item.start, item.length).read(0, item.length)
                yield item, FileSource(io.BytesIO(data), f"{location} ({item.name})")


def verify(folder: str | Url) -> Verification:
    with open_commit(folder) as (source, items):
        reports = [verify_source(source)]
    reports += [verify_source(part) for _, part in read_items(folder, items)]
    return Verification(
        records=sum(report.records for report in reports),
        unchecked=sum(report.unchecked for report in reports),
    )


def _place(item: Item) -> tuple[str, int]:
    return item.file, item.start
