"""A folder that `torch.distributed.checkpoint` has written, as a tree of whole tensors.

Its `.metadata` is a pickle of dataclasses. It is taken apart into stand-ins, and never run.
"""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptio._base.errors import CorruptCheckpointError, damaged, printable
from ckptio._base.trees import KeyPath
from ckptio._format.pickles.inert import Call
from ckptio._format.pickles.unpickling import stand_ins
from ckptio._io.verify import Verification
from ckptio._step.contents.files import Contents, contents_of
from ckptio._step.contents.joining import Joined
from ckptio._step.contents.ranges import Storages
from ckptio._step.manifest import inside
from ckptio._step.shard_index import Item
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.source import FileSource, Source
from ckptio._storage.store import Store

_TRANSFORMS = "transform_descriptors"  # Such as compression.


@dataclass
class _Index:
    """What `.metadata` says.

    Attributes:
        paths: Where each stored name was in the state, before torch flattened that.
        tensors: The shape and dtype of those that are tensors. The others are pickled values.
    """

    paths: dict[str, KeyPath] = field(default_factory=dict)
    tensors: dict[str, tuple[list[int], torch.dtype]] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)


@dataclass
class ForeignShards:
    store: Store

    def verify(self) -> Verification:
        return ShardedLayout(self.store).verify_items(self._read_index().items)

    @contextlib.contextmanager
    def open_contents(self) -> Iterator[Contents]:
        index = self._read_index()
        folder = ShardedLayout(self.store)
        joined = Joined(folder, index.items)
        storages: dict[str, Storages] = {joined.name: joined}
        nodes: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:

            def take_value(item: Item, source: Source) -> None:
                kept = FileSource(io.BytesIO(source.read(0, source.size)), source.name)
                value = stack.enter_context(contents_of(kept))
                storages.update(value.storages)
                nodes[item.name] = value.tree

            folder.read_each((each for each in index.items if each.sizes is None), take_value)
            with self._reading_index():
                nodes |= {name: joined.stand_in(name, *it) for name, it in index.tensors.items()}
                tree = _nested({path: nodes[name] for name, path in index.paths.items()})
            yield Contents(joined.name, tree, storages)

    def _read_index(self) -> _Index:
        layout = ShardedLayout(self.store)
        data = layout.read_commit()
        with self._reading_index():
            metadata = stand_ins(str(layout.commit_file()), data).state
            places = [each.state for each in metadata["storage_data"].values()]
            transforms = [each for place in places for each in place.get(_TRANSFORMS) or ()]
            index = _parse(metadata)
        if transforms:
            problem = f"is stored through {transforms[0]}, which only torch's own reader undoes."
            raise ValueError(printable(f"{self.store} {problem}"))
        return index

    @contextlib.contextmanager
    def _reading_index(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            why = "" if isinstance(error, CorruptCheckpointError) else f" ({error})"
            name = str(ShardedLayout(self.store).commit_file())
            raise damaged(name, f"it does not describe a sharded checkpoint{why}") from error


def _parse(metadata: dict[str, Any]) -> _Index:
    index = _Index()
    paths = metadata.get("planner_data")
    paths = paths if isinstance(paths, dict) else {}
    sizes = {}
    for name, described in metadata["state_dict_metadata"].items():
        index.paths[name] = tuple(paths.get(name, [name]))
        if fields := described.state:
            dtype = getattr(torch, fields["properties"].state[0].name)
            index.tensors[name] = _numbers(fields["size"]), dtype
            for chunk in (each.state for each in fields["chunks"]):
                sizes[name, tuple(_numbers(chunk["offsets"]))] = _numbers(chunk["sizes"])
    for key, stored in metadata["storage_data"].items():
        name = key.state["fqn"]
        offsets = size = None
        if name in index.tensors:
            offsets = _numbers(key.state["offset"])
            size = sizes[name, tuple(offsets)]
            if not len(offsets) == len(size) == len(index.tensors[name][0]):
                raise ValueError(f"a chunk of {name} has the wrong number of dimensions")
        place = stored.state
        where = inside(place["relative_path"]), int(place["offset"]), int(place["length"])
        index.items.append(Item(name, offsets, size, *where))
    return index


def _numbers(size: Any) -> list[int]:
    return list(map(int, size.args[0] if isinstance(size, Call) else size))


def _nested(flat: dict[KeyPath, Any]) -> Any:
    """Undo torch's flattening, in which keys have become strings and only lists have numbers."""
    if () in flat:
        return flat[()]
    below: dict[Any, dict[KeyPath, Any]] = {}
    for (key, *rest), node in flat.items():
        below.setdefault(key, {})[tuple(rest)] = node
    nested = {key: _nested(each) for key, each in below.items()}
    is_list = nested and nested.keys() == set(range(len(nested)))
    return [nested[number] for number in range(len(nested))] if is_list else nested
