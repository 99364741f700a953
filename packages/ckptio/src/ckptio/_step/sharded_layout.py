"""A step as a folder of shards, which `torch.distributed.checkpoint` can also open.

Each save gives its shard files new names, and then replaces `.metadata`, which lists them. That one
replacement is the commit.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ckptio._base.errors import damaged
from ckptio._io.jobs import open_source
from ckptio._step import shard_index
from ckptio._step.layout import CapturedStep, FileLayout, StateLayout
from ckptio._step.shard_index import Item
from ckptio._storage.source import FileSource, Slice, Source
from ckptio._storage.store import Store, Write

if TYPE_CHECKING:
    from ckptio._base.memory import Capture
    from ckptio._base.ranks import Ranks
    from ckptio._io.verify import Verification
    from ckptio._state.entries import State
    from ckptio._state.plan import Saved


class ShardedLayout(StateLayout):
    """A folder with a shard file for each rank. The archive holds the state's skeleton."""

    suffix = ""

    @classmethod
    def capture(
        cls, contents: dict[str, Any], own_names: Collection[str], archive: Callable[[Any], Capture]
    ) -> CapturedStep:
        from ckptio._step import shard_writing  # Importing torch's planners takes a second.
        from ckptio._step.skeleton import skeleton_of

        sharded = {name: value for name, value in contents.items() if name not in own_names}
        skeleton, names = skeleton_of(sharded)
        shards, plan = shard_writing.capture_shards(sharded)
        return CapturedStep(cls, [archive(contents | skeleton), *shards], plan, names)

    def write(self, step: CapturedStep, ranks: Ranks) -> Any:
        from ckptio._step import shard_writing

        prefix = f"shard-{os.urandom(8).hex()}"  # Only rank 0's is used.
        shards = step.captures[1:]
        with contextlib.nullcontext() if ranks.rank else self._freeing_shards_on_failure():
            return shard_writing.write(shards, step.shard_plan, self.store, prefix, ranks)

    def commit(self, step: CapturedStep, index: tuple[bytes, list[Item]]) -> None:
        from ckptio._format.zip.writer import Archive

        torch_metadata, items = index
        records = step.records | shard_index.as_records(torch_metadata, items)
        archive = Archive(step.captures[0], records)
        footer = shard_index.footer(archive.size)

        def produce(write: Write) -> None:
            write([torch_metadata])
            archive.write_to(write)
            write([footer])

        with self._freeing_shards_on_failure():
            self.commit_file().put(len(torch_metadata) + archive.size + len(footer), produce)
        self._remove_shards(keep={item.file for item in items})

    def commit_file(self) -> Store:
        return self.store.child(shard_index.NAME)

    def is_committed(self) -> bool:
        try:
            return shard_index.NAME in self.store.list_names()
        except NotADirectoryError:
            return False

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Source, list[Item]]]:
        with self.commit_file().open() as whole:
            yield shard_index.parse(whole)

    def fill(
        self, contents: dict[str, Any], items: list[Item], state: State, saved: Saved
    ) -> dict[str, Any]:
        from ckptio._step import shard_reading

        return shard_reading.fill(contents, state, items, self, saved)

    @contextlib.contextmanager
    def peek(self) -> Iterator[Source]:
        with self.open() as (source, _):
            yield source

    def copy(self, target: Store) -> None:
        from ckptio._io.verify import verify_source

        def check(name: str, shard: Source) -> None:
            for item in items:
                if item.file == name:
                    verify_source(Slice(shard, item.start, item.length))

        with self.commit_file().open() as whole:
            data = whole.read(0, whole.size)
        archive, items = shard_index.parse(FileSource(io.BytesIO(data), whole.name))
        verify_source(archive)
        copy = ShardedLayout(target)
        files = {item.file for item in items}
        for name in sorted(files):
            self.store.child(name).copy(target.child(name), functools.partial(check, name))
        copy.commit_file().put(len(data), lambda write: write([data]))
        copy._remove_shards(keep=files)

    def verify(self) -> Verification:
        from ckptio._io.verify import Verification, verify_source

        with self.open() as (source, items):
            reports = [verify_source(source)]
        reports += [verify_source(part) for _, part in self.read_items(items)]
        return Verification(
            records=sum(report.records for report in reports),
            unchecked=sum(report.unchecked for report in reports),
        )

    def remove(self) -> None:
        """Delete our files, the commit first. Delete the folder too if that leaves it empty."""
        with contextlib.suppress(NotADirectoryError):
            self.commit_file().remove()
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
                    with self.open() as (_, items):
                        self._remove_shards(keep={item.file for item in items})
            raise

    def _remove_shards(self, keep: set[str]) -> None:
        for name in set(filter(shard_index.SHARD_FILE.fullmatch, self.store.list_names())) - keep:
            self.store.child(name).remove()

    def read_items(self, items: Iterable[Item]) -> Iterator[tuple[Item, Source]]:
        """Yield the items in the order of their files, each as bytes in memory."""
        in_order = sorted(items, key=lambda item: (item.file, item.start))
        for name, group in itertools.groupby(in_order, key=lambda item: item.file):
            wanted = list(group)
            file = self.store.child(name)
            with contextlib.ExitStack() as stack:
                try:
                    shard = stack.enter_context(open_source(file))
                except FileNotFoundError:
                    raise damaged(str(self.store), f"its shard {name} is missing") from None
                shard.expect((item.start, item.start + item.length) for item in wanted)
                for item in wanted:
                    data = Slice(shard, item.start, item.length).read(0, item.length)
                    yield item, FileSource(io.BytesIO(data), f"{file} ({item.name})")


def layout_named(folder: Store, name: str) -> StateLayout:
    """Return the entry `name` of a manager's folder, whose suffix tells its layout."""
    return (FileLayout if FileLayout.suffix in name else ShardedLayout)(folder.child(name))
