"""Data loaders: ours, other libraries', and torch's own, which has no state."""

import functools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ckptio._base.trees import KeyPath, label
from ckptio._loader import ResumableLoader, control
from ckptio._loader.prepared import prepared
from ckptio._state.entries import RUN, Context
from ckptio._state.foreign.loader import ForeignLoader
from ckptio._state.handlers.stateful import StatefulHandler
from ckptio._state.plan import Plan
from ckptio._state.rng import RNGState


class ResumableLoaderHandler(StatefulHandler):
    noun = "loader"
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

    def progress(self) -> object:
        return self.value.epoch, self.value.position


class ForeignLoaderHandler(StatefulHandler):
    """A DataLoader with a state, such as torchdata's, perhaps wrapped by accelerate or Fabric."""

    noun = "loader"

    def __init__(self, path: KeyPath, value: Any) -> None:
        super().__init__(path, value)
        if not StatefulHandler.matches(value):
            raise TypeError(
                f"{label(path)} is a DataLoader, which has no state to save. Wrap it in "
                "ckptio.ResumableLoader, and iterate over that."
            )
        self._loader = ForeignLoader(value)
        self._loader.record_orders()
        self.is_per_rank = prepared(value) is not None

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, DataLoader) or prepared(value) is not None

    def capture(self) -> Any:
        return self._loader.state()

    def plan(self, saved: Any, context: Context) -> Plan:
        restored = [generator for each in context.state for generator in each.generators()]
        if context.has((RUN,)):
            restored += self.loader_generators()
        rngs = [RNGState(*restored)]
        reason = self._loader.inexact_reason(saved, rngs)
        warning = f"{label(self.path)} won't resume exactly: {reason}" if reason else ""
        return Plan(functools.partial(self._loader.load, saved, rngs), warning=warning)

    def loader_generators(self) -> list[Any]:
        return self._loader.own_generators()

    def progress(self) -> object:
        return self._loader.has_pending_state()

    def peek(self) -> None:
        """Asking for its state would start its workers."""

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return []
