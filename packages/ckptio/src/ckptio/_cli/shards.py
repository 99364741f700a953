"""A sharded step as a tree of whole tensors. Each is joined from its chunks when it is read.

A tensor that has several values becomes a dict of them, by the first rank that has each.
"""

import collections
import contextlib
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._base.errors import damaged
from ckptio._base.trees import KeyPath
from ckptio._cli.contents import Contents, contents_of
from ckptio._cli.leaves import as_dense
from ckptio._format.pickles.inert import Call, StorageRef, global_named
from ckptio._format.pickles.keys import children
from ckptio._format.pickles.scan import Claim
from ckptio._state.entries import is_hidden
from ckptio._step.ranks_record import rank_record
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import meta, tensor_name
from ckptio._storage.source import Slice, Source

_META_TENSOR = "torch._utils._rebuild_meta_tensor_no_storage"


@contextlib.contextmanager
def open_contents(step: ShardedLayout) -> Iterator[Contents]:
    with contextlib.ExitStack() as stack:
        source, items = stack.enter_context(step.open())
        skeleton = stack.enter_context(contents_of(source))
        name = str(step.store)
        chunks = collections.defaultdict(list)
        for item in items:
            chunks[item.name].append(item)
        variants: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for stored in chunks:
            plain, mark, rank = stored.rpartition("@rank")
            if mark and plain not in chunks:
                variants[plain][f"rank {rank}"] = stored
        metas: dict[StorageRef, torch.Tensor] = {}

        def stand_in(stored: str, shape: Sequence[int], dtype: torch.dtype) -> Call:
            whole = meta(shape, dtype)
            tensor = _stand_in(whole, stored, name)
            metas[tensor.args[0]] = whole
            return tensor

        def fill(node: Any, path: KeyPath) -> Any:
            if isinstance(node, Call) and repr(node.function) == _META_TENSOR:
                dtype = getattr(torch, node.args[0].name)
                if several := variants.get(tensor_name(path)):
                    return {k: stand_in(v, _extent(chunks[v]), dtype) for k, v in several.items()}
                return stand_in(tensor_name(path), node.args[1], dtype)
            if isinstance(node, dict | list) and id(node) not in entered:
                entered.add(id(node))
                for key, value in list(children(node).items()):
                    node[key] = fill(value, (*path, key))
            return node

        def read(ref: StorageRef) -> torch.UntypedStorage:
            if ref not in metas:
                return (first if first and ref.file == first.name else skeleton).read(ref)
            return _assemble(step, metas[ref], chunks[ref.claim.key]).untyped_storage()

        entered: set[int] = set()
        tree = fill(skeleton.tree, ())
        first = _first_ranks_part(step, chunks[rank_record(0)], stack)
        for key, node in first.tree.items() if first else ():
            if key not in tree and not is_hidden(key):
                tree[key] = node
        yield dataclasses.replace(skeleton, name=name, tree=tree, read=read)


def _first_ranks_part(
    step: ShardedLayout, items: list[Item], stack: contextlib.ExitStack
) -> Contents | None:
    """Open the archive that has rank 0's per-rank entries."""
    for item in items:
        try:
            shard = stack.enter_context(step.store.child(item.file).open())
        except FileNotFoundError:
            raise damaged(str(step.store), f"its shard {item.file} is missing") from None
        return stack.enter_context(contents_of(Slice(shard, item.start, item.length)))
    return None


def _extent(items: list[Item]) -> list[int]:
    ends = [map(operator.add, item.offsets or (), item.sizes or ()) for item in items]
    return [max(each) for each in zip(*ends, strict=True)]


def _stand_in(meta: torch.Tensor, key: str, file: str) -> Call:
    """Return what torch would pickle for a contiguous tensor of that shape and dtype."""
    if storage_class := torch_compat.STORAGE_CLASSES.get(meta.dtype):
        version = "v2"
        kind = global_named("torch", storage_class.__name__)
        claim = Claim(key, meta.dtype, meta.numel())
        rest = []
    else:
        version = "v3"
        kind = global_named("torch.storage", "UntypedStorage")
        claim = Claim(key, torch.uint8, meta.numel() * meta.element_size())
        rest = [global_named("torch", str(meta.dtype).removeprefix("torch."))]
    storage = StorageRef(("storage", kind, key, "cpu", claim.numel), claim, file)
    hooks: dict[int, object] = collections.OrderedDict()
    arguments = storage, 0, tuple(meta.shape), meta.stride(), False, hooks
    return Call(global_named("torch._utils", f"_rebuild_tensor_{version}"), (*arguments, *rest))


def _assemble(step: ShardedLayout, meta: torch.Tensor, items: list[Item]) -> torch.Tensor:
    if sum(math.prod(item.sizes or ()) for item in items) != meta.numel():
        raise damaged(str(step.store), "the chunks of a tensor don't add up to it")
    whole = torch.empty_like(meta, device="cpu")

    def take(item: Item, source: Source) -> None:
        with contents_of(source) as contents:
            chunk = as_dense(contents.tree)
            if chunk is None:
                raise ValueError(
                    f"{item.name} in {step.store} is no dense tensor, so its shards can't be "
                    "joined. Leave it out with --keys."
                )
            corners = zip(item.offsets or (), item.sizes or (), strict=True)
            whole[tuple(slice(start, start + size) for start, size in corners)] = chunk.read(
                contents
            )

    step.read_each(items, take)
    return whole
