"""The witnesses and the verdicts in a run's folder. Listing them must not import torch."""

import contextlib
import json
import re
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ckptio._storage.store import Store

_WITNESS = re.compile(r"witness-([0-9]+)-[0-9a-f]+-([0-9]+)\.pt")
_VERDICT = re.compile(r"resume-([0-9]{20})-([0-9]+)\.json")
_WITNESSED_STEPS = 10  # Older steps lose theirs, or listing the folder would take ever longer.


class Resume(NamedTuple):
    """The verdict on one resume. Its fields are part of the stored format."""

    time: float
    step: int
    rank: int
    verdict: str
    reason: str


class Journal:
    """`folder` is a run's control folder. Any rank writes there, each its own files.

    Unless it `is_own`, the folder may be anybody's, and a verdict does not create it.

    Attributes:
        is_in_use: Whether this process has begun a witness, so that a prune should look for some.
    """

    def __init__(self, folder: Store, *, is_own: bool = True) -> None:
        self.folder = folder
        self._is_own = is_own
        self.is_in_use = False

    def witness(self, step: int, token: str, rank: int) -> Store:
        return self.folder.child(f"witness-{step}-{token}-{rank}.pt")

    def witnesses(self, names: Iterable[str]) -> list[tuple[int, int, Store]]:
        """Return the step, the rank and the file of each, given the folder's listing."""
        matches = filter(None, map(_WITNESS.fullmatch, names))
        return [(int(each[1]), int(each[2]), self.folder.child(each[0])) for each in matches]

    def prune(self, steps: Collection[int], names: Iterable[str]) -> None:
        """Remove the witnesses of steps that are gone. Those after the last may yet get theirs."""
        kept = sorted(steps)[-_WITNESSED_STEPS:]
        for step, _, file in self.witnesses(names) if kept else ():
            if step < kept[-1] and step not in kept:
                with contextlib.suppress(PermissionError):
                    file.remove()

    def add(self, resume: Resume) -> None:
        if not (self._is_own or self.folder.kind()):
            return
        data = json.dumps(resume._asdict()).encode()
        file = self.folder.child(f"resume-{time.time_ns():020d}-{resume.rank}.json")
        file.put(len(data), lambda write: write([data]), durable=False)

    def resumes(self) -> list[Resume]:
        """Return them in order, without those that are damaged."""
        found = []
        for name in sorted(filter(_VERDICT.fullmatch, self.folder.list_names())):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                with self.folder.child(name).open() as source:
                    fields: Any = json.loads(source.read(0, source.size))
                kinds = Resume.__annotations__.items()
                found.append(Resume(*(kind(fields[field]) for field, kind in kinds)))
        return found
