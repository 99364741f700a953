"""`DistributedState`: collect a state from all ranks, and restore it on all of them."""

import functools
import io
import itertools
import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ckptio._base.errors import damaged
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
from ckptio._training.loader import ResumableLoader
from ckptio._training.ranks import Ranks
from ckptio._training.restore.optimizers import Parameter, record_parameters
from ckptio._training.restore.restoration import Restoration, Saved
from ckptio._training.rng import RNGState
from ckptio._training.sharded_layout import ShardedLayout

_PARAMETERS_RECORD = "ckptio/optimizers.json"


class Collected(NamedTuple):
    """A state that is ready to be written.

    Attributes:
        layout: The layout that it needs.
        staged: This rank's entries, as that layout has divided them.
        records: Extra records for the step's archive: the other ranks' own entries, and the
            optimizers' parameters.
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
                _refuse_plain_loaders(contents)
                require_loadable(staged.archived)
            return staged.tensor_names, _serialized(own) if own and self.ranks.rank else b""

        names, files = zip(*self.ranks.each(collect_here), strict=True)
        if uneven := sorted({name for each in names for name in set(each) ^ set(names[0])}):
            raise ValueError(f"Only some ranks have {uneven[:5]}. List such entries in per_rank.")
        records = {_record(rank): file for rank, file in enumerate(files) if file}
        shared = {name: value for name, value in state.items() if name not in self.per_rank}
        if not self.ranks.rank and (parameters := record_parameters(shared)):
            records[_PARAMETERS_RECORD] = json.dumps(parameters).encode()
        return Collected(*collected[0], records)

    def restore(self, step: Layout, state: Mapping[str, Any], *, strict: bool) -> Restoration:
        """Read `step` on every rank. Change `state` only after all have read it and it fits."""
        read: list[tuple[Saved, int]] = []
        planned: list[Restoration] = []

        def plan() -> None:
            saved, rank_count = read.pop()
            # A new rank takes rank 0's ResumableLoader, which divides the epoch anew.
            own = [n for n in self._own_names(state) if not isinstance(state[n], ResumableLoader)]
            names = [name for name in state if name not in own or self.ranks.rank < rank_count]
            planned.append(restoration := Restoration(state, names, saved, strict=strict))
            if own and rank_count != self.ranks.size:
                restoration.warnings.append(
                    f"{step.store} has {own} for {rank_count} ranks, and there are "
                    f"{self.ranks.size}. Any rank without a saved entry keeps its current one, and "
                    "the run won't continue bit for bit."
                )

        self.ranks.each(
            lambda: read.append(retrying(lambda: self._read(step, state), ReplacedError))
        )
        self.ranks.each(
            plan
        )  # Apart from reading, since a module's `state_dict` may be collective.
        self.ranks.each(planned[0].apply)
        return planned[0]

    @torch.inference_mode(False)  # Training must be able to change what is read.
    def _read(self, step: Layout, state: Mapping[str, Any]) -> tuple[Saved, int]:
        """Return this rank's entries, and the number of ranks that saved entries of their own."""
        live_state.check_state(state)
        load = functools.partial(load_source, weights_only=is_restricted(self._weights_only))
        with step.open() as (source, fill):
            contents = load(source, to_host := live_state.ToHost())
            if not isinstance(contents, dict):
                found = type(contents).__name__
                raise ValueError(f"{step.store} holds a {found}, not a manager's state.")
            if to_host.has_moved and (parts := live_state.parts_kept_as_loaded(state, contents)):
                placed = load(source, live_state.to_saved_device, keys=parts)
                for name, *inner in parts:
                    contents[name] = contents[name] | placed[name] if inner else placed[name]
            rank_count, own, parameters = _read_records(source, self.ranks.rank)
        contents = fill(contents, state)
        if own:
            contents |= load(FileSource(io.BytesIO(own), source.name), live_state.to_saved_device)
        return Saved(str(step.store), contents, parameters), rank_count

    def _own_names(self, state: Mapping[str, Any]) -> list[str]:
        return [
            name
            for name, value in state.items()
            if name in self.per_rank or isinstance(value, RNGState | ResumableLoader)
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


def _read_records(source: Source, rank: int) -> tuple[int, bytes, dict[str, list[Parameter]]]:
    """Return how many ranks saved entries of their own, `rank`'s unless it is 0, and parameters."""
    if identify(source) is not Format.ZIP:
        return 1, b"", {}
    with open_archive(source) as reader:
        count = next(n for n in itertools.count(1) if _record(n) not in reader.records)
        own, described = (
            reader.read_alone(reader.records[name]) if name in reader.records else b""
            for name in (_record(rank), _PARAMETERS_RECORD)
        )
    try:
        optimizers = json.loads(described or "{}").items()
        return count, own, {name: [Parameter(*each) for each in rows] for name, rows in optimizers}
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(source.name, "does not describe parameters", _PARAMETERS_RECORD) from error


def _refuse_plain_loaders(contents: dict[str, Any]) -> None:
    for name, value in contents.items():
        if isinstance(value, DataLoader):
            raise TypeError(
                f"state[{name!r}] is a DataLoader, which has no state to save. Wrap it in "
                "ckptio.ResumableLoader, and iterate over that."
            )


def _serialized(entries: dict[str, Any]) -> bytes:
    ArchiveWriter(Stream(file := io.BytesIO()))(capture(entries))
    return file.getvalue()
