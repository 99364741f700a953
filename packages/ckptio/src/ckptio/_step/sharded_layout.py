"""A step as a folder of shards, which `torch.distributed.checkpoint` can also open.

Each save gives its shard files new names, and then replaces `.metadata`, which lists them. That one
replacement is the commit.

With a disk on each node, each has a folder with its own ranks' files and a list of the items in
them. Only rank 0's has the commit.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._format.zip.reader import Reader
from ckptio._io.jobs import open_source
from ckptio._step import shard_index
from ckptio._step.layout import CapturedStep, FileLayout, StateLayout
from ckptio._step.shard_index import Item
from ckptio._storage.source import Fetched, FileSource, Slice, Source
from ckptio._storage.store import Store, Write

if TYPE_CHECKING:
    from ckptio._base.ranks import Ranks
    from ckptio._io.verify import Verification
    from ckptio._step.shard_writing import ShardPlan, Written

_T = TypeVar("_T")

_LARGE_BYTES = 16 << 20  # A smaller item is fetched in one piece.
_LARGE_LOCAL_BYTES = 256 << 10

_logger = logging.getLogger("ckptio")


@dataclass
class ShardedLayout(StateLayout):
    """A folder with a shard file for each rank. The archive holds the state's skeleton.

    Attributes:
        copies: The folders in which to look for a shard, in turn. By default it is this one.
        commit_bytes: The contents of `.metadata`, if rank 0 has read it for all.
    """

    suffix = ""
    copies: Sequence[Store] = ()
    commit_bytes: bytes = b""

    def write(self, step: CapturedStep, ranks: Ranks) -> Any:
        plan: ShardPlan = step.shard_plan
        written: list[Written] = []

        def collect(of_each: list[Written]) -> list[list[Item]]:
            written.extend(of_each)
            return self._parts_by_rank(of_each, plan.disks)

        try:
            part = ranks.exchange(lambda: plan.write(step.captures[1:], self.store), collect)
            if plan.disks:
                ranks.together(self._write_part, part, plan.token)
        except Exception:
            self._discard(plan.token)
            raise
        return written or None

    def commit(self, step: CapturedStep, index: list[Written]) -> None:
        from ckptio._format.zip.writer import Archive

        torch_metadata = step.shard_plan.torch_metadata(index)
        items = [item for each in index for item in each.items]
        records = step.records | shard_index.as_records(torch_metadata, items)
        archive = Archive(step.captures[0], records)
        footer = shard_index.footer(archive.size)

        def produce(write: Write) -> None:
            write([torch_metadata])
            archive.write_to(write)
            write([footer])

        token = step.shard_plan.token
        try:
            self.commit_file().put(len(torch_metadata) + archive.size + len(footer), produce)
        except Exception:
            with contextlib.suppress(Exception):
                if not self.is_committed() or self._token() != token:
                    self._discard(token)
            raise
        self.remove_shards(lambda name: shard_index.token_of(name) != token)

    def commit_file(self) -> Store:
        return self.store.child(shard_index.NAME)

    def is_committed(self) -> bool:
        try:
            return shard_index.NAME in self.store.list_names()
        except NotADirectoryError:
            return False

    def is_foreign(self) -> bool:
        """Tell whether `torch.distributed.checkpoint` itself has written the folder."""
        if self.commit_bytes.endswith(shard_index.FOOTER_MAGIC):
            return False
        names = self.store.list_names()
        has_others = any(name.endswith(".distcp") for name in names)
        return has_others and not any(map(shard_index.token_of, names))

    def read_record(self, read: Callable[[Reader], _T]) -> _T | None:
        try:
            return super().read_record(read)
        except CorruptCheckpointError:
            if self.is_foreign():
                return None
            raise

    @contextlib.contextmanager
    def open(self, *, waits: bool = True) -> Iterator[tuple[Source, list[Item]]]:
        if self.commit_bytes:
            file = FileSource(io.BytesIO(self.commit_bytes), str(self.commit_file()))
            yield shard_index.parse(file)
        else:
            with self.commit_file().open() as whole:
                yield shard_index.parse(whole)

    def read_commit(self) -> bytes:
        with self.commit_file().open() as whole:
            return whole.read(0, whole.size)

    def copy(self, target: Store, copy_all: Callable[[list[Item]], None] | None = None) -> None:
        """`copy_all` copies the items' files. Without it, one disk's part is copied as such."""
        from ckptio._io.verify import verify_source

        data = self.read_commit()
        archive, items = shard_index.parse(FileSource(io.BytesIO(data), str(self.commit_file())))
        verify_source(archive)
        part = None if copy_all else _part_in(self.store, items)
        files = {item.file for item in part or items}
        copy = ShardedLayout(target)
        (copy_all or functools.partial(self.copy_files, target))(part or items)
        if part:
            token = shard_index.token_of(part[0].file)
            copy._write_part(part, token)
            files.add(shard_index.part_name(token))
        copy.commit_file().put(len(data), lambda write: write([data]))
        copy.remove_shards(lambda name: name not in files)

    def copy_files(self, target: Store, items: list[Item]) -> None:
        """Copy the files of these items. Each appears only if its items are sound."""
        for name, own in _by_file(items):
            self.store.child(name).copy(target.child(name), functools.partial(_verify_all, own))

    def verify(self) -> Verification:
        """On one node's disk, this checks the part that belongs there."""
        from ckptio._io.verify import total, verify_source

        with self.open() as (source, items):
            own = verify_source(source)
        return total([own, self.verify_items(_part_in(self.store, items) or items)])

    def verify_items(self, items: list[Item]) -> Verification:
        from ckptio._io.verify import total, verify_source

        reports = []
        self.read_each(items, lambda _, source: reports.append(verify_source(source)))
        return total(reports)

    def remove(self) -> None:
        """Delete our files, the commit first. Delete the folder too if that leaves it empty."""
        with contextlib.suppress(NotADirectoryError):
            self.commit_file().remove()
            self.remove_shards(lambda name: True)
            self.store.remove_if_empty()

    def remove_shards(self, is_surplus: Callable[[str], bool]) -> None:
        for name in filter(shard_index.SHARD_FILE.fullmatch, self.store.list_names()):
            if is_surplus(name):
                self.store.child(name).remove()

    def read_each(
        self,
        items: Iterable[Item],
        take: Callable[[Item, Source], object],
        keep_open: contextlib.ExitStack | None = None,
    ) -> None:
        """Call `take` for each item, with the first of its copies in which that finds no damage.

        A source is valid during that call, or else for as long as `keep_open` lasts.
        """
        left = {item.key: item for item in items}
        errors: list[CorruptCheckpointError] = []
        for folder in self.copies or [self.store]:
            if errors and left:
                _logger.warning("Reading from %s instead: %s", folder, errors[-1])
            here = list(left.values())
            with contextlib.suppress(CorruptCheckpointError):
                if (part := _part_in(folder, here)) is not None:
                    here = [item for item in part if item.key in left]
            for name, own in _by_file(here):
                try:
                    with contextlib.ExitStack() as stack:
                        file = folder.child(name)
                        for item, source in _sources(stack.enter_context(open_source(file)), own):
                            source.name = f"{file} ({item.name})"
                            take(item, source)
                            del left[item.key]
                        if keep_open:
                            keep_open.enter_context(stack.pop_all())
                except CorruptCheckpointError as error:
                    errors.append(error)
                except FileNotFoundError:
                    continue
        if left:
            name = next(iter(left.values())).file
            raise errors[0] if errors else damaged(str(self.store), f"its shard {name} is missing")

    def _parts_by_rank(self, written: list[Written], disks: Sequence[int]) -> list[list[Item]]:
        """Give the first rank on each disk the items that lie there. Check rank 0's on the way."""
        parts: list[list[Item]] = [[] for _ in written]
        for rank, each in enumerate(written):
            parts[disks[rank] if disks else 0] += each.items + each.spares
        files = {item.file for item in parts[0]}
        if len(written) > 1 and (unseen := sorted(files - set(self.store.list_names()))):
            raise OSError(
                f"Rank 0 can't see {unseen[0]} in {self.store}, so nothing could restore the step. "
                "Save to a folder that all ranks share, or use a manager with mirror=."
            )
        return parts

    def _write_part(self, part: list[Item], token: str) -> None:
        from ckptio._format.pickles.pickling import capture
        from ckptio._io.save import ArchiveWriter

        if part:
            file = self.store.child(shard_index.part_name(token))
            ArchiveWriter(file)(capture([list(item) for item in part]))

    def _discard(self, token: str) -> None:
        """Delete the shards of a failed save, or a disk that was briefly full would stay so."""
        with contextlib.suppress(Exception):
            self.remove_shards(lambda name: shard_index.token_of(name) == token)
            self.store.remove_if_empty()

    def _token(self) -> str:
        with self.open() as (_, items):
            return shard_index.token_of(items[0].file) if items else ""


