"""A sharded step as a tree of whole tensors. Each is joined from its chunks when it is read."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator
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
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import tensor_name

_META_TENSOR = "torch._utils._rebuild_meta_tensor_no_storage"


@contextlib.contextmanager
def open_contents(step: ShardedLayout) -> Iterator[Contents]:
    with step.open() as (source, items), contents_of(source) as skeleton:
        name = str(step.store)
        chunks = collections.defaultdict(list)
        for item in items:
            chunks[item.name].append(item)
        metas: dict[StorageRef, torch.Tensor] = {}

        def fill(node: Any, path: KeyPath) -> Any:
            if isinstance(node, Call) and repr(node.function) == _META_TENSOR:
                dtype = getattr(torch, node.args[0].name)
                shape = tuple(node.args[1])
                meta = torch.empty(shape, dtype=dtype, device="meta")
                tensor = _stand_in(meta, tensor_name(path), name)
                metas[tensor.args[0]] = meta
                return tensor
            if isinstance(node, dict | list) and id(node) not in entered:
                entered.add(id(node))
                for key, value in list(children(node).items()):
                    node[key] = fill(value, (*path, key))
            return node

        def read(ref: StorageRef) -> torch.UntypedStorage:
            if ref not in metas:
                return skeleton.read(ref)
            return _assemble(step, metas[ref], chunks[ref.claim.key]).untyped_storage()

        entered: set[int] = set()
        yield dataclasses.replace(skeleton, name=name, tree=fill(skeleton.tree, ()), read=read)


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
    for item, source in step.read_items(items):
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
    return whole
