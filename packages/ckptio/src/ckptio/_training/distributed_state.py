"""`DistributedState`: collect a state from all ranks, and restore it on all of them."""

import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ckptio._base.memory import Capture
from ckptio._format.pickles.pickling import capture
from ckptio._format.pickles.trial import capture_loadable
from ckptio._format.zip.reader import Reader
from ckptio._io.save import ArchiveWriter
from ckptio._io.switches import is_restricted
from ckptio._loader import ResumableLoader
from ckptio._loader.prepared import prepared
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.streams import Stream
from ckptio._training import live_state
from ckptio._training.layout import FileLayout, Layout
from ckptio._training.ranks import Ranks
from ckptio._training.reading import PARAMETERS_RECORD, Saved, rank_record, read_step
from ckptio._training.restore.optimizers import record_parameters
from ckptio._training.restore.restoration import Restoration
from ckptio._training.rng import RNGState
from ckptio._training.sharded_layout import ShardedLayout
from ckptio._training.weights import Weights


class Collected(NamedTuple):
    """A state that is ready to be written.

    Attributes:
        layout: The layout that it needs.
        captures: This rank's part, in live memory: the step's archive, and then any shards. The
            archive is empty on all ranks but the first.
        plan: What the layout needs to know about the shards.
        records: Extra records for the step's archive: the other ranks' own entries, and the
            optimizers' parameters.
        weights: Where the weights lie in the captures.
    """

    layout: type[Layout]
    captures: list[Capture]
    plan: Any
    records: dict[str, bytes]
    weights: Weights


class DistributedState:
    """The ranks that save and restore a state together, and the entries that differ among them.

    Without a process group, it is this process alone.
    """

    def __init__(self, ranks: Ranks, per_rank: Iterable[str], *, weights_only: bool) -> None:
        if isinstance(per_rank, str):
            raise TypeError(f"per_rank must be a list of names, such as [{per_rank!r}].")
        self.ranks = ranks
        self.per_rank = set(per_rank)
        self._weights_only = weights_only

    def collect(
        self,
        state: Mapping[str, Any],
        layout: type[Layout] | None = None,
        *,
        instead: Mapping[str, Any] | None = None,
    ) -> Collected:
        """Read and check the state on every rank. An error on one rank is raised on all.

        By default the layout is sharded if the state has a DTensor. `instead` has what to save
        for some entries, in place of their own state.
        """
        collected: list[Collected] = []
        records: dict[str, bytes] = {}

        def collect_here() -> tuple[list[str], bytes]:
            contents = live_state.collect({**state, **instead} if instead else state)
            if unknown := sorted(self.per_rank - set(state)):
                raise ValueError(f"per_rank names {unknown}, but the state has {list(state)}.")
            own = {name: contents[name] for name in self._own_names(state)}
            chosen = layout or self._layout_for(contents)
            staged = chosen.stage(contents, own)
            archive = self._capture({} if self.ranks.rank else staged.archived)
            captures = [archive, *staged.shards]
            weights = Weights(state, contents, captures)
            collected.append(Collected(chosen, captures, staged.plan, records, weights))
            has_file = own and self.ranks.rank
            return staged.tensor_names, _serialized(self._capture(own)) if has_file else b""

        def compare(results: list[tuple[list[str], bytes]]) -> list[None]:
            names, files = zip(*results, strict=True)
            if uneven := sorted({name for each in names for name in set(each) ^ set(names[0])}):
                raise ValueError(
                    f"Only some ranks have {uneven[:5]}. List such entries in per_rank."
                )
            records.update({rank_record(rank): file for rank, file in enumerate(files) if file})
            shared = {name: value for name, value in state.items() if name not in self.per_rank}
            if parameters := record_parameters(shared):
                records[PARAMETERS_RECORD] = json.dumps(parameters).encode()
            return [None] * self.ranks.size

        self.ranks.exchange(collect_here, compare)
        return collected[0]

    def collect_values(self, values: Mapping[str, Any]) -> Collected:
        """Collect plain values that are stored apart from the state, and belong to no one rank."""
        return DistributedState(self.ranks, (), weights_only=self._weights_only).collect(values)

    def restore(
        self,
        step: Layout,
        state: Mapping[str, Any],
        *,
        strict: bool,
        inspect: Callable[[Reader], object] = lambda reader: None,
    ) -> Restoration:
        """Read `step` on every rank. Change `state` only after all have checked it, and it fits.

        `inspect` is called first, with the step's open archive.
        """
        saved: list[Saved] = []
        planned: list[Restoration] = []

        def read() -> None:
            live_state.check_state(state)
            options: dict[str, Any] = {"weights_only": is_restricted(self._weights_only)}
            saved.append(read_step(step, state, self.ranks.rank, stack, inspect=inspect, **options))

        with contextlib.ExitStack() as stack:
            self.ranks.each(lambda: retrying(read, ReplacedError))
            # Apart from reading, since a module's `state_dict` may be collective.
            self.ranks.each(lambda: planned.append(self._plan(state, saved.pop(), strict=strict)))
            self.ranks.each(planned[0].apply)
        return planned[0]

    def _plan(self, state: Mapping[str, Any], saved: Saved, *, strict: bool) -> Restoration:
        # A new rank takes rank 0's ResumableLoader, which divides the epoch anew.
        own = [n for n in self._own_names(state) if not isinstance(state[n], ResumableLoader)]
        names = [name for name in state if name not in own or self.ranks.rank < saved.rank_count]
        restoration = Restoration(state, names, saved, strict=strict)
        if own and saved.rank_count != self.ranks.size:
            restoration.warnings.append(
                f"{saved.name} has {own} for {saved.rank_count} ranks, and there are "
                f"{self.ranks.size}. Any rank without a saved entry keeps its current one, and the "
                "run won't continue bit for bit."
            )
        return restoration

    def _capture(self, entries: dict[str, Any]) -> Capture:
        if not is_restricted(self._weights_only):
            return capture(entries)
        for name, value in entries.items():
            if isinstance(value, DataLoader):
                raise live_state.stateless_loader_error(name)
        return capture_loadable(entries)

    def _own_names(self, state: Mapping[str, Any]) -> list[str]:
        return [
            name
            for name, value in state.items()
            if name in self.per_rank
            or isinstance(value, RNGState | ResumableLoader)
            or prepared(value)
        ]

    def _layout_for(self, contents: dict[str, Any]) -> type[Layout]:
        module = sys.modules.get("torch.distributed.tensor")
        if module is None or not torch.distributed.is_initialized():  # A DTensor needs both.
            return FileLayout
        classes = set(map(type, live_state.walk(contents)))
        if not any(issubclass(each, module.DTensor) for each in classes):
            return FileLayout
        if not self.ranks.has_group:
            raise ValueError(
                "The state is sharded, so one rank has only a part of it. Pass process_group=, and "
                "call the manager on every rank."
            )
        return ShardedLayout


def _serialized(captured: Capture) -> bytes:
    ArchiveWriter(Stream(file := io.BytesIO()))(captured)
    return file.getvalue()
