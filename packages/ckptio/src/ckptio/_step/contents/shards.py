"""A sharded step as a tree of whole tensors.

A tensor that has several values becomes a dict of them, by the first rank that has each.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ckptio._base.trees import KeyPath
from ckptio._format.pickles.inert import Call
from ckptio._format.pickles.keys import children
from ckptio._state.entries import NOTES, is_hidden
from ckptio._step.contents.files import Contents, contents_of
from ckptio._step.contents.joining import Joined
from ckptio._step.ranks_record import rank_record
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import tensor_name
from ckptio._storage.source import Source

_META_TENSOR = "torch._utils._rebuild_meta_tensor_no_storage"


@contextlib.contextmanager
def open_contents(step: ShardedLayout) -> Iterator[Contents]:
    with contextlib.ExitStack() as stack:
        source, items = stack.enter_context(step.open())
        skeleton = stack.enter_context(contents_of(source))
        joined = Joined(step, items)
        tree = _with_tensors(skeleton.tree, joined)
        storages = skeleton.storages | {joined.name: joined}
        notes: dict[KeyPath, Any] = {}

        def take_first_ranks_part(item: Item, source: Source) -> None:
            first = stack.enter_context(contents_of(source))
            storages.update(first.storages)
            notes.update(first.tree.get(NOTES, {}))
            for key, node in first.tree.items():
                if key not in tree and not is_hidden(key):
                    tree[key] = node

        step.read_each(joined.items[rank_record(0)], take_first_ranks_part, keep_open=stack)
        yield dataclasses.replace(
            skeleton, name=joined.name, tree=tree, storages=storages, notes=notes
        )


def _with_tensors(skeleton: Any, joined: Joined) -> Any:
    variants: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for stored in joined.items:
        plain, mark, rank = stored.rpartition("@rank")
        if mark and plain not in joined.items:
            variants[plain][f"rank {rank}"] = stored
    entered: set[int] = set()

    def fill(node: Any, path: KeyPath) -> Any:
        if isinstance(node, Call) and repr(node.function) == _META_TENSOR:
            dtype = getattr(torch, node.args[0].name)
            if several := variants.get(tensor_name(path)):
                return {k: joined.stand_in(v, joined.extent(v), dtype) for k, v in several.items()}
            return joined.stand_in(tensor_name(path), node.args[1], dtype)
        if isinstance(node, dict | list) and id(node) not in entered:
            entered.add(id(node))
            for key, value in list(children(node).items()):
                node[key] = fill(value, (*path, key))
        return node

    return fill(skeleton, ())
