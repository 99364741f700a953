"""Find the checkpoint that a path names, and open it as one tree, whatever files it is in."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from ckptio._cli import shards
from ckptio._cli.contents import Contents, contents_of
from ckptio._run.folder import RunFolder
from ckptio._run.naming import MANAGER
from ckptio._step.layout import FileLayout, StateLayout
from ckptio._step.sharded_layout import ShardedLayout, layout_named
from ckptio._storage.locate import locate
from ckptio._storage.store import Store


def checkpoint_at(store: Store) -> StateLayout | None:
    """Return the file or the sharded step at `store`, or None for any other folder."""
    if store.kind() != "directory":
        return FileLayout(store)
    sharded = ShardedLayout(store)
    return sharded if sharded.is_committed() else None


def choose(path: str, step: int | None) -> StateLayout:
    """Return the checkpoint at `path`, or from a run's folder `step` or else the newest."""
    store = locate(path, absolute=False)
    if found := checkpoint_at(store):
        if step is not None:
            raise ValueError(f"--step needs a run's folder, and {store} is not one.")
        return found
    steps = RunFolder(store, MANAGER).steps()
    if not steps:
        raise FileNotFoundError(f"{store} is a folder with no steps. Name a checkpoint file in it.")
    if step is not None and step not in steps:
        raise FileNotFoundError(f"{store} has no step {step}; it has {list(steps)}.")
    return layout_named(store, steps[max(steps) if step is None else step].name)


def choose_two(paths: list[str], steps: list[int]) -> list[StateLayout]:
    """Give each run's folder among `paths` its own step, or all of them the same."""
    runs = [i for i, each in enumerate(paths) if not checkpoint_at(locate(each, absolute=False))]
    if len(steps) > len(runs):
        raise ValueError("Give --step at most once for each argument that is a run's folder.")
    by_position = dict(zip(runs, steps * 2, strict=False))
    return [choose(path, by_position.get(position)) for position, path in enumerate(paths)]


def metrics_of(checkpoint: StateLayout) -> dict[str, float]:
    metadata = checkpoint.metadata()
    match = MANAGER.step.fullmatch(os.path.basename(str(checkpoint.store).rstrip("/")))
    if metadata and match:
        late = RunFolder(checkpoint.store.parent(), MANAGER).read_late_metrics()
        metadata = metadata.with_metrics(late.get(int(match[1])))
    return metadata.metrics if metadata else {}


@contextlib.contextmanager
def open_contents(checkpoint: StateLayout) -> Iterator[Contents]:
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
