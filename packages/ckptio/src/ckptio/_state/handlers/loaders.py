"""Data loaders: ours, other libraries', and torch's own, which has no state."""

import functools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ckptio._base.trees import KeyPath
from ckptio._loader import ResumableLoader, control
from ckptio._loader.prepared import prepared
from ckptio._state.entries import Context
from ckptio._state.foreign.loader import ForeignLoader
from ckptio._state.handlers.plain import PlainHandler
from ckptio._state.handlers.stateful import StatefulHandler
from ckptio._state.plan import Plan


class ResumableLoaderHandler(StatefulHandler):
    is_per_rank = True
    follows_rank_0 = True  # It divides the epoch anew.

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, ResumableLoader)

    def check(self, saved: Mapping[str, Any]) -> None:
        control.check_state(self.value, saved)

    def comparable(self) -> Any:
        saved = self.capture()
        return {"epoch": saved["epoch"], "position": saved["position"]}


class ForeignLoaderHandler(StatefulHandler):
    """A DataLoader with a state, such as torchdata's, perhaps wrapped by accelerate or Fabric."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        if not StatefulHandler.matches(value):
            raise TypeError(f"state[{name!r}] {BareLoaderHandler.refusal}")
        self._loader = ForeignLoader(value)
        self._loader.record_orders()
        self.is_per_rank = prepared(value) is not None

    @staticmethod
    def matches(value: object) -> bool:
        if prepared(value):
            return True
        return isinstance(value, DataLoader) and StatefulHandler.matches(value)

    def capture(self) -> Any:
        return self._loader.state()

    def plan(self, saved: Any, context: Context) -> Plan:
        rngs = [each.value for each in context.state if each.is_random_state]
        reason = self._loader.inexact_reason(saved, rngs)
        warning = f"state[{self.name!r}] won't resume exactly: {reason}" if reason else ""
        return Plan(functools.partial(self._loader.load, saved, rngs), warning=warning)

    def peek(self) -> None:
        """Asking for its state would start its workers."""

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return []


class BareLoaderHandler(PlainHandler):
    refusal = (
        "is a DataLoader, which has no state to save. Wrap it in ckptio.ResumableLoader, and "
        "iterate over that."
    )

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, DataLoader)
