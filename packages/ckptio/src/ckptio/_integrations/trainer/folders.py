"""`OutputFolder`: the `checkpoint-N` folders of one run, each of which is whole or absent."""

import json
import re
from collections.abc import Container
from pathlib import Path

from ckptio._base.errors import damaged, unreadable
from ckptio._io import manifest
from ckptio._io.manifest import Manifest
from ckptio._io.verify import verify_file
from ckptio._manager.folder import Folder
from ckptio._manager.ownership import Ownership
from ckptio._storage.store import Store

TRAINER_STATE = "trainer_state.json"
# Neither the Trainer nor its pushes to the Hub look at names that start with an underscore.
_STAGING, _STALE = "_staging", "_stale-"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_JIT_MARKER = "checkpoint-is-incomplete.txt"


def step_of(path: str | None) -> int | None:
    match = _CHECKPOINT.fullmatch(Path(path or "").name)
    return int(match[1]) if match else None


def verify(folder: Store) -> None:
    """Raise `CorruptCheckpointError` unless the folder is whole. A stock one has no manifest."""
    if found := Manifest.read(folder):
        found.verify(folder)
        return
    if TRAINER_STATE not in (names := folder.list_names()) or _JIT_MARKER in names:
        raise unreadable(str(folder), "is incomplete: its save was interrupted.")
    try:
        json.loads(Path(folder.address, TRAINER_STATE).read_bytes())  # The Trainer writes it last.
    except ValueError as error:
        raise damaged(str(folder.child(TRAINER_STATE)), "it is not valid JSON") from error
    for name in names:
        if name.endswith((".pt", ".pth", ".safetensors")):
            verify_file(folder.child(name))


class OutputFolder:
    """A Trainer's `output_dir`, or its mirror.

    On a file system, a checkpoint is built in a staging folder and renamed into place, and it is
    renamed away before it is deleted. An object store can't rename a folder, so there the manifest
    is written last and deleted first.

    Attributes:
        store: The folder.
        staging: Where checkpoints are built.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.staging = store, store.child(_STAGING)
        self._ownership = Ownership(Folder(store))
        self._can_rename = store.can_rename()

    def checkpoint(self, step: int) -> Store:
        return self.store.child(f"checkpoint-{step}")

    def staged(self, step: int) -> Store:
        return self.staging.child(f"checkpoint-{step}")

    def steps(self) -> list[int]:
        if self._can_rename:
            return self._numbers("")
        files = (name.partition("/") for name in self.store.list_files("checkpoint-"))
        committed = (step_of(folder) for folder, _, name in files if name == manifest.NAME)
        return sorted(step for step in committed if step is not None)

    def stale_steps(self) -> list[int]:
        """Return the steps that the run has gone back from."""
        return self._numbers(_STALE)

    def open(self) -> None:
        """Become the one writer, and finish or clear what a killed one has left."""
        self._ownership.claim(is_contested=True)
        for step in map(step_of, self.staging.list_names()):
            if step is not None and self.staged(step).child(manifest.NAME).kind():
                self.publish(step)
        self.clear_staging()
        for step in set(self._numbers("")) - set(self.steps()):
            self._delete(self.checkpoint(step))

    def close(self) -> None:
        self._ownership.release()

    def clear_staging(self) -> None:
        if self._can_rename:
            self.staging.remove()

    def publish(self, step: int) -> None:
        """Rename a staged checkpoint into place. It takes over from any at or after its step."""
        self._ownership.require()
        self.set_aside(step)
        self.staged(step).rename(self.checkpoint(step))
        self._delete(self._stale(step))
        self.clear_staging()

    def receive(self, source: Store, step: int) -> None:
        """Copy a checkpoint here, and leave the other steps as they are."""
        if (found := Manifest.read(source)) is None:
            raise FileNotFoundError(f"{source} is gone.")
        self._ownership.require()
        final = self.checkpoint(step)
        target = self.staging.child("copy") if self._can_rename else final
        self._delete(target)
        for name in found.files:
            source.child(name).copy(target.child(name))
        if self._can_rename:
            found.verify(target)
        found.write(target)
        if self._can_rename:
            self._delete(final)
            target.rename(final)
        self._delete(self._stale(step))
        self.clear_staging()

    def set_aside(self, first: int) -> None:
        """Rename the steps from `first` on, so that no resume takes them for this run's."""
        for step in reversed(self.steps()):
            if step >= first:
                self._delete(self._stale(step))
                self.checkpoint(step).rename(self._stale(step))

    def prune(self, limit: int | None, kept: Container[int | None], busy: Container[int]) -> None:
        """Delete all but `limit` checkpoints, the stale and the oldest first.

        Those in `kept` stay and count. Those in `busy` stay for now.
        """
        if not limit or limit < 0:
            return
        self._ownership.require()
        steps = self.steps()
        others = [(step, self._stale(step)) for step in self.stale_steps()]
        others += [(step, self.checkpoint(step)) for step in steps if step not in kept]
        room = max(0, limit - sum(step in kept for step in steps))
        for step, folder in others[: max(0, len(others) - room)]:
            if step not in busy:
                self._delete(folder)
        self.clear_staging()

    def _stale(self, step: int) -> Store:
        return self.store.child(f"{_STALE}checkpoint-{step}")

    def _numbers(self, prefix: str) -> list[int]:
        names = (name for name in self.store.list_names() if name.startswith(prefix))
        found = (step_of(name.removeprefix(prefix)) for name in names)
        return sorted(step for step in found if step is not None)

    def _delete(self, folder: Store) -> None:
        if not self._can_rename:
            folder.child(manifest.NAME).remove()
            _remove_tree(folder)
        elif folder.kind():
            Path(self.staging.address).mkdir(exist_ok=True)
            (trash := self.staging.child("deleted")).remove()
            folder.rename(trash)
            trash.remove()


def _remove_tree(entry: Store) -> None:
    if entry.kind() == "directory":
        for name in entry.list_names():
            _remove_tree(entry.child(name))
        entry.remove_if_empty()
    else:
        entry.remove()
