"""A step as a `checkpoint-N` folder of transformers' Trainer, with a manifest.

On a file system, the folder is built in a staging folder beside it and renamed into place, and it
is renamed away before it is deleted. An object store can't rename a folder, so there the manifest
is written last and deleted first.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptio._base.errors import CorruptCheckpointError, damaged, unreadable
from ckptio._step import manifest
from ckptio._step.layout import FileLayout, Layout
from ckptio._step.manifest import Manifest
from ckptio._step.metadata import StepMetadata
from ckptio._storage.store import Store

if TYPE_CHECKING:
    from ckptio._io.verify import Verification

TRAINER_STATE = "trainer_state.json"
# Neither the Trainer nor its pushes to the Hub look at names that start with an underscore.
STAGING = "_staging"
STALE = "_stale-"
_JIT_MARKER = "checkpoint-is-incomplete.txt"


@dataclass
class TrainerLayout(Layout):
    """One such folder. The stock Trainer's have no manifest, and count as steps too."""

    store: Store

    def commit_file(self) -> Store:
        return self.store.child(manifest.NAME)

    def is_committed(self) -> bool:
        return self.store.can_rename() or bool(self.commit_file().kind())

    def metadata(self) -> StepMetadata:
        """Return the manifest's checksum as the revision, and 0 if it has no valid manifest."""
        with contextlib.suppress(CorruptCheckpointError):
            if found := Manifest.read(self.store):
                return StepMetadata(
                    {},
                    nan_weights=found.nan_weights,
                    nan_retry_from=found.nan_retry_from,
                    revision=found.checksum(),
                )
        return StepMetadata({})

    def commit(self, staged: Store) -> None:
        """Rename a whole folder into place. It replaces this step, also one that was set aside."""
        stale = TrainerLayout(self.store.parent().child(STALE + self._name))
        if self.store.kind():
            stale.remove()
            self.store.rename(stale.store)
        staged.rename(self.store)
        stale.remove()
        self._staging.remove_if_empty()

    def copy(self, target: Store) -> None:
        """Check every file against the manifest, and only then let the copy appear."""
        found = Manifest.read(self.store)
        if found is None:
            raise FileNotFoundError(f"{self.store} is gone.")
        if not found.is_complete:
            raise unreadable(str(self.store), "is incomplete: its save was interrupted.")
        final = TrainerLayout(target)
        if not target.can_rename():
            if final.is_committed():  # It has to go first, so find any damage before that.
                found.verify(self.store)
            final.remove()
            try:
                self._copy_files(found, target)
            except CorruptCheckpointError:
                final.remove()
                raise
            TrainerLayout(target.parent().child(STALE + final._name)).remove()
            return
        final._staging.remove()
        try:
            staged = final._staging.child("copy")
            self._copy_files(found, staged)
            final.remove()
            final.commit(staged)
        finally:
            with contextlib.suppress(OSError):
                final._staging.remove()

    def verify(self) -> Verification:
        from ckptio._io.verify import Verification

        if found := Manifest.read(self.store):
            found.verify(self.store)
            return Verification(records=len(found.files), unchecked=0)
        names = self.store.list_names()
        if TRAINER_STATE not in names or _JIT_MARKER in names:
            raise unreadable(str(self.store), "is incomplete: its save was interrupted.")
        self.trainer_state()  # The Trainer writes it last.
        checked = [name for name in names if name.endswith((".pt", ".pth", ".safetensors"))]
        for name in checked:
            FileLayout(self.store.child(name)).verify()
        return Verification(records=len(names), unchecked=len(names) - len(checked))

    def trainer_state(self) -> dict[str, Any]:
        file = self.store.child(TRAINER_STATE)
        try:
            return dict(json.loads(Path(file.address).read_bytes()))
        except ValueError as error:
            raise damaged(str(file), "it is not valid JSON") from error

    def remove(self) -> None:
        if not self.store.can_rename():
            self.commit_file().remove()
            _remove_tree(self.store)
        elif self.store.kind():
            Path(self._staging.address).mkdir(exist_ok=True)
            trash = self._staging.child("deleted")
            trash.remove()
            self.store.rename(trash)
            trash.remove()
            self._staging.remove_if_empty()

    @property
    def _name(self) -> str:
        return os.path.basename(str(self.store))

    @property
    def _staging(self) -> Store:
        return self.store.parent().child(STAGING)

    def _copy_files(self, found: Manifest, target: Store) -> None:
        for name in found.files:
            self.store.child(name).copy(target.child(name), functools.partial(found.check, name))
        found.write(target)


def _remove_tree(entry: Store) -> None:
    if entry.kind() == "directory":
        for name in entry.list_names():
            _remove_tree(entry.child(name))
        entry.remove_if_empty()
    else:
        entry.remove()
