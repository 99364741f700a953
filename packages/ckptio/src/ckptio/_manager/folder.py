"""A manager's folder. Each step carries its own metadata, so there is no index."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._format.formats import Format, identify
from ckptio._format.zip.reader import Reader, open_archive
from ckptio._io import jobs
from ckptio._storage.store import Store
from ckptio._training.layout import FileLayout, Layout
from ckptio._training.sharded_layout import ShardedLayout

_FORMAT = 1
_METADATA_RECORD = "ckptio/manager.json"
_STEP = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})(\.pt|)")
_LAYOUTS: dict[str, type[Layout]] = {each.suffix: each for each in (FileLayout, ShardedLayout)}


@dataclass(frozen=True)
class StepMetadata:
    """What the manager stores beside the state. The manager deletes only steps that have it."""

    metrics: dict[str, float]

    def as_records(self) -> dict[str, bytes]:
        # JSON has no NaN or infinity, so those are written as the strings that float() reads.
        metrics = {k: v if math.isfinite(v) else str(v) for k, v in self.metrics.items()}
        return {_METADATA_RECORD: json.dumps({"format": _FORMAT, "metrics": metrics}).encode()}


class Folder:
    """The steps in one directory, local or behind a URL."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def step(self, number: int, layout: type[Layout]) -> Layout:
        return layout(self.store.child(f"step-{number:06d}{layout.suffix}"))

    def wait_for_writes(self) -> None:
        """Wait for the steps that any queue of this process is writing here."""
        jobs.wait_for(self.store.child("step-"), as_prefix=True)

    def steps(self) -> dict[int, Layout]:
        """Return the committed steps, in order."""
        return {number: step for number, step in self._entries() if step.is_committed()}

    def metrics(self, known: dict[int, dict[str, float]]) -> dict[int, dict[str, float]]:
        """Return the metrics of each intact step that a manager wrote. Read only unknown ones."""
        found = {}
        for number, step in self.steps().items():
            with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
                if number in known:
                    found[number] = known[number]
                elif metadata := read_metadata(step):
                    found[number] = metadata.metrics
        return found

    def remove(self, numbers: Collection[int]) -> None:
        """Delete these steps, and whatever a save left that was killed before its commit."""
        for number, step in self._entries():
            if number in numbers or not step.is_committed():
                step.remove()

    def set_aside(self, step: Layout) -> str:
        """Rename a step so that it no longer counts, and return its new name."""
        taken, name = set(self.store.list_names()), os.path.basename(step.store.address)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        candidates = (f"{name}.stale{suffix}" for suffix in suffixes)
        new = next(candidate for candidate in candidates if candidate not in taken)
        step.store.rename(self.store.child(new))
        return new

    def _entries(self) -> list[tuple[int, Layout]]:
        matches = filter(None, map(_STEP.fullmatch, self.store.list_names()))
        # If a step exists in both layouts, the folder comes last and is the one that counts.
        in_order = sorted(matches, key=lambda match: (int(match[1]), not match[2]))
        return [(int(each[1]), _LAYOUTS[each[2]](self.store.child(each[0]))) for each in in_order]


def read_metadata(step: Layout) -> StepMetadata | None:
    """Return a step's metadata, or None if something other than a manager wrote the step."""
    with step.open() as (source, _):
        if identify(source) is not Format.ZIP:
            return None
        with open_archive(source) as reader:
            return metadata_in(reader)


def metadata_in(reader: Reader) -> StepMetadata | None:
    record = reader.records.get(_METADATA_RECORD)
    return None if record is None else _parse(reader.read_alone(record), reader.name)


def _parse(data: bytes, name: str) -> StepMetadata:
    try:
        fields = json.loads(data)
        if fields["format"] <= _FORMAT:
            return StepMetadata({key: float(value) for key, value in fields["metrics"].items()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(name, "is not valid step metadata", _METADATA_RECORD) from error
    raise ValueError(
        f"{name} is in manager format {fields['format']}, and this ckptio reads up to {_FORMAT}. "
        "Upgrade ckptio."
    )
