"""Any object with `state_dict` and `load_state_dict`."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._base.trees import CONTAINERS
from ckptio._loader.prepared import prepared
from ckptio._state.entries import Context, Handler
from ckptio._state.plan import Plan, refused
from ckptio._state.tensors import is_sharded, tensors_in

# How far to look for the optimizers inside an entry, such as a wrapper or a trainer object.
_SEARCH_DEPTH = 3
_SEARCH_WIDTH = 200


class StatefulHandler(Handler):
    @staticmethod
    def matches(value: object) -> bool:
        wrapper = prepared(value)
        owner = wrapper.inner if wrapper else value
        asked = type(owner) if isinstance(owner, Mapping) else owner  # A config may have any name.
        has_methods = hasattr(asked, "state_dict") and hasattr(asked, "load_state_dict")
        return has_methods and not isinstance(owner, type)

    def capture(self) -> Any:
        return self.value.state_dict()

    def plan(self, saved: Any, context: Context) -> Plan:
        try:
            self.check(saved if isinstance(saved, Mapping) else {})
        except ValueError as error:
            return refused(str(error).rstrip("."))
        load = functools.partial(self.value.load_state_dict, saved)
        return Plan(load, adopted=list(tensors_in(saved)))

    def is_divisible(self, node: Any) -> bool:
        return isinstance(node, dict) and any(map(is_sharded, node.values()))

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise `ValueError` if `saved` is known not to fit."""

    def optimizers(self) -> Iterator[torch.optim.Optimizer]:
        return _optimizers_in(self.value, _SEARCH_DEPTH)


class SchedulerHandler(StatefulHandler):
    noun = "scheduler"

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, torch.optim.lr_scheduler.LRScheduler)


class ScalerHandler(StatefulHandler):
    noun = "scaler"

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, torch.amp.GradScaler)


def _optimizers_in(value: Any, depth: int) -> Iterator[torch.optim.Optimizer]:
    if torch_compat.is_initialized_optimizer(value):
        yield value
        depth = min(depth, 1)  # It may hold another optimizer, but not inside its state.
    if depth and not isinstance(value, torch.Tensor | type):
        if not isinstance(value, CONTAINERS):
            value = getattr(value, "__dict__", ())
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(items, _SEARCH_WIDTH):
            yield from _optimizers_in(item, depth - 1)
