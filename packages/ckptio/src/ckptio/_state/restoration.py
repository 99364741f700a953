"""`Restoration`: the plans for all entries of a state."""

import collections
import logging
from collections.abc import Collection
from typing import Any

from ckptio._base.errors import MismatchError, printable
from ckptio._state.entries import Context, State
from ckptio._state.optimizer_loading import loading_as_saved
from ckptio._state.plan import Plan, Saved, first_few

_logger = logging.getLogger("ckptio")


class Restoration:
    """Checks on construction that `saved` is intact, and fits all entries but the `skipped`.

    Attributes:
        file: What messages call the checkpoint.
        saved_names: The checkpoint's entries.
        warnings: What the caller should be told at once.
        casts: The tensors that were saved in another dtype than they have now.
        replaced: After `apply`, the old value of each entry that the mapping no longer holds.

    Raises:
        MismatchError: Something does not fit, and `strict` is set.
    """

    def __init__(self, state: State, saved: Saved, skipped: Collection[str], *, strict: bool):
        self._state = state
        self._saved = saved
        self.file = saved.name
        self.saved_names = list(saved.entries)
        self.replaced: dict[str, Any] = {}
        wanted = [each.name for each in state.without(skipped)]
        found = [name for name in wanted if name in saved.entries]
        plans = _plans_for(found, Context(state, saved, strict))
        self._plans = plans
        self.casts = [f"{key} in state[{name!r}]" for name in plans for key in plans[name].casts]
        self.warnings = [each.warning for each in plans.values() if each.warning]
        self._report([name for name in wanted if name not in plans], strict=strict)
        for file in saved.mapped:
            file.check(
                adopted=(tensor for each in plans.values() for tensor in each.adopted),
                reread=(tensor for each in plans.values() for tensor in each.reread),
            )

    def apply(self) -> None:
        """Load the entries in the state's order, and the random state last."""
        try:
            self._apply_plans()
        finally:
            # Free all that no object has kept, or `detach` would copy it.
            self._plans.clear()
            self._saved.entries.clear()
            for file in self._saved.mapped:
                file.detach()

    def _apply_plans(self) -> None:
        state = self._state
        before = dict(state.mapping)
        # If the parameters have a new dtype, their optimizer's state needs torch's cast to it.
        optimizers = () if self.casts else state.optimizers()
        with loading_as_saved(optimizers, self._saved.placement):
            for entry in state.random_state_last():
                try:
                    if entry.name in self._plans:
                        self._plans[entry.name].apply()
                except Exception:
                    problem = "state[%r] failed to load from %s. The entries before it are loaded."
                    _logger.error(problem, entry.name, self.file)
                    raise
        self.replaced = {
            name: old for name, old in before.items() if state.mapping[name] is not old
        }

    def _report(self, missing: list[str], *, strict: bool) -> None:
        problems = [
            f"state[{name!r}]: {first_few(plan.mismatches)}."
            for name, plan in self._plans.items()
            if plan.mismatches
        ]
        if missing:
            problems.insert(0, f"It has no entry for {missing}; it has {self.saved_names}.")
        if not problems:
            return
        details = " ".join(problems)
        if strict:
            advice = "Nothing was changed. To load the parts that fit, pass strict=False."
            message = f"{self.file} does not fit the state. {details} {advice}"
            raise MismatchError(printable(message))
        message = f"Parts of the state were not restored from {self.file}. {details}"
        self.warnings.append(printable(message))


def _plans_for(names: list[str], context: Context) -> dict[str, Plan]:
    by_kind = collections.defaultdict(list)
    for name in names:
        entry = context.state[name]
        by_kind[type(entry)].append(entry)
    plans = {}
    for kind, entries in by_kind.items():
        plans.update(kind.plan_all(entries, context))
    return {name: plans[name] for name in names}
