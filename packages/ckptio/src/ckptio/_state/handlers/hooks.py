"""The state of one of torch's communication hooks for DDP, such as PowerSGD's."""

import functools
from typing import Any

from ckptio._state.ddp import hook_states
from ckptio._state.entries import Context, Handler
from ckptio._state.plan import Plan, describe, refused


class HookStateHandler(Handler):
    is_per_rank = True

    @staticmethod
    def matches(value: object) -> bool:
        return hook_states.is_one(value)

    def capture(self) -> Any:
        return hook_states.progress_of(self.value)

    def plan(self, saved: Any, context: Context) -> Plan:
        if hook_states.is_one(saved):  # 0.2.0 has pickled the object.
            saved = hook_states.progress_of(saved)
        if not (isinstance(saved, dict) and saved.keys() == self.capture().keys()):
            return refused(f"{describe(saved)} was saved, which is not this hook's state")
        return Plan(functools.partial(hook_states.set_progress, self.value, saved))