def layout_named(folder: Store, name: str) -> StateLayout:
    """Return the entry `name` of a manager's folder, whose suffix tells its layout."""
    return (FileLayout if FileLayout.suffix in name else ShardedLayout)(folder.child(name))


def _part_in(folder: Store, items: Collection[Item]) -> list[Item] | None:
    """Return the items of that save which lie in `folder`, if it is one node's part."""
    from ckptio._io.load import load_source

    for item in itertools.islice(items, 1):
        file = folder.child(shard_index.part_name(shard_index.token_of(item.file)))
        with contextlib.suppress(FileNotFoundError), file.open() as source:
            return shard_index.as_items(load_source(source, None), source.name)
    return None


def _by_file(items: Iterable[Item]) -> Iterator[tuple[str, list[Item]]]:
    in_order = sorted(items, key=lambda item: (item.file, item.length > _LARGE_BYTES, item.start))
    for name, group in itertools.groupby(in_order, key=lambda item: item.file):
        yield name, list(group)


def _sources(shard: Source, items: list[Item]) -> Iterator[tuple[Item, Source]]:
    limit = _LARGE_LOCAL_BYTES if shard.is_parallel else _LARGE_BYTES
    small = (item for item in items if item.length <= limit)
    shard.expect((item.start, item.start + item.length) for item in small)
    for item in items:
        source = Slice(shard, item.start, item.length)
        yield item, Fetched(source) if item.length <= limit else source


def _verify_all(items: list[Item], shard: Source) -> None:
    from ckptio._io.verify import verify_source

    for item in items:
        verify_source(Slice(shard, item.start, item.length))
