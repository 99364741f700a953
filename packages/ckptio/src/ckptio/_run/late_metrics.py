"""Metrics that are added to a step after its save. Each call writes one file that never changes."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Container, Iterable

from ckptio._step.metadata import StepMetadata
from ckptio._storage.network import retrying
from ckptio._storage.store import Store

_logger = logging.getLogger("ckptio")

_NAME = re.compile(r"metrics-([0-9]+)-([0-9]{20})-[0-9a-f]{8}\.json")


class LateMetrics:
    """The files of late metrics in one folder. Each is read once."""

    def __init__(self, folder: Store) -> None:
        self._folder = folder
        self._known: dict[str, tuple[int, dict[str, float]]] = {}

    def add(self, step: int, metrics: dict[str, float]) -> None:
        data = StepMetadata(metrics).encode()
        # It must sort last, even if the clock has gone back.
        earlier = filter(None, map(_NAME.fullmatch, self._folder.list_names()))
        stamp = max([time.time_ns(), *(int(each[2]) + 1 for each in earlier)])
        name = f"metrics-{step}-{stamp:020d}-{os.urandom(4).hex()}.json"
        file = self._folder.child(name)
        # Another process may remove the empty folder just as this one has made it.
        retrying(lambda: file.put(len(data), lambda write: write([data])), on=FileNotFoundError)

    def read(self, names: Iterable[str]) -> dict[int, dict[str, float]]:
        """Return each step's metrics, given the folder's listing. A later value wins."""
        known = {}
        by_step: dict[int, dict[str, float]] = {}
        for name in sorted(names):
            if found := self._known.get(name) or self._read_file(name):
                known[name] = found
                step, metrics = found
                by_step.setdefault(step, {}).update(metrics)
        self._known = known
        return by_step

    def remove_all_but(self, steps: Container[int]) -> None:
        """Remove the files from the last `read` that belong to other steps."""
        for name, (step, _) in list(self._known.items()):
            if step not in steps:
                with contextlib.suppress(PermissionError):  # The evaluator may be another user.
                    self._folder.child(name).remove()
                self._known.pop(name, None)

    def copy(self, other: "LateMetrics", steps: Container[int]) -> None:
        """Copy the files for `steps` that are not in the other folder, as both were last read."""
        for name, found in list(self._known.items()):
            if found[0] in steps and name not in other._known:
                with contextlib.suppress(FileNotFoundError):  # Its step has just been deleted.
                    self._folder.child(name).copy(other._folder.child(name))
                    other._known[name] = found

    def _read_file(self, name: str) -> tuple[int, dict[str, float]] | None:
        match = _NAME.fullmatch(name)
        if not match:
            return None
        try:
            with self._folder.child(name).open() as source:
                return int(match[1]), StepMetadata.decode(source.read(0, source.size)).metrics
        except FileNotFoundError:
            return None
        except ValueError:
            _logger.warning("%s is damaged, so its metrics are ignored.", self._folder.child(name))
            return int(match[1]), {}
