"""The tensors of a sharded folder. Each is joined from the chunks that a reader needs."""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch

from ckptio._base import torch_compat
from ckptio._base.errors import damaged, printable
from ckptio._format.pickles.inert import Call, StorageRef, global_named
from ckptio._format.pickles.scan import Claim
from ckptio._step.chunk_reading import overlap_of
from ckptio._step.chunks import Chunk
from ckptio._step.contents.files import Contents, contents_of
from ckptio._step.contents.leaves import Dense, as_dense
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.skeleton import meta
from ckptio._storage.source import Source


class Joined:
    """Storages that exist in no file: each is one whole, contiguous tensor.

    Attributes:
        name: The `file` of those storages.
        items: The folder's items, by the name of their tensor.
    """

    def __init__(self, folder: ShardedLayout, items: Iterable[Item]) -> None:
        self.name = str(folder.store)
        self.items: dict[str, list[Item]] = collections.defaultdict(list)
        for item in items:
            self.items[item.name].append(item)
        self._folder = folder
        self._tensors: dict[str, Dense] = {}
        self._checked: set[object] = set()

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Call:
        """Return what torch would pickle for the tensor of this name."""
        call = _pickled_as(meta(shape, dtype), name, self.name)
        tensor = as_dense(call)
        assert tensor
        self._tensors[name] = tensor
        return call

    def extent(self, name: str) -> list[int]:
        ends = [
            map(operator.add, each.offsets or (), each.sizes or ()) for each in self.items[name]
        ]
        return [max(each) for each in zip(*ends, strict=True)]

    def read(self, ref: StorageRef) -> torch.UntypedStorage:
        tensor = self._tensors[ref.claim.key]
        corner = (0,) * len(tensor.shape)
        self._items_for(tensor, Chunk(corner, meta(tensor.shape, tensor.dtype)))  # Allocate later.
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self.fill(tensor, Chunk(corner, whole))
        return whole.untyped_storage()

    def check(self, tensor: Dense, chunk: Chunk) -> None:
        self._for_each_item(tensor, chunk, Contents.check)

    def fill(self, tensor: Dense, chunk: Chunk) -> None:
        self._for_each_item(tensor, chunk, Contents.fill)

    def _items_for(self, tensor: Dense, chunk: Chunk) -> list[Item]:
        name = tensor.storage.claim.key
        found = []
        count = 0
        for item in self.items[name]:
            if overlap := overlap_of(item, chunk):
                found.append(item)
                count += math.prod(each.stop - each.start for each in overlap[0])
        if count != chunk.tensor.numel():
            raise damaged(self.name, f"the chunks of {name} don't add up to it")
        return found

    def _for_each_item(
        self, tensor: Dense, chunk: Chunk, act: Callable[[Contents, Dense, Chunk], None]
    ) -> None:
        def take(item: Item, source: Source) -> None:
            with contents_of(source, verify=item.key not in self._checked) as contents:
                stored = as_dense(contents.tree)
                if stored is None:
                    problem = "is no dense tensor, so its shards can't be joined. Leave it out."
                    raise ValueError(printable(f"{item.name} in {self.name} {problem}"))
                if list(stored.shape) != item.sizes:
                    raise damaged(source.name, "it has another shape than the folder's index says")
                in_item, in_chunk = overlap_of(item, chunk) or ((), ())
                corner = tuple(each.start for each in in_item)
                act(contents, stored, Chunk(corner, chunk.tensor[in_chunk]))
            self._checked.add(item.key)

        self._folder.read_each(self._items_for(tensor, chunk), take)


def _pickled_as(meta: torch.Tensor, key: str, file: str) -> Call:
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
