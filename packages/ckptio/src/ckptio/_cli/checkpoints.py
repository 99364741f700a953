"""Find the checkpoint that a path names, and open it as one tree, whatever files it is in."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from ckptio._cli import shards
from ckptio._cli.contents import Contents, contents_of
from ckptio._manager.folder import STEP, Folder, read_metadata
from ckptio._storage.locate import locate
from ckptio._storage.store import Store
from ckptio._training.layout import FileLayout, Layout
from ckptio._training.sharded_layout import ShardedLayout


def checkpoint_at(store: Store) -> Layout | None:
    """Return the file or the sharded step at `store`, or None for any other folder."""
    if store.kind() != "directory":
        return FileLayout(store)
    return sharded if (sharded := ShardedLayout(store)).is_committed() else None


def choose(path: str, step: int | None) -> Layout:
    """Return the checkpoint at `path`, or from a run's folder `step` or else the newest."""
    if found := checkpoint_at(store := locate(path, absolute=False)):
        if step is not None:
            raise ValueError(f"--step needs a run's folder, and {store} is not one.")
        return found
    if not (steps := (folder := Folder(store)).steps()):
        raise FileNotFoundError(f"{store} is a folder with no steps. Name a checkpoint file in it.")
    if step is not None and step not in steps:
        raise FileNotFoundError(f"{store} has no step {step}; it has {list(steps)}.")
    return folder.layout(steps[max(steps) if step is None else step].name)


def choose_two(paths: list[str], steps: list[int]) -> list[Layout]:
    """Give each run's folder among `paths` its own step, or all of them the same."""
    runs = [i for i, each in enumerate(paths) if not checkpoint_at(locate(each, absolute=False))]
    if len(steps) > len(runs):
        raise ValueError("Give --step at most once for each argument that is a run's folder.")
    by_position = dict(zip(runs, steps * 2, strict=False))
    return [choose(path, by_position.get(position)) for position, path in enumerate(paths)]


def metrics_of(checkpoint: Layout) -> dict[str, float]:
    metadata = read_metadata(checkpoint)
    if metadata and (match := STEP.fullmatch(os.path.basename(str(checkpoint.store).rstrip("/")))):
        late = Folder(checkpoint.store.parent()).read_late_metrics()
        metadata = metadata.with_metrics(late.get(int(match[1])))
    return metadata.metrics if metadata else {}


@contextlib.contextmanager
def open_contents(checkpoint: Layout) -> Iterator[Contents]:
    with contextlib.ExitStack() as stack:
        if isinstance(checkpoint, ShardedLayout):
            own = stack.enter_context(shards.open_contents(checkpoint))
        else:
            own = stack.enter_context(contents_of(stack.enter_context(checkpoint.open())[0]))
        if own.frozen is None:
            yield own
            return
        with own.frozen.beside(checkpoint) as file:
            shared = stack.enter_context(open_contents(file))
        own.frozen.merge(own.tree, shared.tree, shared.name)
        yield dataclasses.replace(
            own, read=lambda ref: (shared if ref.file.startswith(shared.name) else own).read(ref)
        )
