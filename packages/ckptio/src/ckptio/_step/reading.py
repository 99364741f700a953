"""Read one rank's entries from a step, each on the device that it belongs on."""

import contextlib
import functools
import io
import itertools
import json
from dataclasses import dataclass
from typing import Any

import torch

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._base.memory import collector_paused
from ckptio._format.formats import Format, identify
from ckptio._format.pickles.unpickling import unpickle
from ckptio._format.zip.mapped import MappedRecords
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io.load import load_source
from ckptio._state.entries import NOTES, State
from ckptio._state.placement import Placement
from ckptio._state.plan import Parameter, Saved
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import StateLayout
from ckptio._step.metadata import StepMetadata
from ckptio._storage.source import FileSource

PARAMETERS_RECORD = "ckptio/optimizers.json"
HIDDEN_RECORD = "ckptio/run.pkl"


@dataclass
class SavedStep(Saved):
    """The entries, and what the step's records say about it.

    Attributes:
        rank_count: How many ranks saved entries of their own.
        metadata: What a manager has stored with it.
        frozen: What it has taken from a shared file.
    """

    rank_count: int = 1
    metadata: StepMetadata | None = None
    frozen: FrozenIndex | None = None


def rank_record(rank: int) -> str:
    return f"ckptio/rank-{rank}.pt"


@torch.inference_mode(False)  # Training must be able to change what is read.
def read_step(
    step: StateLayout,
    state: State,
    rank: int,
    open_files: contextlib.ExitStack,
    *,
    weights_only: bool,
) -> SavedStep:
    """Read what `state` needs. If storages are mapped, the file stays in `open_files`."""
    name = str(step.store)
    placement = Placement(state.weights)
    with contextlib.ExitStack() as stack, collector_paused():
        source, items = stack.enter_context(step.open())
        if identify(source) is not Format.ZIP:
            contents = load_source(source, placement.to_device, weights_only=weights_only)
            return SavedStep(name, _as_entries(contents, name), placement)
        reader = stack.enter_context(open_archive(source))
        saved = SavedStep(
            name,
            entries={},
            placement=placement,
            metadata=StepMetadata.read(reader),
            frozen=FrozenIndex.read(reader),
            parameters=_read_parameters(reader),
            rank_count=next(n for n in itertools.count(1) if rank_record(n) not in reader.records),
        )
        contents, mapped = _read_entries(reader, state, placement, weights_only)
        saved.notes = contents.pop(NOTES, {})
        saved.entries = step.fill(contents, items, state, saved)
        if own := reader.records.get(rank_record(rank)):
            file = FileSource(io.BytesIO(reader.read_alone(own)), source.name)
            with open_archive(file) as own_reader:
                _overlay(saved, _read_entries(own_reader, state, placement, weights_only)[0])
        if mapped:
            saved.mapped.append(mapped)
            open_files.enter_context(stack.pop_all())
    if saved.frozen:
        with saved.frozen.beside(step) as layout:
            shared = read_step(layout, state, rank, open_files, weights_only=weights_only)
        saved.frozen.merge(saved.entries, shared.entries, shared.name)
        saved.mapped += shared.mapped
    return saved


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
    parts = state.parts_kept_as_loaded(contents) if placement.has_device_tensors else []
    if parts:
        placed = unpickle(reader, placement.to_device, weights_only=weights_only, keys=parts)
        for name, *inner in parts:
            if inner:
                contents[name].update(placed[name])  # In place, to keep a state dict's `_metadata`.
            else:
                contents[name] = placed[name]
    return contents, mapped


def _overlay(saved: Saved, own: dict[str, Any]) -> None:
    """Put a rank's own entries in place of rank 0's."""
    notes = own.pop(NOTES, {})
    saved.notes = {path: note for path, note in saved.notes.items() if path[0] not in own} | notes
    saved.entries |= own


def _as_entries(contents: object, name: str) -> dict[str, Any]:
    if not isinstance(contents, dict):
        raise ValueError(f"{name} holds a {type(contents).__name__}, not a manager's state.")
    return contents


def _read_parameters(reader: Reader) -> dict[str, list[Parameter]]:
    record = reader.records.get(PARAMETERS_RECORD)
    if record is None:
        return {}
    try:
        optimizers = json.loads(reader.read_alone(record)).items()
        return {name: [Parameter(*each) for each in rows] for name, rows in optimizers}
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(reader.name, "does not describe parameters", record.name) from error
