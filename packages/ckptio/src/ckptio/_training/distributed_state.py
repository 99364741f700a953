"""One saved state, by one rank or many: what goes into it, and how it comes back."""

import contextlib
import functools
import io
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckptio._format.formats import Format, identify
from ckptio._format.pickles.pickling import capture
from ckptio._format.pickles.trial import require_loadable
from ckptio._format.zip.reader import open_archive
from ckptio._io.load import is_restricted, load_source
from ckptio._io.save import Destination
from ckptio._storage.location import Url
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.opening import open_source
from ckptio._storage.source import FileSource, Source
from ckptio._training import live_state, sharded_layout
from ckptio._training.ranks import Ranks
from ckptio._training.rng import RNGState


class Stored(NamedTuple):
    """Where a state is kept: in one file, or in a folder of shards."""

    location: str | Url
    is_sharded: bool

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Source, list[sharded_layout.Item]]]:
        """Open the archive that holds the state or its skeleton, and list any shards' items."""
        if self.is_sharded:
            with sharded_layout.open_commit(self.location) as opened:
                yield opened
        else:
            with open_source(self.location, partly=True) as source:
                yield source, []


class Prepared(NamedTuple):
    """A state that is ready to be written.

    Attributes:
        contents: This rank's entries, or their skeleton if the state is sharded.
        records: The other ranks' own entries, as extra records of the archive.
        shared: For a sharded state, the entries that the ranks write together.
    """

    contents: dict[str, Any]
    records: dict[str, bytes]
    shared: dict[str, Any] | None


class Team:
    """The ranks that save and restore a state together, and the entries that are each one's own."""

    def __init__(self, process_group: Any, per_rank: Iterable[str], *, weights_only: bool) -> None:
        if isinstance(per_rank, str):
            raise TypeError(f"per_rank must be a list of names, such as [{per_rank!r}].")
        self.ranks = Ranks(process_group)
        self._per_rank = set(per_rank)
        self._weights_only = weights_only

    def prepare(self, state: Mapping[str, Any], *, always_sharded: bool = False) -> Prepared:
        """Collect and check the state on every rank; a fault on one raises on all."""
        prepared = Prepared({}, {}, None)

        def collect() -> tuple[list[str], bytes]:
            nonlocal prepared
            contents = live_state.collect(state)
            if unknown := sorted(self._per_rank - set(state)):
                raise ValueError(f"per_rank names {unknown}, but the state has {list(state)}.")
            own = {name: contents[name] for name in self._own_names(state)}
            shared, names = None, []
            if always_sharded or self._is_sharded(contents):
                from ckptio._training import shards  # Importing torch's part takes about a second.

                shared = {name: value for name, value in contents.items() if name not in own}
                contents, names = shards.skeleton_of(contents, own), shards.names_in(shared)
            if is_restricted(self._weights_only):
                require_loadable(contents)
            prepared = Prepared(contents, {}, shared)
            return names, _packed(own) if own and self.ranks.rank else b""

        names, packs = zip(*self.ranks.each(collect), strict=True)
        if uneven := sorted({name for each in names for name in set(each) ^ set(names[0])}):
            raise ValueError(f"Only some ranks have {uneven[:5]}. List such entries in per_rank.")
        return prepared._replace(records={_record(n): pack for n, pack in enumerate(packs) if pack})

    def write_sharded(
        self, folder: str | Url, prepared: Prepared, extras: Mapping[str, bytes]
    ) -> None:
        from ckptio._training import shards

        records = {**prepared.records, **extras}
        shards.write(folder, prepared.shared or {}, prepared.contents, records, self.ranks)

    def restore(self, stored: Stored, state: Mapping[str, Any]) -> None:
        """Read on every rank, and change `state` only once all have read and found it to fit."""
        saved: dict[str, Any] = {}
        wanted: list[str] = []

        def read() -> None:
            contents, rank_count = retrying(lambda: self._read(stored, state), ReplacedError)
            own = self._own_names(state)
            if own and rank_count != self.ranks.size:
                warnings.warn(
                    f"{stored.location} has {own} for {rank_count} ranks, and there are "
                    f"{self.ranks.size}. Further ranks keep theirs, and the run won't continue bit "
                    "for bit.",
                    stacklevel=5,
                )
            saved.update(contents)
            wanted.extend(name for name in state if name not in own or self.ranks.rank < rank_count)

        self.ranks.each(read)
        self.ranks.each(lambda: live_state.restore(state, wanted, saved))

    def _read(self, stored: Stored, state: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Return this rank's entries, and the number of ranks that saved entries of their own."""
        load = functools.partial(load_source, weights_only=is_restricted(self._weights_only))
        with stored.open() as (source, items):
            contents = load(source, to_host := live_state.ToHost())
            live_state.check_entries(state, contents, stored.location)
            if to_host.has_moved and (parts := live_state.adopted_parts(state, contents)):
                placed = load(source, live_state.to_saved_device, keys=parts)
                for name, *inner in parts:
                    contents[name] = contents[name] | placed[name] if inner else placed[name]
            rank_count, own = _own_record(source, self.ranks.rank)
        if stored.is_sharded:
            from ckptio._training import shards

            contents = shards.fill(stored.location, contents, items, state)
        if own:
            contents |= load(FileSource(io.BytesIO(own), source.name), live_state.to_saved_device)
        live_state.check_tensors(state, contents, stored.location)
        return contents, rank_count

    def _own_names(self, state: Mapping[str, Any]) -> list[str]:
        return [
            name for name in state if name in self._per_rank or isinstance(state[name], RNGState)
        ]

    def _is_sharded(self, contents: dict[str, Any]) -> bool:
        module = sys.modules.get("torch.distributed.tensor")
        if module is None or not any(
            isinstance(t, module.DTensor) for t in live_state.tensors_in(contents)
        ):
            return False
        if self.ranks.group is None:
            raise ValueError(
                "The state is sharded, so one rank has only a part of it. Pass process_group=, and "
                "call the manager on every rank."
            )
        return True


def _record(rank: int) -> str:
    return f"ckptio/rank-{rank}.pt"


def _own_record(source: Source, rank: int) -> tuple[int, bytes]:
    """Return how many ranks saved entries of their own, and those of `rank` if it is not 0."""
    if identify(source) is not Format.ZIP:
        return 1, b""
    with open_archive(source) as reader:
        count = next(n for n in itertools.count(1) if _record(n) not in reader.records)
        record = reader.records.get(_record(rank))
        return count, b"" if record is None else reader.read_alone(record)


def _packed(entries: dict[str, Any]) -> bytes:
    Destination(file := io.BytesIO(), durable=False).write(capture(entries))
    return file.getvalue()
