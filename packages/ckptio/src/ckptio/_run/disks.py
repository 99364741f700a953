"""A disk on each node: find out which ranks share one, and keep the other nodes' folders tidy."""

import collections
import os

from ckptio._base.ranks import Ranks
from ckptio._run.folder import RunFolder
from ckptio._run.ownership import Ownership
from ckptio._step import shard_index
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.local import LocalStore

_PREFIXES = "step-", "frozen-"


def find_disks(folder: RunFolder, ranks: Ranks) -> list[int]:
    """Return, for each rank, the first rank whose folder is the same one. All ranks call it.

    Equal paths prove nothing, so each rank leaves a file, and looks for those of the others.
    """
    is_url = not isinstance(folder.store, LocalStore)
    places = ranks.each(lambda: folder.store.identity() if is_url else ranks.rank)
    if len(set(places)) == 1:
        return [0] * ranks.size
    prefix = ranks.first(lambda: f"disk-{os.urandom(8).hex()}-")
    own = folder.control.child(f"{prefix}{ranks.rank}")

    def first_seen() -> int:
        names = (name for name in folder.control.list_names() if name.startswith(prefix))
        return min(int(name.removeprefix(prefix)) for name in names)

    ranks.together(own.put, 0, lambda write: None, durable=False)
    disks = ranks.each(first_seen)
    ranks.together(own.remove)
    ranks.together(folder.control.remove_if_empty)
    return disks


def saves_in(folder: RunFolder) -> set[str]:
    """Return the tokens of the sharded saves in a folder, those that were set aside included."""
    return {token for tokens in _tokens_by_entry(folder).values() for token in tokens}


class NodeFolder:
    """The folder on another node's disk. It has no commits, and keeps what rank 0's keeps."""

    def __init__(self, folder: RunFolder) -> None:
        self.ownership = Ownership(folder)
        self._folder = folder

    def confirm(self) -> None:
        """Claim the folder, unless that has been done."""
        if not self.ownership.is_held():
            self.ownership.claim(is_contested=False)

    def prune(self, kept: set[str]) -> None:
        self.ownership.require()
        for name, tokens in _tokens_by_entry(self._folder).items():
            layout = ShardedLayout(self._folder.store.child(name))
            if not tokens & kept:
                layout.remove()
            elif tokens - kept:
                layout.commit_file().remove()  # It is from a time when this node had rank 0.
                layout.remove_shards(lambda file: shard_index.token_of(file) not in kept)
        folder = self._folder
        steps = filter(None, map(folder.naming.step.fullmatch, folder.store.list_names()))
        folder.journal.prune([int(each[1]) for each in steps], folder.control.list_names())


def _tokens_by_entry(folder: RunFolder) -> dict[str, set[str]]:
    found = collections.defaultdict(set)
    for path in (path for prefix in _PREFIXES for path in folder.store.list_files(prefix)):
        name, _, inner = path.partition("/")
        is_ours = folder.naming.is_own(name) or folder.naming.stale.fullmatch(name)
        if is_ours and (token := shard_index.token_of(inner)):
            found[name].add(token)
    return found
