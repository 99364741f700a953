"""`Checkpointer`: capture a state on all ranks, and restore it on all of them."""

import contextlib
import functools
import io
import json
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ckptio._base.memory import Capture
from ckptio._base.ranks import Ranks
from ckptio._base.trees import walk
from ckptio._format.pickles.pickling import capture
from ckptio._format.pickles.trial import capture_loadable
from ckptio._io.save import ArchiveWriter
from ckptio._io.switches import is_restricted
from ckptio._state.entries import Handler, State
from ckptio._state.handlers.optimizers import record_parameters
from ckptio._state.restoration import Restoration
from ckptio._step.layout import CapturedStep, FileLayout, StateLayout
from ckptio._step.reading import PARAMETERS_RECORD, SavedStep, rank_record, read_step
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.streams import Stream


class Checkpointer:
    """The ranks that save and restore a state together, and the entries that differ among them.

    All ranks call each method, and an error on one is raised on all. Without a process group, it is
    this process alone.
    """

    def __init__(self, ranks: Ranks, per_rank: Iterable[str], *, weights_only: bool) -> None:
        if isinstance(per_rank, str):
            raise TypeError(f"per_rank must be a list of names, such as [{per_rank!r}].")
        self.ranks = ranks
        self.per_rank = set(per_rank)
        self._weights_only = weights_only

    def collect(self, state: State) -> dict[str, Any]:
        """Return what is saved for each entry. Nothing is copied."""
        return self.ranks.together(self._collect, state)

    def capture(
        self, state: State, contents: dict[str, Any], layout: type[StateLayout] | None = None
    ) -> CapturedStep:
        """Pickle the contents. By default the layout is sharded if they have a DTensor."""
        step, own_file = self.ranks.together(self._capture, state, contents, layout)
        step.records = self.ranks.exchange(
            lambda: (step.sharded_names, own_file), functools.partial(self._records, state)
        )
        return step

    def restore(
        self, step: StateLayout, state: State, *, strict: bool
    ) -> tuple[SavedStep, Restoration]:
        """Change `state` only after every rank has read and checked `step`, and it fits."""
        with contextlib.ExitStack() as open_files:
            saved = self.ranks.together(self._read, step, state, open_files)
            # Apart from reading, since a module's `state_dict` may be collective.
            restoration = self.ranks.together(self._plan, state, saved, strict=strict)
            self.ranks.together(restoration.apply)
        return saved, restoration

    def _collect(self, state: State) -> dict[str, Any]:
        if unknown := sorted(self.per_rank - set(state.mapping)):
            raise ValueError(f"per_rank names {unknown}, but the state has {list(state.mapping)}.")
        for entry in state:
            if entry.refusal and is_restricted(self._weights_only):
                raise TypeError(f"state[{entry.name!r}] {entry.refusal}")
        return state.capture()

    def _capture(
        self, state: State, contents: dict[str, Any], layout: type[StateLayout] | None
    ) -> tuple[CapturedStep, bytes]:
        """Return this rank's part, and after rank 0 also a file of its own entries."""
        own = {each.name: contents[each.name] for each in self._own_entries(state)}
        layout = layout or self._layout_for(contents)
        if self.ranks.rank == 0:
            return layout.capture(contents, own, self._pickle), b""
        step = layout.capture(contents, own, lambda archived: capture({}))
        file = io.BytesIO()
        if own:
            ArchiveWriter(Stream(file))(self._pickle(own))
        return step, file.getvalue()

    def _records(
        self, state: State, parts: list[tuple[list[str], bytes]]
    ) -> list[dict[str, bytes]]:
        """Check that the ranks have the same shards. Return each rank's records for the archive."""
        names, files = zip(*parts, strict=True)
        if uneven := sorted({name for each in names for name in set(each) ^ set(names[0])}):
            raise ValueError(f"Only some ranks have {uneven[:5]}. List such entries in per_rank.")
        records = {rank_record(rank): file for rank, file in enumerate(files) if file}
        if parameters := record_parameters(state.without(self.per_rank)):
            records[PARAMETERS_RECORD] = json.dumps(parameters).encode()
        return [records] + [{} for _ in parts[1:]]

    def _read(self, step: StateLayout, state: State, open_files: contextlib.ExitStack) -> SavedStep:
        rank = self.ranks.rank
        restricted = is_restricted(self._weights_only)
        return retrying(
            lambda: read_step(step, state, rank, open_files, weights_only=restricted),
            on=ReplacedError,
        )

    def _plan(self, state: State, saved: SavedStep, *, strict: bool) -> Restoration:
        own = [each.name for each in self._own_entries(state) if not each.follows_rank_0]
        skipped = own if self.ranks.rank >= saved.rank_count else []
        restoration = Restoration(state, saved, skipped, strict=strict)
        if own and saved.rank_count != self.ranks.size:
            restoration.warnings.append(
                f"{saved.name} has {own} for {saved.rank_count} ranks, and there are "
                f"{self.ranks.size}. Any rank without a saved entry keeps its current one, and the "
                "run won't continue bit for bit."
            )
        return restoration

    def _pickle(self, entries: dict[str, Any]) -> Capture:
        return capture_loadable(entries) if is_restricted(self._weights_only) else capture(entries)

    def _own_entries(self, state: State) -> list[Handler]:
        return [each for each in state if each.is_per_rank or each.name in self.per_rank]

    def _layout_for(self, contents: dict[str, Any]) -> type[StateLayout]:
        module = sys.modules.get("torch.distributed.tensor")
        if module is None or not torch.distributed.is_initialized():  # A DTensor needs both.
            return FileLayout
        classes = set(map(type, walk(contents)))
        if not any(issubclass(each, module.DTensor) for each in classes):
            return FileLayout
        if not self.ranks.has_group:
            raise ValueError(
                "The state is sharded, so one rank has only a part of it. Pass process_group=, and "
                "call the manager on every rank."
            )
        return ShardedLayout
