"""`ckptio verify`: check a checkpoint, or all those below a folder."""

from collections.abc import Iterator

from ckptio._base.errors import CorruptCheckpointError
from ckptio._cli.output import EXPECTED_ERRORS, FINE, FOUND, TROUBLE, say
from ckptio._moving.sources import checkpoint_at
from ckptio._run.naming import MANAGER, TRAINER
from ckptio._step import manifest
from ckptio._step.contents import weight_index
from ckptio._step.contents.opening import Checkpoint
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import FileLayout, Layout, StateLayout
from ckptio._step.trainer_layout import STAGING, STALE, TrainerLayout
from ckptio._storage.locate import locate
from ckptio._storage.store import Store

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_HIDDEN = (".", STAGING, STALE, TRAINER.control)


def check(path: str) -> int:
    """Print a line for each checkpoint, and return the exit status."""
    store = locate(path, absolute=False)
    status = FINE
    single = _with_manifest(store) or checkpoint_at(store)
    found = [single] if single else list(_below(store, set()))
    if not found:
        raise FileNotFoundError(f"{store} has no file that ends in {', '.join(_SUFFIXES)}.")
    sound: set[str] = set()  # A shared file is read once, however many steps need it.
    for checkpoint in found:
        try:
            report = checkpoint.verify()
            sound.add(checkpoint.store.address)
            if isinstance(checkpoint, StateLayout):
                _check_frozen(checkpoint, sound)
        except EXPECTED_ERRORS as error:
            is_damage = isinstance(error, CorruptCheckpointError)
            needed_by = f"{checkpoint.store}: " if checkpoint.store.address in sound else ""
            say(f"{'DAMAGED' if is_damage else 'ERROR'}: {needed_by}{error}")
            status = max(status, FOUND if is_damage else TROUBLE)
        else:
            unchecked = f", {report.unchecked} without a checksum" if report.unchecked else ""
            say(f"ok: {checkpoint.store} ({report.records} records{unchecked})")
    return status


def _check_frozen(checkpoint: StateLayout, sound: set[str]) -> None:
    if frozen := checkpoint.read_record(FrozenIndex.read):
        with frozen.beside(checkpoint) as shared:
            if shared.store.address not in sound:
                shared.verify()
                sound.add(shared.store.address)


def _with_manifest(store: Store) -> TrainerLayout | None:
    has_one = store.kind() == "directory" and store.child(manifest.NAME).kind() == "file"
    return TrainerLayout(store) if has_one else None


def _below(folder: Store, entered: set[str]) -> Iterator[Layout | Checkpoint]:
    """Yield the checkpoints at any depth, but for those in hidden folders or set aside."""
    entered.add(folder.identity())  # A link may lead back up.
    for name in sorted(folder.list_names()):
        child = folder.child(name)
        if child.kind() != "directory":
            if name.endswith(_SUFFIXES):
                yield FileLayout(child)
            elif name.removesuffix(weight_index.SUFFIX).endswith(_SUFFIXES):
                yield weight_index.WeightIndex(child)
        elif not (name.startswith(_HIDDEN) or ".stale" in name or child.identity() in entered):
            sharded = checkpoint_at(child)
            if listed := _with_manifest(child):
                yield listed
            elif sharded and (MANAGER.step.fullmatch(name) or _has_shards(child)):
                yield sharded
            else:
                yield from _below(child, entered)


def _has_shards(folder: Store) -> bool:
    return any(name.endswith(".distcp") for name in folder.list_names())
