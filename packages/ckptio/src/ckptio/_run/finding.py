"""Find a step's files from each rank, whose disk may hold all of them, some, or none."""

import dataclasses

from ckptio._base.errors import unreadable
from ckptio._base.ranks import Ranks
from ckptio._run.run import Candidate, Listing, Run
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import FileLayout, StateLayout
from ckptio._step.sharded_layout import ShardedLayout, layout_named
from ckptio._storage.store import Store


def step_to_restore(run: Run, listing: Listing, candidate: Candidate, ranks: Ranks) -> StateLayout:
    """All ranks call it. They get the same version of a sharded step, even as it is replaced."""
    chosen = run.folder_of(candidate).store
    name = candidate.step.name
    folders = [run.folder.store]
    if run.mirror and not listing.outage:
        folders.append(run.mirror.store)
    commits = ranks.broadcast(lambda: _commits_of(chosen, name, with_shared=ranks.size > 1))

    def find(name: str) -> StateLayout:
        layout = layout_named(chosen, name)
        if isinstance(layout, ShardedLayout):
            copies = [each.child(name) for each in folders]
            return dataclasses.replace(layout, copies=copies, commit_bytes=commits[name])
        if ranks.rank and not candidate.is_mirrored and run.mirror and not layout.store.kind():
            return _in_the_mirror(run.mirror.store, layout, name, ranks.rank)
        return layout

    step, *shared = ranks.together(lambda: list(map(find, commits)))
    step.shared = next(iter(shared), None)
    return step


def _commits_of(folder: Store, name: str, *, with_shared: bool) -> dict[str, bytes]:
    """Return the `.metadata` of the step, and then of its shared file. A plain file has none."""
    layout = layout_named(folder, name)
    if isinstance(layout, ShardedLayout):
        layout.commit_bytes = layout.read_commit()
    commits = {name: layout.commit_bytes if isinstance(layout, ShardedLayout) else b""}
    frozen = layout.read_record(FrozenIndex.read) if with_shared or commits[name] else None
    if frozen:
        with frozen.beside(layout) as shared:
            commits[frozen.file] = (
                shared.read_commit() if isinstance(shared, ShardedLayout) else b""
            )
    return commits


def _in_the_mirror(mirror: Store, own: StateLayout, name: str, rank: int) -> StateLayout:
    """A file that rank 0 has saved alone is on no other node's disk."""
    if not mirror.child(name).kind():
        raise unreadable(
            str(own.store), f"is neither on the disk of rank {rank} nor in the mirror."
        )
    return FileLayout(mirror.child(name))
