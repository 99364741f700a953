"""`ZeroRedundancyOptimizer`. Each rank saves the state of its own parameters, and gathers none."""

from collections.abc import Iterator
from typing import Any

import torch

from ckptio._base import dist_compat
from ckptio._state import optimizer_keys
from ckptio._state.entries import Context, State
from ckptio._state.handlers.optimizers import OptimizerHandler
from ckptio._state.optimizer_loading import loading_as_saved
from ckptio._state.plan import Plan


class ZeroHandler(OptimizerHandler):
    @staticmethod
    def matches(value: object) -> bool:
        return dist_compat.is_plain_zero(value)

    @property
    def holder(self) -> Any:
        return self.value.optim

    def capture(self) -> Any:
        """A rank that saves alone needs the others' state, from `consolidate_state_dict`."""
        return self.value.state_dict() if self._is_alone() else self.peek()

    def peek(self) -> Any:
        own = self.holder.state_dict()
        pairs = zip(own["param_groups"], self.value.param_groups, strict=True)
        groups = [group | optimizer_keys.options_in(current) for group, current in pairs]
        return own | {"param_groups": groups}

    def numbered(self) -> list[torch.Tensor]:
        if self._is_alone():
            return self.trained()
        return optimizer_keys.parameters_of(self.holder)

    def optimizers(self) -> Iterator[torch.optim.Optimizer]:
        yield self.value

    def plan(self, saved: Any, context: Context) -> Plan:
        plan = super().plan(saved, context)

        def apply() -> None:
            for group, current in zip(*self._both_groups(), strict=True):
                group.update(optimizer_keys.options_in(current))
            with loading_as_saved([] if plan.casts else [self.holder], context.saved.placement):
                plan.apply()
            for group, current in zip(*self._both_groups(), strict=True):
                current.update(optimizer_keys.options_in(group))

        return plan._replace(apply=apply)

    def _choose(self, rows: optimizer_keys.Rows, state: State) -> optimizer_keys.Rows | None:
        """Take this rank's parameters, if the saved state has those of all ranks."""
        own_groups, groups = self._both_groups()
        if list(map(len, rows)) != [len(each["params"]) for each in groups]:
            return super()._choose(rows, state)
        rows = optimizer_keys.in_live_order(rows, self.value, state) or rows
        row_of = dict(zip(self.trained(), (row for group in rows for row in group), strict=True))
        return [[row_of[each] for each in group["params"]] for group in own_groups]

    def _both_groups(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        return self.holder.param_groups, self.value.param_groups

    def _is_alone(self) -> bool:
        return bool(self.company < self.value.world_size)
