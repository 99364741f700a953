"""Read one rank's entries from a step, each on the device that it belongs on."""

import contextlib
import functools
import io
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptio._base.errors import damaged
from ckptio._base.memory import collector_paused
from ckptio._base.trees import KeyPath, rebuild
from ckptio._format.formats import Format, identify
from ckptio._format.pickles.unpickling import unpickle
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io.load import load_source
from ckptio._state.deferred import Deferred, is_fillable, settle
from ckptio._state.entries import NOTES, State
from ckptio._state.placement import Placement
from ckptio._state.plan import Parameter, Saved
from ckptio._state.tensors import is_sharded
from ckptio._step.contents.ranges import reading_pool
from ckptio._step.deferred_records import DeferredRecords
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import StateLayout
from ckptio._step.metadata import StepMetadata
from ckptio._step.ranks_record import RANKS, STORED, RanksRecord, Seat, rank_record
from ckptio._step.shard_index import Item
from ckptio._step.shard_reading import entries_needed, fill
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import map_tensors
from ckptio._step.twins import LiveTensors, sharded_like
from ckptio._step.views import View, Wants
from ckptio._storage.source import FileSource, Source

PARAMETERS_RECORD = "ckptio/optimizers.json"
HIDDEN_RECORD = "ckptio/run.pkl"


@dataclass
class SavedStep(Saved):
    """The entries, and what the step's records say about it.

    Attributes:
        ranks: The ranks that saved it.
        metadata: What a manager has stored with it.
        frozen: What it has taken from a shared file.
    """

    ranks: RanksRecord = field(default_factory=RanksRecord)
    metadata: StepMetadata | None = None
    frozen: FrozenIndex | None = None


