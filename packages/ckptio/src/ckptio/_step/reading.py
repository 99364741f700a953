"""Read one rank's entries from a step, each on the device that it belongs on."""

import contextlib
import functools
import io
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._base.memory import collector_paused
from ckptio._base.trees import KeyPath
from ckptio._format.formats import Format, identify
from ckptio._format.pickles.unpickling import unpickle
from ckptio._format.zip.mapped import MappedRecords
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io.load import load_source
from ckptio._state.entries import NOTES, State
from ckptio._state.placement import Placement
from ckptio._state.plan import Parameter, Saved
from ckptio._state.tensors import is_sharded
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import StateLayout
from ckptio._step.metadata import StepMetadata
from ckptio._step.ranks_record import RANKS, STORED, RanksRecord, Seat, rank_record
from ckptio._step.shard_index import Item
from ckptio._step.shard_reading import fill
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
    """Reads what `state` needs. If storages are mapped, their file stays in `open_files`."""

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
            saved.mapped += shared.mapped
            saved.problems |= shared.problems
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
            saved = self._read_first_part(name, reader, placement)
            view = self._read_own_part(saved, reader, step, items)
            for handler in self.state:
                handler.arrange(saved, self.state)
            if isinstance(step, ShardedLayout):
                live = LiveTensors(self.state, self.wants.peeks, saved.ranks.forms)
                fill(saved, view.origins, self.state, live, step, items)
            else:
                self._shard_whole_tensors(saved)
            if saved.mapped:
                self.open_files.enter_context(stack.pop_all())
        return saved, view.given_away

    def _shard_whole_tensors(self, saved: SavedStep) -> None:
        """Cut this rank's shards out of a file's tensors, where the live ones are sharded."""
        if not any(map(is_sharded, self.state.weights() if self.wants.peeks else ())):
            return
        live = LiveTensors(self.state, self.wants.peeks, {})

        def shard(path: KeyPath, tensor: torch.Tensor) -> torch.Tensor:
            return sharded_like(tensor, live.find(path, tensor))

        saved.entries = dict(map_tensors(saved.entries, shard))

    def _read_first_part(self, name: str, reader: Reader, placement: Placement) -> SavedStep:
        saved = SavedStep(
            name,
            entries={},
            placement=placement,
            metadata=StepMetadata.read(reader),
            frozen=FrozenIndex.read(reader),
            parameters=read_parameters(reader),
        )
        saved.entries, mapped = _read_entries(reader, self.state, placement, self.weights_only)
        saved.mapped = [mapped] if mapped else []
        saved.notes = saved.entries.pop(NOTES, {})
        count = next(n for n in itertools.count(1) if rank_record(n) not in reader.records)
        saved.ranks = RanksRecord(**saved.entries.pop(RANKS, {"count": count}))
        return saved

    def _read_own_part(
        self, saved: SavedStep, reader: Reader, step: StateLayout, items: list[Item]
    ) -> View:
        part = saved.ranks.part_of(self.seat)
        saved.is_own = part is not None
        view = View(saved, is_sharded=isinstance(step, ShardedLayout))

        def take(source: Source) -> None:
            with open_archive(source) as archive:
                own, _ = _read_entries(archive, self.state, saved.placement, self.weights_only)
            view.take_own(own if saved.is_own else _per_rank_entries(own, saved))

        name = rank_record(part or 0)
        if name in reader.records:
            take(FileSource(io.BytesIO(reader.read_alone(reader.records[name])), reader.name))
        elif isinstance(step, ShardedLayout):
            own_items = (each for each in items if each.name == name)
            step.read_each(own_items, lambda _, source: take(source))
        has_same_ranks = saved.ranks.count == self.seat.size
        if not has_same_ranks:
            saved.pieced_together = set(saved.ranks.uneven)
        view.share_out(self.wants, has_same_ranks=has_same_ranks)
        view.refuse_conflicts(saved.ranks, self.state, has_same_ranks=has_same_ranks)
        return view


def _per_rank_entries(own: dict[Any, Any], saved: Saved) -> dict[Any, Any]:
    """Return what a rank that has saved nothing takes from the first rank's own part."""
    entries = {name: node for name, node in own.items() if name not in (*saved.entries, STORED)}
    return entries | {NOTES: {p: n for p, n in own.get(NOTES, {}).items() if p[0] in entries}}


def _read_entries(
    reader: Reader, state: State, placement: Placement, weights_only: bool
) -> tuple[dict[str, Any], MappedRecords]:
    mapped = MappedRecords(reader)
    try:
        load = functools.partial(
            unpickle, reader, placement.to_host, weights_only=weights_only, map_record=mapped.map
        )
        loaded = load()
        hidden = load(record=HIDDEN_RECORD) if HIDDEN_RECORD in reader.records else {}
    except Exception as error:
        if mapped and not isinstance(error, CorruptCheckpointError):
            mapped.check()  # A mapped storage that is corrupt may be the real cause.
        raise
    if not mapped:
        reader.check_expected()
    contents: dict[Any, Any] = _as_entries(loaded, reader.name) | hidden
    parts = _parts_for_devices(state, contents) if placement.has_device_tensors else []
    if parts:
        placed = unpickle(reader, placement.to_device, weights_only=weights_only, keys=parts)
        for name, *inner in parts:
            if inner:
                contents[name].update(placed[name])  # In place, to keep a state dict's `_metadata`.
            else:
                contents[name] = placed[name]
    return contents, mapped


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
