"""Read one rank's entries from a step, each on the device that it belongs on."""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._base.memory import collector_paused
from ckptio._format.formats import Format, identify
from ckptio._format.pickles.unpickling import unpickle
from ckptio._format.zip.mapped import MappedRecords
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io.load import load_source
from ckptio._storage.source import FileSource
from ckptio._training.frozen_index import FrozenIndex
from ckptio._training.layout import Layout
from ckptio._training.placement import parts_kept_as_loaded, to_saved_device
from ckptio._training.restore.optimizers import Parameter

PARAMETERS_RECORD = "ckptio/optimizers.json"


class Saved(NamedTuple):
    """What one rank has read from a step.

    Attributes:
        name: What messages call the step.
        entries: The saved value of each entry.
        parameters: For each optimizer that has such a record, its parameters.
        rank_count: How many ranks saved entries of their own.
        mapped: For each file, the large storages that are only mapped and not yet checked.
    """

    name: str
    entries: dict[str, Any]
    parameters: dict[str, list[Parameter]]
    rank_count: int = 1
    mapped: tuple[MappedRecords, ...] = ()


def rank_record(rank: int) -> str:
    return f"ckptio/rank-{rank}.pt"


@torch.inference_mode(False)  # Training must be able to change what is read.
def read_step(
    step: Layout,
    state: Mapping[str, Any],
    rank: int,
    resources: contextlib.ExitStack,
    *,
    weights_only: bool,
    inspect: Callable[[Reader], object] = lambda reader: None,
) -> Saved:
    """Read what `state` needs. If storages are mapped, the file stays open in `resources`."""
    with contextlib.ExitStack() as stack, collector_paused():
        source, fill = stack.enter_context(step.open())
        name = str(step.store)
        if identify(source) is not Format.ZIP:
            contents = load_source(source, to_saved_device, weights_only=weights_only)
            return Saved(name, _as_entries(contents, name), {})
        inspect(reader := stack.enter_context(open_archive(source)))
        contents, mapped = _read_entries(reader, state, weights_only)
        contents = fill(contents, state)
        if own := reader.records.get(rank_record(rank)):
            file = FileSource(io.BytesIO(reader.read_alone(own)), source.name)
            contents |= load_source(file, to_saved_device, weights_only=weights_only)
        count = next(n for n in itertools.count(1) if rank_record(n) not in reader.records)
        parameters, frozen = _read_parameters(reader), FrozenIndex.read(reader)
        saved = Saved(name, contents, parameters, count, (mapped,) if mapped else ())
        if mapped:
            resources.enter_context(stack.pop_all())
    if frozen is None:
        return saved
    with frozen.beside(step) as layout:
        shared = read_step(layout, state, rank, resources, weights_only=weights_only)
    frozen.merge(saved.entries, shared.entries, shared.name)
    return saved._replace(mapped=saved.mapped + shared.mapped)


def _read_entries(
    reader: Reader, state: Mapping[str, Any], weights_only: bool
) -> tuple[dict[str, Any], MappedRecords]:
    locations, mapped = set(), MappedRecords(reader)

    def to_host(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        locations.add(location)
        return storage

    try:
        loaded = unpickle(reader, to_host, weights_only=weights_only, map_record=mapped.map)
    except Exception as error:
        if mapped and not isinstance(error, CorruptCheckpointError):
            mapped.check()  # A mapped storage that is corrupt may be the real cause.
        raise
    if not mapped:
        reader.check_expected()
    contents: dict[Any, Any] = _as_entries(loaded, reader.name)
    if locations - {"cpu"} and (parts := parts_kept_as_loaded(state, contents)):
        placed = unpickle(reader, to_saved_device, weights_only=weights_only, keys=parts)
        for name, *inner in parts:
            if inner:
                contents[name].update(placed[name])  # In place, to keep a state dict's `_metadata`.
            else:
                contents[name] = placed[name]
    return contents, mapped


def _as_entries(contents: object, name: str) -> dict[str, Any]:
    if not isinstance(contents, dict):
        raise ValueError(f"{name} holds a {type(contents).__name__}, not a manager's state.")
    return contents


def _read_parameters(reader: Reader) -> dict[str, list[Parameter]]:
    if (record := reader.records.get(PARAMETERS_RECORD)) is None:
        return {}
    try:
        optimizers = json.loads(reader.read_alone(record)).items()
        return {name: [Parameter(*each) for each in rows] for name, rows in optimizers}
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(reader.name, "does not describe parameters", record.name) from error
