"""The record in which a step lists the frozen tensors that it has left to a shared file."""

import contextlib
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from ckptio._base.errors import damaged
from ckptio._format.zip.reader import Reader
from ckptio._step.layout import StateLayout
from ckptio._step.sharded_layout import layout_named

FROZEN_FILE = re.compile(r"frozen-[0-9a-f]{16}(\.pt)?")
_RECORD = "ckptio/frozen.json"


@dataclass(frozen=True)
class FrozenIndex:
    """What one step takes from a shared file.

    Attributes:
        file: The name of that file, or sharded folder, beside the step.
        tensors: For each tensor: the state's entry, its key and its position in that entry's state
            dict, and its checksum.
    """

    file: str
    tensors: list[tuple[str, str, int, int]]

    @classmethod
    def read(cls, reader: Reader) -> "FrozenIndex | None":
        record = reader.records.get(_RECORD)
        if record is None:
            return None
        try:
            fields = json.loads(reader.read_alone(record))
            tensors = [(name, key, int(at), int(crc)) for name, key, at, crc in fields["tensors"]]
            if FROZEN_FILE.fullmatch(fields["file"]):
                return cls(fields["file"], tensors)
        except (ValueError, LookupError, TypeError):
            pass
        raise damaged(reader.name, "does not describe frozen tensors", _RECORD)

    def as_records(self) -> dict[str, bytes]:
        return {_RECORD: json.dumps(vars(self), separators=(",", ":")).encode()}

    @contextlib.contextmanager
    def beside(self, step: StateLayout) -> Iterator[StateLayout]:
        """Provide the shared file. If it turns out to be missing, `step` counts as damaged."""
        try:
            yield step.shared or layout_named(step.store.parent(), self.file)
        except FileNotFoundError:
            fact = f"its frozen parameters are in {self.file}, which is not beside it"
            raise damaged(str(step.store), fact) from None

    def merge(
        self, entries: Any, shared: Any, shared_name: str, skipped: Container[Any] = ()
    ) -> None:
        """Put the tensors from the `shared` file's contents back into the step's `entries`."""
        items: dict[str, list[tuple[str, Any]]] = {}
        try:
            for name, key, position, _ in self.tensors:
                if (name, key) in skipped:
                    continue
                if name not in items:
                    items[name] = list(entries[name].items())
                items[name].insert(position, (key, shared[name][key]))
        except (LookupError, TypeError, AttributeError):
            raise damaged(shared_name, f"it lacks the frozen parameter {key}") from None
        for name, whole in items.items():
            entries[name].clear()  # In place, which keeps a state dict's `_metadata`.
            entries[name].update(whole)
