"""A manager's folder. Each step is one file that carries its own metrics, so there is no index."""

import itertools
import json
import math
import re
from dataclasses import dataclass

from ckptio import _files
from ckptio._errors import CorruptCheckpointError, damaged
from ckptio._formats import Format, identify
from ckptio._location import Url
from ckptio._reader import open_archive
from ckptio._source import open_source

_FORMAT = 1
_NOTE_RECORD = "ckptio/manager.json"
_STEP_FILE = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})\.pt")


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

    def steps(self) -> list[int]:
        matches = map(_STEP_FILE.fullmatch, _files.list_names(self.location))
        return sorted(int(match[1]) for match in matches if match)

    def file(self, step: int) -> str | Url:
        return _files.child(self.location, _name(step))

    def note(self, step: int) -> Note | None:
        """Return a step's note, or None if something other than a manager wrote the file."""
        with open_source(self.file(step), None) as source:
            if identify(source) is not Format.ZIP:
                return None
            with open_archive(source, verify=True) as reader:
                record = reader.records.get(_NOTE_RECORD)
                return None if record is None else _parse(reader.read(record), source.name)

    def notes(self, known: dict[int, Note]) -> dict[int, Note]:
        """Return the notes of the manager's own whole steps, reading those that are not `known`."""
        notes = {}
        for step in self.steps():
            try:
                note = known.get(step) or self.note(step)
            except (CorruptCheckpointError, FileNotFoundError):
                continue
            if note is not None:
                notes[step] = note
        return notes

    def remove(self, step: int) -> None:
        _files.remove(self.file(step))

    def set_aside(self, step: int) -> str:
        """Rename a step so that it no longer counts, and return its new name."""
        taken, name = set(_files.list_names(self.location)), _name(step)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        candidates = (f"{name}.stale{suffix}" for suffix in suffixes)
        new = next(candidate for candidate in candidates if candidate not in taken)
        _files.rename(self.location, name, new)
        return new


def _name(step: int) -> str:
    return f"step-{step:06d}.pt"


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
