"""`Restoration`: the plans for all objects of a state."""

import collections
import logging
from collections.abc import Collection

from ckptio._base.errors import MismatchError, printable
from ckptio._base.trees import label, with_node
from ckptio._state.entries import Context, Handler, State, is_hidden
from ckptio._state.meta import materialize
from ckptio._state.optimizer_loading import loading_as_saved
from ckptio._state.plan import Plan, Saved, first_few
from ckptio._state.values.classes import Names
from ckptio._state.values.encoding import Encoder

_logger = logging.getLogger("ckptio")


class Restoration:
    """Checks on construction that `saved` is intact, and fits all objects but the `skipped`.

    Tensors on the meta device get memory if it `fills_meta`, and are refused otherwise.

    Attributes:
        file: What messages call the checkpoint.
        unused: The checkpoint's entries that nothing in the state takes.
        placeholders: The entries that were None, which the caller takes from the mapping.
        warnings: What the caller should be told at once.
        casts: The tensors that were saved in another dtype than they have now.
        hollow: The live tensors on the meta device that will get values.
        details: What does not fit, if that is allowed.
        is_empty: Whether nothing fits.

    Raises:
        MismatchError: Something does not fit, and `strict` is set.
    """

    def __init__(
        self,
        state: State,
        saved: Saved,
        skipped: Collection[Handler],
        *,
        strict: bool,
        trusts_file: bool,
        fills_meta: bool = False,
    ) -> None:
        self._state = state
        self._saved = saved
        self.file = saved.name
        self.placeholders = [name for name, value in state.mapping.items() if value is None]
        if not saved.notes:
            _take_apart_pickles(state, saved)
        names = Names(state.values.code.values(), trusts_file=trusts_file)
        context = Context(state, saved, strict, names)
        wanted = [each for each in state if each not in skipped and each.path not in saved.left_out]
        found = [each for each in wanted if is_hidden(each.name) or context.has(each.path)]
        plans = _plans_for(found, context)
        self._plans = plans
        self.casts = [f"{key} in {label(each.path)}" for each in plans for key in plans[each].casts]
        self.warnings = [each.warning for each in plans.values() if each.warning]
        covered = {path for each in plans.values() for path in each.stands_in_for}
        taken = covered | {saved.first_place(each.path) for each in state}
        taken |= {(name,) for name in saved.elsewhere}
        self.unused = [n for n in saved.entries if (n,) not in taken and not is_hidden(n)]
        missing = [each.name for each in wanted if each not in plans and each.path not in covered]
        self.hollow = list({id(t): t for each in plans.values() for t in each.hollow}.values())
        self._require_memory(fills_meta=fills_meta)
        self.details = self._report(missing, strict=strict)
        listed = (plan for each, plan in plans.items() if not is_hidden(each.name))
        self.is_empty = bool(self.details) and all(each.is_empty for each in listed)
        adopted = [tensor for each in plans.values() for tensor in each.adopted]
        for backlog in saved.backlogs:
            backlog.settle_all(adopted)
            backlog.check()

    def apply(self) -> None:
        """Load the objects in the state's order, and the random state last."""
        try:
            materialize(self.hollow)
            self._apply_plans()
        finally:
            # Drop all that no object has kept, or `finish` would read it.
            self._plans.clear()
            self._saved.entries.clear()
            self._saved.originals.clear()
            while self._saved.backlogs:
                self._saved.backlogs.pop().finish()

    def _apply_plans(self) -> None:
        state = self._state
        # If the parameters have a new dtype, their optimizer's state needs torch's cast to it.
        optimizers = () if self.casts else state.optimizers()
        with loading_as_saved(optimizers, self._saved.placement):
            for entry in state.random_state_last():
                try:
                    if entry in self._plans:
                        self._plans[entry].apply()
                except Exception:
                    problem = "%s failed to load from %s. The entries before it are loaded."
                    _logger.error(problem, label(entry.path), self.file)
                    raise

    def _require_memory(self, *, fills_meta: bool) -> None:
        filled = set(map(id, self.hollow)) if fills_meta else set()
        for handler, plan in self._plans.items():
            tensors = *plan.hollow, *handler.trained()
            if any(each.is_meta and id(each) not in filled for each in tensors):
                raise MismatchError(
                    printable(
                        f"{label(handler.path)} is on the meta device, where nothing can be "
                        "loaded. Nothing was changed. Call the model's to_empty first, or load "
                        "the model with ckptio.load_into."
                    )
                )

    def _report(self, missing: list[str], *, strict: bool) -> str:
        problems = [
            ("" if is_hidden(each.name) else f"{label(each.path)}: ")
            + f"{first_few(plan.mismatches)}."
            for each, plan in self._plans.items()
            if plan.mismatches
        ]
        problems[:0] = [f"{label(path)}: {text}." for path, text in self._saved.problems.items()]
        if missing:
            names = [name for name in self._saved.entries if not is_hidden(name)]
            problems.insert(0, f"It has no entry for {missing}; it has {names}.")
        if not problems:
            return ""
        details = " ".join(problems)
        if strict:
            advice = (
                f"Nothing was changed. {self._saved.advice}To load the parts that fit, pass "
                "strict=False."
            )
            message = f"{self.file} does not fit the state. {details} {advice}"
            raise MismatchError(printable(message))
        message = f"Parts of the state were not restored from {self.file}. {details}"
        self.warnings.append(printable(message))
        return details


def nothing_fits(restoration: Restoration) -> MismatchError:
    message = f"No part of {restoration.file} fits the state. {restoration.details}"
    return MismatchError(printable(f"{message} Nothing was changed."))


def _take_apart_pickles(state: State, saved: Saved) -> None:
    """Encode what a step without notes holds. Under `weights_only=False` that may be any object."""
    encoder = Encoder(state.values.is_part)
    values = {n: node for n, node in saved.entries.items() if (n,) in state.values.entry_paths}
    saved.entries |= encoder.encode_entries(values, {})
    for path, part in encoder.parts.items():
        saved.entries = with_node(saved.entries, path, part.state_dict())
    saved.notes = encoder.notes
    saved.originals = encoder.originals


def _plans_for(handlers: list[Handler], context: Context) -> dict[Handler, Plan]:
    by_kind = collections.defaultdict(list)
    for each in handlers:
        by_kind[type(each)].append(each)
    plans = {}
    for kind, entries in by_kind.items():
        plans.update(kind.plan_all(entries, context))
    return {each: plans[each] for each in handlers}
