"""`Restoration`: the plans for all entries of a state."""

import contextlib
import copy
import functools
import logging
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, cast

import torch

from ckptio._base.errors import MismatchError, printable
from ckptio._format.zip.mapped import MappedRecords
from ckptio._loader import ResumableLoader
from ckptio._loader.prepared import prepared
from ckptio._training import live_state, prepared_loader, stateful_loader
from ckptio._training.reading import Saved
from ckptio._training.restore import optimizers
from ckptio._training.restore.modules import plan_module
from ckptio._training.restore.plain import plan_plain_values, plan_tensor
from ckptio._training.restore.plan import Plan, Redirect, first_few, refused
from ckptio._training.rng import RNGState

_logger = logging.getLogger("ckptio")


class Restoration:
    """Checks on construction that `saved` is intact, and fits the entries `names` of `state`.

    Attributes:
        file: What messages call the checkpoint.
        saved_names: The checkpoint's entries.
        warnings: What the caller should be told at once.
        casts: The tensors that were saved in another dtype than they have now.
        replaced: After `apply`, the old value of each entry that the mapping no longer holds.

    Raises:
        MismatchError: Something does not fit, and `strict` is set.
    """

    def __init__(
        self, state: Mapping[str, Any], names: list[str], saved: Saved, *, strict: bool
    ) -> None:
        self._state, self._saved, self._strict = state, saved, strict
        self.file, self.saved_names = saved.name, list(saved.entries)
        self._redirect: Redirect = functools.partial(_redirect, saved.mapped)
        self.warnings: list[str] = []
        self.replaced: dict[str, Any] = {}
        found = [name for name in names if name in saved.entries]
        plain = {name: saved.entries[name] for name in found if live_state.is_plain(state[name])}
        if plain and not isinstance(state, MutableMapping):
            name = next(iter(plain))
            raise TypeError(f"state[{name!r}] is a plain value, so the state must be a dict.")
        self._plans = plan_plain_values(
            cast(MutableMapping[str, Any], state), plain, self._redirect
        )
        self._plans |= {name: self._plan(name) for name in found if name not in plain}
        self.casts = [f"{key} in state[{n!r}]" for n, p in self._plans.items() for key in p.casts]
        self._report([name for name in names if name not in saved.entries])
        plans = self._plans.values()
        for each in saved.mapped:
            each.check((t for p in plans for t in p.kept), (t for p in plans for t in p.later))

    def apply(self) -> None:
        """Load the entries in the state's order, and the random state last."""
        mapped = self._saved.mapped
        try:
            self._apply_plans()
        finally:
            del self._plans, self._saved  # Free all that no object has kept.
            for each in mapped:
                each.detach()

    def _apply_plans(self) -> None:
        state, before = self._state, dict(self._state)
        # If the parameters have a new dtype, their optimizer's state needs torch's cast to it.
        with contextlib.nullcontext() if self.casts else optimizers.keeping_saved_dtypes(state):
            for name in filter(self._plans.__contains__, live_state.random_state_last(state)):
                try:
                    self._plans[name].apply()
                except Exception:
                    problem = "state[%r] failed to load from %s. The entries before it are loaded."
                    _logger.error(problem, name, self.file)
                    raise
        self.replaced = {name: old for name, old in before.items() if state[name] is not old}

    def _plan(self, name: str) -> Plan:
        target, saved = self._state[name], self._saved.entries[name]
        if isinstance(target, torch.Tensor):
            return plan_tensor(target, saved, self._redirect)
        if isinstance(target, torch.nn.Module):
            return plan_module(target, saved, self._redirect)
        if isinstance(target, torch.optim.Optimizer):
            return self._plan_optimizer(name)
        if live_state.is_loader(target):
            rngs = [each for each in self._state.values() if isinstance(each, RNGState)]
            kind: Any = prepared_loader if (wrapped := prepared(target)) else stateful_loader
            if reason := kind.inexact_reason(wrapped or target, saved, rngs):
                self.warnings.append(f"state[{name!r}] won't resume exactly: {reason}")
            return Plan(functools.partial(kind.load, wrapped or target, saved, rngs))
        if isinstance(target, RNGState | ResumableLoader):
            try:
                target._check(saved if isinstance(saved, Mapping) else {})
            except ValueError as error:
                return refused(str(error).rstrip("."))
        return Plan(functools.partial(target.load_state_dict, saved))

    def _plan_optimizer(self, name: str) -> Plan:
        entries = self._saved.entries
        saved, others = entries[name], [entries.get(each) for each in self._state if each != name]
        # An optimizer adopts the tensors that it is given, and then changes them in place.
        if live_state.storages_in(saved) & live_state.storages_in(others):
            with torch.inference_mode(False):
                saved = copy.deepcopy(saved)
        by_name = optimizers.named_parameters(self._state)
        recorded = self._saved.parameters.get(str(name))
        return optimizers.plan_optimizer(
            self._state[name], saved, recorded, by_name, strict=self._strict
        )

    def _report(self, missing: list[str]) -> None:
        problems = [
            f"state[{name!r}]: {first_few(plan.mismatches)}."
            for name, plan in self._plans.items()
            if plan.mismatches
        ]
        if missing:
            problems.insert(0, f"It has no entry for {missing}; it has {self.saved_names}.")
        if not problems:
            return
        file, details = self.file, " ".join(problems)
        if self._strict:
            advice = "Nothing was changed. To load the parts that fit, pass strict=False."
            raise MismatchError(printable(f"{file} does not fit the state. {details} {advice}"))
        self.warnings.append(
            printable(f"Parts of the state were not restored from {file}. {details}")
        )


def _redirect(
    files: Sequence[MappedRecords], pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> list[torch.Tensor]:
    live, sources = [each for each, _ in pairs], [each for _, each in pairs]
    for file in files:
        sources = file.redirect(list(zip(live, sources, strict=True)))
    return sources
