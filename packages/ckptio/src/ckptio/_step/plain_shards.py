"""Write a framework's sharded state dicts as a folder that the framework itself reads back."""

from collections.abc import Collection
from typing import Any

import torch

from ckptio._base.ranks import Ranks
from ckptio._base.trees import KeyPath
from ckptio._state.entries import Handler, Role, State
from ckptio._state.values.encoding import Encoder
from ckptio._state.wrappers import unwrapped
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.layout import CapturedStep
from ckptio._step.sharded_layout import ShardedLayout


class _StateDict(Handler):
    """Its value is the names of the parameters. A reader gets rank 0's copy of all else."""

    fills_in_place = True

    def is_divisible(self, node: Any) -> bool:
        return isinstance(node, dict)

    def role_of(self, keys: KeyPath, tensor: torch.Tensor) -> Role:
        is_weight = any(unwrapped(key) in self.value for key in keys)
        return Role.WEIGHT if is_weight else Role.STATISTIC


def capture_shards(ranks: Ranks, contents: dict[str, Any], model: torch.nn.Module) -> CapturedStep:
    """All ranks call it. Nothing is copied."""
    names: Collection[str] = {unwrapped(name) for name, _ in model.named_parameters()}
    state = State({}, [_StateDict((key,), names) for key in contents], Encoder(lambda _: False))
    checkpointer = Checkpointer((), weights_only=False)
    return checkpointer.capture(ranks, state, contents, ShardedLayout)


def write_shards(ranks: Ranks, layout: ShardedLayout, step: CapturedStep) -> None:
    index = layout.write(step, ranks)
    ranks.first(layout.commit, step, index)


def verify_shards(ranks: Ranks, layout: ShardedLayout) -> None:
    """Each rank checks a share of the items. If one is damaged, all raise."""
    from ckptio._io.verify import verify_source

    def check() -> None:
        with layout.open() as (source, items):
            verify_source(source)
        layout.verify_items(items[ranks.rank :: ranks.size])

    ranks.together(check)
