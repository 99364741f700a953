"""`ckptio verify`: check a checkpoint, or all those below a folder."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptio._base.errors import CorruptCheckpointError
from ckptio._cli.checkpoints import checkpoint_at
from ckptio._cli.output import EXPECTED_ERRORS, FINE, FOUND, TROUBLE, say
from ckptio._format.formats import Format, identify
from ckptio._format.zip.reader import open_archive
from ckptio._io import manifest
from ckptio._io.verify import Verification
from ckptio._manager.folder import STEP
from ckptio._storage.locate import locate
from ckptio._storage.store import Store
from ckptio._training.frozen_index import FrozenIndex
from ckptio._training.layout import FileLayout, Layout
from ckptio._training.shard_index import SHARD_FILE

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_HIDDEN = (".", "_staging", "_stale-")


class _Listed(NamedTuple):
    """A folder with a manifest, as a prepared Trainer writes."""

    store: Store

    def verify(self) -> Verification:
        if found := manifest.Manifest.read(self.store):
            return found.verify(self.store)
        raise FileNotFoundError(f"{self.store} is gone.")


def check(path: str) -> int:
    """Print a line for each checkpoint, and return the exit status."""
    store, status = locate(path, absolute=False), FINE
    single = _with_manifest(store) or checkpoint_at(store)
    found = [single] if single else list(_below(store, set()))
    if not found:
        raise FileNotFoundError(f"{store} has no file that ends in {', '.join(_SUFFIXES)}.")
    sound: set[str] = set()  # A shared file is read once, however many steps need it.
    for checkpoint in found:
        try:
            report = checkpoint.verify()
            sound.add(checkpoint.store.address)
            if not isinstance(checkpoint, _Listed) and (frozen := _frozen_index(checkpoint)):
                with frozen.beside(checkpoint) as shared:
                    if shared.store.address not in sound:
                        shared.verify()
                        sound.add(shared.store.address)
        except EXPECTED_ERRORS as error:
            is_damage = isinstance(error, CorruptCheckpointError)
            needed_by = f"{checkpoint.store}: " if checkpoint.store.address in sound else ""
            say(f"{'DAMAGED' if is_damage else 'ERROR'}: {needed_by}{error}")
            status = max(status, FOUND if is_damage else TROUBLE)
        else:
            unchecked = f", {report.unchecked} without a checksum" if report.unchecked else ""
            say(f"ok: {checkpoint.store} ({report.records} records{unchecked})")
    return status


def _with_manifest(store: Store) -> _Listed | None:
    has_one = store.kind() == "directory" and store.child(manifest.NAME).kind() == "file"
    return _Listed(store) if has_one else None


def _below(folder: Store, entered: set[str]) -> Iterator[Layout | _Listed]:
    """Yield the checkpoints at any depth, but for those in hidden folders or set aside."""
    entered.add(folder.identity())  # A link may lead back up.
    for name in sorted(folder.list_names()):
        child = folder.child(name)
        if child.kind() != "directory":
            if name.endswith(_SUFFIXES):
                yield FileLayout(child)
        elif not (name.startswith(_HIDDEN) or ".stale" in name or child.identity() in entered):
            sharded = checkpoint_at(child)
            if listed := _with_manifest(child):
                yield listed
            elif sharded and (
                STEP.fullmatch(name) or any(map(SHARD_FILE.match, child.list_names()))
            ):
                yield sharded
            else:
                yield from _below(child, entered)


def _frozen_index(checkpoint: Layout) -> FrozenIndex | None:
    with checkpoint.peek() as source:
        if identify(source) is not Format.ZIP:
            return None
        with open_archive(source) as reader:
            return FrozenIndex.read(reader)
