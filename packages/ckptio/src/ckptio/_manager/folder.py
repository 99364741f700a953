"""A manager's folder. Each step carries its own metrics, so there is no index."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptio._base.errors import CorruptCheckpointError, damaged
from ckptio._format.formats import Format, identify
from ckptio._format.zip.reader import open_archive
from ckptio._storage import files
from ckptio._storage.location import Url
from ckptio._training import sharded_layout
from ckptio._training.distributed_state import Stored

_FORMAT = 1
_NOTE_RECORD = "ckptio/manager.json"
_STEP = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})(\.pt)?")


@dataclass(frozen=True)
class Note:
    """What the manager records in a checkpoint beside the state. It also marks the file as ours."""

    metrics: dict[str, float]

    def as_records(self) -> dict[str, bytes]:
        # JSON has no NaN or infinity, so those are written as the strings that float() reads.
        metrics = {k: v if math.isfinite(v) else str(v) for k, v in self.metrics.items()}
        return {_NOTE_RECORD: json.dumps({"format": _FORMAT, "metrics": metrics}).encode()}


class Folder:
    """The steps in one directory, local or behind a URL."""

    def __init__(self, location: str | Url) -> None:
        self.location = location

    def place(self, step: int, *, is_sharded: bool) -> Stored:
        name = f"step-{step:06d}" if is_sharded else f"step-{step:06d}.pt"
        return Stored(files.child(self.location, name), is_sharded)

    def steps(self) -> dict[int, Stored]:
        """Return the steps in order. A sharded one counts once it is committed."""
        return {
            step: stored
            for step, stored in self._entries()
            if not stored.is_sharded or sharded_layout.is_committed(stored.location)
        }

    def notes(self, known: Mapping[int, Note]) -> dict[int, Note]:
        """Return the notes of the manager's own whole steps, reading those that are not `known`."""
        notes = {}
        for step, stored in self.steps().items():
            with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
                if note := known.get(step) or read_note(stored):
                    notes[step] = note
        return notes

    def remove(self, steps: Collection[int]) -> None:
        """Delete `steps`, and the shards of any save that was killed before its commit."""
        for step, (location, is_sharded) in self._entries():
            if not is_sharded:
                if step in steps:
                    files.remove(location)
            elif step in steps or not sharded_layout.is_committed(location):
                with contextlib.suppress(NotADirectoryError):
                    sharded_layout.remove(location)

    def set_aside(self, stored: Stored) -> str:
        """Rename a step so that it no longer counts, and return its new name."""
        taken, name = set(files.list_names(self.location)), os.path.basename(str(stored.location))
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        candidates = (f"{name}.stale{suffix}" for suffix in suffixes)
        new = next(candidate for candidate in candidates if candidate not in taken)
        move = sharded_layout.move if stored.is_sharded else files.rename
        move(stored.location, files.child(self.location, new))
        return new

    def _entries(self) -> list[tuple[int, Stored]]:
        matches = filter(None, map(_STEP.fullmatch, files.list_names(self.location)))
        found = sorted((int(match[1]), not match[2]) for match in matches)
        return [(step, self.place(step, is_sharded=is_sharded)) for step, is_sharded in found]


def read_note(stored: Stored) -> Note | None:
    """Return a step's note, or None if something other than a manager wrote it."""
    with stored.open() as (source, _):
        if identify(source) is not Format.ZIP:
            return None
        with open_archive(source) as reader:
            record = reader.records.get(_NOTE_RECORD)
            return None if record is None else _parse(reader.read_alone(record), source.name)


def _parse(data: bytes, name: str) -> Note:
    try:
        fields = json.loads(data)
        if fields["format"] <= _FORMAT:
            return Note({key: float(value) for key, value in fields["metrics"].items()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(name, "is not a manager's note", _NOTE_RECORD) from error
    raise ValueError(
        f"{name} is in manager format {fields['format']}, and this ckptio reads up to {_FORMAT}. "
        "Upgrade ckptio."
    )
