"""A step as a folder of shards, which `torch.distributed.checkpoint` can also open.

Each save gives its shard files new names, and then replaces `.metadata`, which lists them. That one
replacement is the commit. `.metadata` holds torch's pickle, then our archive, then that archive's
length. torch reads only the pickle, and ckptio never unpickles it.
"""

import contextlib
import io
import itertools
import json
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckptio._base.crc import crc32
from ckptio._base.errors import damaged, unreadable
from ckptio._base.memory import Capture
from ckptio._format.zip.reader import open_archive
from ckptio._format.zip.writer import Archive
from ckptio._io.load import open_source
from ckptio._io.verify import Verification, verify_source
from ckptio._storage.source import FileSource, Slice, Source
from ckptio._storage.store import Store, Write
from ckptio._training.layout import Fill, Layout, Staged
from ckptio._training.ranks import Ranks
from ckptio._training.skeleton import Item, skeleton_of

_METADATA = ".metadata"  # It sorts before the shards, so a renamed folder loses its commit first.
_FORMAT = 1
_INDEX_RECORD = "ckptio/shards.json"
_FOOTER = struct.Struct("<Q8s")
_FOOTER_MAGIC = b"ckptio\r\n"
_SHARD_FILE = re.compile(r"shard-[0-9a-f]{16}-[0-9]+\.distcp")


@dataclass
class ShardedLayout(Layout):
    """A folder with a shard file for each rank. The archive holds the state's skeleton."""

    store: Store
    suffix = ""

    @staticmethod
    def stage(contents: dict[str, Any], own_names: Collection[str]) -> Staged:
        from ckptio._training import shard_writing  # Importing torch's planners takes a second.

        sharded = {name: value for name, value in contents.items() if name not in own_names}
        skeleton, tensor_names = skeleton_of(sharded)
        return Staged(contents | skeleton, *shard_writing.stage(sharded), tensor_names)

    def write(self, shards: list[Capture], plan: Any, ranks: Ranks) -> Any:
        from ckptio._training import shard_writing

        prefix = f"shard-{os.urandom(8).hex()}"  # Only rank 0's is used.
        with contextlib.nullcontext() if ranks.rank else self._freeing_shards_on_failure():
            return shard_writing.write(shards, plan, self.store, prefix, ranks)

    def commit(
        self, archived: Capture, extras: Mapping[str, bytes], manifest: tuple[bytes, list[Item]]
    ) -> None:
        torch_metadata, items = manifest
        index = {"format": _FORMAT, "metadata_crc": crc32(torch_metadata), "items": items}
        archive = Archive(archived, {**extras, _INDEX_RECORD: json.dumps(index).encode()})

        def produce(write: Write) -> None:
            write([torch_metadata])
            archive.write_to(write)
            write([_FOOTER.pack(archive.size, _FOOTER_MAGIC)])

        size = len(torch_metadata) + archive.size + _FOOTER.size
        with self._freeing_shards_on_failure():
            self.store.child(_METADATA).put(size, produce)
        self._remove_shards(keep={item.file for item in items})

    def is_committed(self) -> bool:
        try:
            return _METADATA in self.store.list_names()
        except NotADirectoryError:
            return False

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Source, Fill]]:
        with self._open_metadata() as (source, items):

            def fill(skeleton: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
                from ckptio._training import shard_reading

                return shard_reading.fill(skeleton, state, items, self._read_items)

            yield source, fill

    def verify(self) -> Verification:
        with self._open_metadata() as (source, items):
            reports = [verify_source(source)]
        reports += [verify_source(part) for _, part in self._read_items(items)]
        return Verification(
            records=sum(report.records for report in reports),
            unchecked=sum(report.unchecked for report in reports),
        )

    def remove(self) -> None:
        """Delete our files, the commit first. Delete the folder too if that leaves it empty."""
        with contextlib.suppress(NotADirectoryError):
            self.store.child(_METADATA).remove()
            self._remove_shards(keep=set())
            self.store.remove_if_empty()

    @contextlib.contextmanager
    def _freeing_shards_on_failure(self) -> Iterator[None]:
        """Delete the shards that no commit lists, or a disk that was briefly full would stay so."""
        try:
            yield
        except Exception:
            with contextlib.suppress(Exception):
                if not self.is_committed():
                    self.remove()
                else:
                    with self._open_metadata() as (_, items):
                        self._remove_shards(keep={item.file for item in items})
            raise

    def _remove_shards(self, keep: set[str]) -> None:
        for name in set(filter(_SHARD_FILE.fullmatch, self.store.list_names())) - keep:
            self.store.child(name).remove()

    @contextlib.contextmanager
    def _open_metadata(self) -> Iterator[tuple[Source, list[Item]]]:
        """Open our archive in `.metadata`, and list the items of the shards."""
        with open_source(self.store.child(_METADATA)) as whole:
            end = whole.size - _FOOTER.size
            size, magic = _FOOTER.unpack(Slice(whole, end, _FOOTER.size).read(0, _FOOTER.size))
            if magic != _FOOTER_MAGIC:
                problem = "is cut off, or is not from ckptio. Try torch.distributed.checkpoint."
                raise unreadable(whole.name, problem)
            source = Slice(whole, end - size, size)
            with open_archive(source) as reader:
                if _INDEX_RECORD not in reader.records:
                    raise damaged(whole.name, "is missing", _INDEX_RECORD)
                index = json.loads(reader.read_alone(reader.records[_INDEX_RECORD]))
            if (version := index["format"]) > _FORMAT:
                raise ValueError(f"{self.store} is in sharded format {version}. Upgrade ckptio.")
            if crc32(whole.read(0, end - size)) != index["metadata_crc"]:
                raise damaged(whole.name, "torch's part of it fails its checksum")
            items = [Item(*fields) for fields in index["items"]]
            if not all(_SHARD_FILE.fullmatch(item.file) for item in items):
                raise damaged(whole.name, "names a file that is not a shard", _INDEX_RECORD)
            yield source, items

    def _read_items(self, items: Iterable[Item]) -> Iterator[tuple[Item, Source]]:
        """Yield the items in the order of their files, each as bytes in memory."""
        in_order = sorted(items, key=lambda item: (item.file, item.start))
        for name, group in itertools.groupby(in_order, key=lambda item: item.file):
            wanted, file = list(group), self.store.child(name)
            with contextlib.ExitStack() as stack:
                try:
                    shard = stack.enter_context(open_source(file))
                except FileNotFoundError:
                    raise damaged(str(self.store), f"its shard {name} is missing") from None
                shard.expect((item.start, item.start + item.length) for item in wanted)
                for item in wanted:
                    data = Slice(shard, item.start, item.length).read(0, item.length)
                    yield item, FileSource(io.BytesIO(data), f"{file} ({item.name})")
