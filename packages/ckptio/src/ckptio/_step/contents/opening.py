"""Open any checkpoint as one tree, whatever files it is in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

from ckptio._step.contents import shards
from ckptio._step.contents.files import Contents, contents_of
from ckptio._step.contents.foreign_shards import ForeignShards
from ckptio._step.contents.weight_index import WeightIndex
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import StateLayout
from ckptio._step.sharded_layout import ShardedLayout

Checkpoint: TypeAlias = StateLayout | ForeignShards | WeightIndex


@contextlib.contextmanager
def open_contents(checkpoint: Checkpoint) -> Iterator[Contents]:
    with contextlib.ExitStack() as stack:
        if not isinstance(checkpoint, StateLayout):
            yield stack.enter_context(checkpoint.open_contents())
            return
        if isinstance(checkpoint, ShardedLayout):
            own = stack.enter_context(shards.open_contents(checkpoint))
        else:
            own = stack.enter_context(contents_of(stack.enter_context(checkpoint.open())[0]))
        if frozen := own.archive and FrozenIndex.read(own.archive):
            with frozen.beside(checkpoint) as file:
                shared = stack.enter_context(open_contents(file))
            frozen.merge(own.tree, shared.tree, shared.name)
            own = dataclasses.replace(own, storages=own.storages | shared.storages)
        yield own
