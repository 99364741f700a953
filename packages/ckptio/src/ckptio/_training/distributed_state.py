"""`DistributedState`: collect a state from all ranks, and restore it on all of them."""

import functools
import io
import itertools
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptio._format.formats import Format, identify
from ckptio._format.pickles.pickling import capture
from ckptio._format.pickles.trial import require_loadable
from ckptio._format.zip.reader import open_archive
from ckptio._io.load import is_restricted, load_source
from ckptio._io.save import ArchiveWriter
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.source import FileSource, Source
from ckptio._storage.streams import Stream
from ckptio._training import live_state
from ckptio._training.layout import FileLayout, Layout, Staged
from ckptio._training.ranks import Ranks
from ckptio._training.rng import RNGState
from ckptio._training.sharded_layout import ShardedLayout


class Collected(NamedTuple):
    """A state that is ready to be written.

    Attributes:
        layout: The layout that it needs.
        staged: This rank's entries, as that layout has divided them.
        records: The other ranks' own entries, as extra records for the step's archive.
    """

    layout: type[Layout]
    staged: Staged
    records: dict[str, bytes]


class DistributedState:
    """The ranks that save and restore a state together, and the entries that differ among them.

    Without a process group, it is this process alone.
    """

    def __init__(self, process_group: Any, per_rank: Iterable[str], *, weights_only: bool) -> None:
        if isinstance(per_rank, str):
            raise TypeError(f"per_rank must be a list of names, such as [{per_rank!r}].")
        self.ranks = Ranks(process_group)
        self.per_rank = set(per_rank)
        self._weights_only = weights_only

    def collect(self, state: Mapping[str, Any], layout: type[Layout] | None = None) -> Collected:
        """Read and check the state on every rank. An error on one rank is raised on all.

        By default the layout is sharded if the state has a DTensor.
        """
        collected: list[tuple[type[Layout], Staged]] = []

        def collect_here() -> tuple[list[str], bytes]:
            contents = live_state.collect(state)
            if unknown := sorted(self.per_rank - set(state)):
                raise ValueError(f"per_rank names {unknown}, but the state has {list(state)}.")
            own = {name: contents[name] for name in self._own_names(state)}
            chosen = layout or self._layout_for(contents)
            collected.append((chosen, staged := chosen.stage(contents, own)))
            if is_restricted(self._weights_only):
                require_loadable(staged.archived)
            return staged.tensor_names, _serialized(own) if own and self.ranks.rank else b""

        names, files = zip(*self.ranks.each(collect_here), strict=True)
        if uneven := sorted({name for each in names for name in set(each) ^ set(names[0])}):
            raise ValueError(f"Only some ranks have {uneven[:5]}. List such entries in per_rank.")
        records = {_record(rank): file for rank, file in enumerate(files) if file}
        return Collected(*collected[0], records)

    def restore(self, step: Layout, state: Mapping[str, Any]) -> None:
        """Read `step` on every rank. Change `state` only after all have read it and it fits."""
        saved: dict[str, Any] = {}
        wanted: list[str] = []

        def read() -> None:
            contents, rank_count = retrying(lambda: self._read(step, state), ReplacedError)
            own = self._own_names(state)
            if own and rank_count != self.ranks.size:
                warnings.warn(
                    f"{step.store} has {own} for {rank_count} ranks, and there are "
                    f"{self.ranks.size}. Any rank without a saved entry keeps its current one, and "
                    "the run won't continue bit for bit.",
                    stacklevel=5,
                )
            saved.update(contents)
            wanted.extend(name for name in state if name not in own or self.ranks.rank < rank_count)

        self.ranks.each(read)
        self.ranks.each(lambda: live_state.restore(state, wanted, saved))

    def _read(self, step: Layout, state: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Return this rank's entries, and the number of ranks that saved entries of their own."""
        load = functools.partial(load_source, weights_only=is_restricted(self._weights_only))
        with step.open() as (source, fill):
            contents = load(source, to_host := live_state.ToHost())
            live_state.check_entries(state, contents, step.store)
            if to_host.has_moved and (parts := live_state.parts_kept_as_loaded(state, contents)):
                placed = load(source, live_state.to_saved_device, keys=parts)
                for name, *inner in parts:
                    contents[name] = contents[name] | placed[name] if inner else placed[name]
            rank_count, own = _own_record(source, self.ranks.rank)
        contents = fill(contents, state)
        if own:
            contents |= load(FileSource(io.BytesIO(own), source.name), live_state.to_saved_device)
        live_state.check_tensors(state, contents, step.store)
        return contents, rank_count

    def _own_names(self, state: Mapping[str, Any]) -> list[str]:
        return [
            name for name in state if name in self.per_rank or isinstance(state[name], RNGState)
        ]

    def _layout_for(self, contents: dict[str, Any]) -> type[Layout]:
        module = sys.modules.get("torch.distributed.tensor")
        tensors = live_state.tensors_in(contents)
        if module is None or not any(isinstance(each, module.DTensor) for each in tensors):
            return FileLayout
        if self.ranks.group is None:
            raise ValueError(
                "The state is sharded, so one rank has only a part of it. Pass process_group=, and "
                "call the manager on every rank."
            )
        return ShardedLayout


def _record(rank: int) -> str:
    return f"ckptio/rank-{rank}.pt"


def _own_record(source: Source, rank: int) -> tuple[int, bytes]:
    """Return how many ranks saved entries of their own, and those of `rank` unless it is 0."""
    if identify(source) is not Format.ZIP:
        return 1, b""
    with open_archive(source) as reader:
        count = next(n for n in itertools.count(1) if _record(n) not in reader.records)
        record = reader.records.get(_record(rank))
        return count, b"" if record is None else reader.read_alone(record)


def _serialized(entries: dict[str, Any]) -> bytes:
    ArchiveWriter(Stream(file := io.BytesIO()))(capture(entries))
    return file.getvalue()
