"""Find the checkpoint that a path names."""

import os
import warnings

from ckptio._base.errors import printable
from ckptio._run.folder import RunFolder
from ckptio._run.naming import MANAGER, TRAINER, Step
from ckptio._run.retention import last_good
from ckptio._step.contents import weight_index
from ckptio._step.contents.foreign_shards import ForeignShards
from ckptio._step.contents.opening import Checkpoint
from ckptio._step.layout import FileLayout, StateLayout
from ckptio._step.manifest import Manifest
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.store import Store

_FSDP_WEIGHTS = "pytorch_model_fsdp_0"  # In a Trainer's checkpoint.


def checkpoint_at(store: Store) -> Checkpoint | None:
    """Return the file or the sharded checkpoint at `store`, or None for any other folder."""
    if store.kind() != "directory":
        is_index = str(store).endswith(weight_index.SUFFIX)
        return weight_index.WeightIndex(store) if is_index else FileLayout(store)
    sharded = ShardedLayout(store)
    if not sharded.is_committed():
        return None
    return ForeignShards(store) if sharded.is_foreign() else sharded


def is_run(store: Store) -> bool:
    return _single(store) is None


def choose(store: Store, step: int | None = None) -> Checkpoint:
    """Return the checkpoint at `store`, or from a run's folder `step` or else the newest."""
    if step is None and (found := _single(store)):
        return found
    run, steps = _run_at(store, step)
    chosen = run.store.child(steps[max(steps) if step is None else step].name)
    if found := _single(chosen):
        return found
    raise FileNotFoundError(f"{chosen} has no weights.")


def choose_sound(store: Store, step: int | None = None) -> Checkpoint:
    """As `choose`, for weights that will be used. By default it passes over those that are NaN."""
    if step is None and is_run(store):
        run, steps = _run_at(store, None)
        described = run.all_metadata(steps)
        step = max(steps)
        is_nan = step in described and described[step].nan_weights
        if is_nan and (sound := last_good(described)) is not None:
            problem = f"Step {step} of {store} has NaN in its weights, so step {sound} is taken."
            warnings.warn(printable(problem), stacklevel=3)
            step = sound
    found = choose(store, step)
    _check_against_manifest(found.store)
    return found


def metrics_of(checkpoint: Checkpoint) -> dict[str, float]:
    metadata = checkpoint.metadata() if isinstance(checkpoint, StateLayout) else None
    match = MANAGER.step.fullmatch(_name_of(checkpoint.store))
    if metadata and match:
        late = RunFolder(checkpoint.store.parent(), MANAGER).read_late_metrics()
        metadata = metadata.with_metrics(late.get(int(match[1])))
    return metadata.metrics if metadata else {}


def _single(store: Store) -> Checkpoint | None:
    """Weights that were exported into a manager's folder don't hide its steps."""
    if found := checkpoint_at(store):
        return found
    names = store.list_names()
    if any(map(MANAGER.step.fullmatch, names)):
        return None
    weights = next((name for name in (*weight_index.NAMES, _FSDP_WEIGHTS) if name in names), None)
    return None if weights is None else checkpoint_at(store.child(weights))


def _run_at(store: Store, step: int | None) -> tuple[RunFolder, dict[int, Step]]:
    if checkpoint_at(store):
        raise ValueError(f"--step needs a run's folder, and {store} is not one.")
    for naming in MANAGER, TRAINER:
        run = RunFolder(store, naming)
        run.wait_for_writes()
        if steps := run.steps():
            if step is not None and step not in steps:
                raise FileNotFoundError(f"{store} has no step {step}; it has {list(steps)}.")
            return run, steps
    names = sorted(store.list_names())[:10]
    problem = f"is a folder with no steps and no {weight_index.SINGLE_FILE}. It has {names}."
    raise FileNotFoundError(printable(f"{store} {problem} Name a checkpoint in it."))


def _check_against_manifest(weights: Store) -> None:
    """Safetensors has no checksums, but a prepared Trainer's folder has them for its files."""
    folder = weights.parent()
    is_listed = ".safetensors" in _name_of(weights) and folder.kind() == "directory"
    if manifest := is_listed and Manifest.read(folder):
        files = {name: each for name, each in manifest.files.items() if ".safetensors" in name}
        Manifest(files).verify(folder)


def _name_of(store: Store) -> str:
    return os.path.basename(str(store).rstrip("/"))