@dataclass
class StepReader:
    """Reads what `state` needs. A file with deferred tensors stays in `open_files`."""

    state: State
    wants: Wants
    seat: Seat
    open_files: contextlib.ExitStack
    weights_only: bool

    @torch.inference_mode(False)  # Training must be able to change what is read.
    def read(self, step: StateLayout) -> SavedStep:
        saved, _ = self._read_file(step)
        if saved.frozen:
            with saved.frozen.beside(step) as layout:
                shared, given_away = self._read_file(layout)
            refused = {at for at in shared.ranks.conflicts if at[:1] in shared.problems}
            saved.frozen.merge(saved.entries, shared.entries, shared.name, given_away | refused)
            saved.backlogs += shared.backlogs
            saved.problems |= shared.problems
        self._settle_what_handlers_need(saved)
        return saved

    def _read_file(self, step: StateLayout) -> tuple[SavedStep, set[KeyPath]]:
        """Return this rank's entries, and the items that it has left to other ranks."""
        name = str(step.store)
        placement = Placement(self.state.weights)
        with contextlib.ExitStack() as stack, collector_paused():
            source, items = stack.enter_context(step.open())
            if identify(source) is not Format.ZIP:
                contents = load_source(source, placement.to_device, weights_only=self.weights_only)
                saved = SavedStep(name, _as_entries(contents, name), placement)
                self._shard_whole_tensors(saved)
                return saved, set()
            reader = stack.enter_context(open_archive(source))
            saved = self._read_first_part(name, reader, placement, stack)
            view = self._read_own_part(saved, reader, step, items, stack)
            for handler in self.state:
                handler.arrange(saved, self.state)
            if isinstance(step, ShardedLayout):
                live = LiveTensors(self.state, self.wants.peeks, saved.ranks.forms)
                fill(saved, view.origins, self.state, live, step, items)
            else:
                self._shard_whole_tensors(saved)
            if saved.backlogs:
                self.open_files.enter_context(stack.pop_all())
        return saved, view.given_away

    def _shard_whole_tensors(self, saved: SavedStep) -> None:
        """Cut this rank's shards out of a file's tensors, where the live ones are sharded."""
        if not any(map(is_sharded, self.state.weights() if self.wants.peeks else ())):
            return
        live = LiveTensors(self.state, self.wants.peeks, {})

        def shard(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
            twin = live.find(path, tensor)
            if type(tensor) is not Deferred or not is_sharded(twin):
                return sharded_like(tensor, twin)
            if self.state.can_defer(path) and is_fillable(twin):
                tensor.stored.twin = twin
                return tensor
            return sharded_like(settle(tensor), twin)

        saved.entries = dict(map_tensors(saved.entries, shard))

    def _settle_what_handlers_need(self, saved: SavedStep) -> None:
        """Read each deferred tensor, unless its handler takes it so or no handler takes it."""
        if not any(saved.backlogs):
            return
        needed = entries_needed(self.state, saved)
        can_wait: dict[int, bool] = {}

        def visit(path: KeyPath, node: Any, twin: Any) -> Any:
            if type(node) is Deferred:
                is_allowed = path[0] not in needed or self.state.can_defer(path)
                can_wait[id(node)] = can_wait.get(id(node), True) and is_allowed
            return node

        rebuild(saved.entries, saved.entries, visit)
        for backlog in saved.backlogs:
            backlog.drop_unused()
            backlog.settle_all([each for each in backlog.waiting() if not can_wait.get(id(each))])

    def _read_first_part(
        self, name: str, reader: Reader, placement: Placement, stack: contextlib.ExitStack
    ) -> SavedStep:
        saved = SavedStep(
            name,
            entries={},
            placement=placement,
            metadata=StepMetadata.read(reader),
            frozen=FrozenIndex.read(reader),
            parameters=read_parameters(reader),
        )
        saved.entries = self._read_entries(reader, saved, stack)
        saved.notes = saved.entries.pop(NOTES, {})
        count = next(n for n in itertools.count(1) if rank_record(n) not in reader.records)
        saved.ranks = RanksRecord(**saved.entries.pop(RANKS, {"count": count}))
        return saved

    def _read_own_part(
        self,
        saved: SavedStep,
        reader: Reader,
        step: StateLayout,
        items: list[Item],
        stack: contextlib.ExitStack,
    ) -> View:
        part = saved.ranks.part_of(self.seat)
        saved.is_own = part is not None
        view = View(saved, is_sharded=isinstance(step, ShardedLayout))

        def take(source: Source) -> None:
            own = self._read_entries(stack.enter_context(open_archive(source)), saved, stack)
            view.take_own(own if saved.is_own else _per_rank_entries(own, saved))

        name = rank_record(part or 0)
        if name in reader.records:
            take(FileSource(io.BytesIO(reader.read_alone(reader.records[name])), reader.name))
        elif isinstance(step, ShardedLayout):
            own_items = (each for each in items if each.name == name)
            step.read_each(own_items, lambda _, source: take(source), keep_open=stack)
        has_same_ranks = saved.ranks.count == self.seat.size
        if not has_same_ranks:
            saved.pieced_together = set(saved.ranks.uneven)
        view.share_out(self.wants, has_same_ranks=has_same_ranks)
        view.refuse_conflicts(saved.ranks, self.state, has_same_ranks=has_same_ranks)
        return view

    def _read_entries(
        self, reader: Reader, saved: SavedStep, stack: contextlib.ExitStack
    ) -> dict[str, Any]:
        """Unpickle an archive, and add its deferred tensors to the backlogs of `saved`."""
        placement = saved.placement
        backlog = DeferredRecords(reader, stack.enter_context(reading_pool()))
        load = functools.partial(unpickle, reader, weights_only=self.weights_only)
        loaded = load(placement.to_host, defer=backlog.defer)
        contents: dict[Any, Any] = _as_entries(loaded, reader.name)
        if HIDDEN_RECORD in reader.records:
            contents |= load(placement.to_host, defer=backlog.defer, record=HIDDEN_RECORD)
        reader.expect(reader.unread)
        reader.check_expected()
        parts = _parts_for_devices(self.state, contents) if placement.has_device_tensors else []
        if parts:
            placed = load(placement.to_device, keys=parts)
            for name, *inner in parts:
                if inner:
                    contents[name].update(placed[name])  # In place, to keep its `_metadata`.
                else:
                    contents[name] = placed[name]
        if backlog:
            saved.backlogs.append(backlog)
        return contents


def _per_rank_entries(own: dict[Any, Any], saved: Saved) -> dict[Any, Any]:
    """Return what a rank that has saved nothing takes from the first rank's own part."""
    entries = {name: node for name, node in own.items() if name not in (*saved.entries, STORED)}
    return entries | {NOTES: {p: n for p, n in own.get(NOTES, {}).items() if p[0] in entries}}


def _parts_for_devices(state: State, contents: dict[Any, Any]) -> list[KeyPath]:
    stored: list[KeyPath] = [(STORED,)] if STORED in contents else []
    return state.parts_kept_as_loaded(contents) + stored


def _as_entries(contents: object, name: str) -> dict[str, Any]:
    if not isinstance(contents, dict):
        raise ValueError(f"{name} holds a {type(contents).__name__}, not a manager's state.")
    return contents


def read_parameters(reader: Reader) -> dict[str, list[Parameter]]:
    record = reader.records.get(PARAMETERS_RECORD)
    if record is None:
        return {}
    try:
        optimizers = json.loads(reader.read_alone(record)).items()
        return {name: [Parameter(*each) for each in rows] for name, rows in optimizers}
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(reader.name, "does not describe parameters", record.name) from error
