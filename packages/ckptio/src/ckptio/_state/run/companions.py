"""Record the schedulers and the scaler of a run's optimizers, and pair them with the live ones."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptio._base import torch_compat
from ckptio._base.trees import KeyPath, children
from ckptio._state.entries import Context
from ckptio._state.plan import Plan, refused
from ckptio._state.run.changes import Pair, plan_changes
from ckptio._state.run.data import data_in, options_of, overlaid
from ckptio._state.run.replays import move_late_scheduler, skip_replay
from ckptio._state.run.schedulers import Known, position_of, schedules_of, settings_of
from ckptio._state.run.tracking import Tracker


class Companions:
    """One optimizer, with its settings and its schedulers.

    Args:
        name: What messages call the optimizer.
        listed: The path of each object that the state lists, by its `id`.
    """

    def __init__(
        self, name: str, optimizer: Optimizer, tracker: Tracker, listed: Mapping[int, KeyPath]
    ) -> None:
        self._name = name
        self._optimizer = optimizer
        self._tracker = tracker
        self._listed = listed

    def capture(self) -> dict[str, Any]:
        self._tracker.settle(self._optimizer)
        return {
            "built": self._tracker.built,
            "groups": options_of(self._optimizer),
            "schedulers": list(map(self._record_of, self._in_order())),
        }

    def plan(
        self, record: dict[str, Any], context: Context, has_begun: Callable[[], bool]
    ) -> list[Plan]:
        if len(record["groups"]) != len(self._optimizer.param_groups):
            return []  # The optimizer's own plan reports that.
        left = list(record["schedulers"])
        plans = []
        pairs = []
        in_use = [each for each in self._in_order() if self._is_in_use(each.get())]
        for known in sorted(in_use, key=lambda each: id(each.get()) not in self._listed):
            scheduler = known.get()
            path = self._listed.get(id(scheduler))
            twin = _take_twin(left, known, path)
            if twin is None and path is None:
                plans.append(self._refusal(f"has a {known.kind}, and the saved one had none"))
            elif twin and twin["class"] != known.kind and twin["position"] is not None:
                plans.append(self._refusal(f"has a {known.kind} in place of a {twin['class']}"))
            elif twin and (twin["path"] or twin["state"] is not None):
                plans.append(self._plan_load(scheduler, path, twin, context, has_begun))
                pairs += [Pair(known, twin)] if isinstance(scheduler, LRScheduler) else []
        plans += [self._plan_unpaired(each, record) for each in left if each["state"] is not None]
        may_have_foreign = self._is_in_foreign_object(context)
        return [*plans, self._plan_changes(record, pairs, may_have_foreign=may_have_foreign)]

    def plan_changes_alone(self, record: dict[str, Any]) -> Plan:
        """Plan only what follows the loading, for listed schedulers that other code loads."""
        if len(record["groups"]) != len(self._optimizer.param_groups):
            return Plan(lambda: None)
        left = list(record["schedulers"])
        pairs = []
        for known in self._in_order():
            twin = _take_twin(left, known, self._listed.get(id(known.get())))
            if twin and twin["class"] == known.kind and isinstance(known.get(), LRScheduler):
                pairs.append(Pair(known, twin))
        return self._plan_changes(record, pairs, may_have_foreign=True)

    def _plan_changes(
        self, record: dict[str, Any], pairs: list[Pair], *, may_have_foreign: bool
    ) -> Plan:
        is_scheduled = any("initial_lr" in each for each in self._tracker.built["groups"])
        return plan_changes(
            self._name,
            self._optimizer,
            self._tracker,
            record,
            pairs,
            has_foreign_scheduler=may_have_foreign and is_scheduled and not pairs,
        )

    def _is_in_foreign_object(self, context: Context) -> bool:
        """Tell whether a listed object of no known kind holds it, as timm's schedulers do."""
        return any(
            getattr(each.value, "__dict__", {}).get("optimizer") is self._optimizer
            and self._optimizer in each.optimizers()
            for each in context.state
            if not each.noun
        )

    def _in_order(self) -> list[Known]:
        """Sort torch's by what they are, since a search finds them in any order."""
        known = self._tracker.schedulers
        return sorted(known, key=_identity) if len(known) > 1 else known

    def _is_in_use(self, scheduler: Any) -> bool:
        is_attached = any(scheduler is each for each in schedules_of(self._optimizer))
        return is_attached or isinstance(scheduler, LRScheduler)

    def _record_of(self, known: Known) -> dict[str, Any]:
        """One that the program has dropped is recorded too. A new run builds it, and drops it."""
        scheduler = known.get()
        path = self._listed.get(id(scheduler))
        is_stored = path is None and self._is_in_use(scheduler)
        return {
            "class": known.kind,
            "path": path,
            "state": _state_of(scheduler) if is_stored else None,
            "position": position_of(scheduler) if isinstance(scheduler, LRScheduler) else None,
            "settings": known.settings,
            "start": known.start,
            "is_late": known.is_late,
        }

    def _plan_load(
        self,
        scheduler: Any,
        path: KeyPath | None,
        twin: dict[str, Any],
        context: Context,
        has_begun: Callable[[], bool],
    ) -> Plan:
        if path is not None and context.has(path):
            return Plan(lambda: None)  # Its own handler loads it.
        state = context.saved_for(twin["path"]) if twin["path"] else twin["state"]

        def apply() -> None:
            if not isinstance(scheduler, LRScheduler):
                scheduler.load_state_dict(state)
                return
            scheduler.load_state_dict(overlaid(scheduler.state_dict(), state))
            if path is None and position_of(scheduler):
                skip_replay(scheduler, has_begun)

        return Plan(apply, stands_in_for=list(filter(None, [path, twin["path"]])))

    def _plan_unpaired(self, saved: dict[str, Any], record: dict[str, Any]) -> Plan:
        if saved["position"] == 0:
            return Plan(lambda: None)
        if saved["is_late"] and saved["position"]:
            move = functools.partial(move_late_scheduler, saved, record["groups"])
            return Plan(lambda: self._tracker.before_next_step.append(move))
        return self._refusal(f"had a {saved['class']}, and has none now")

    def _refusal(self, fact: str) -> Plan:
        return refused(
            f"{self._name} {fact}. Build the saved run's schedulers before the restore, and any "
            "new one after it"
        )


def capture_scaler(trackers: Sequence[Tracker], listed: Mapping[int, KeyPath]) -> Any:
    """Return the record of the scaler that steps the optimizers, unless the state lists it."""
    seen = _scalers(trackers, listed)
    sure = [each for each, steps in seen.items() if steps]
    if len(sure) > 1:
        raise ValueError(
            f"{len(sure)} GradScalers step the optimizers, and a restore could not tell them "
            "apart. Add them to the state."
        )
    # Steps may have gone by unseen, or all may have been skipped.
    likely = [
        each for each, steps in seen.items() if steps is None and torch_compat.has_scaled(each)
    ]
    found = sure or likely
    return {"state": found[0].state_dict(), "is_sure": bool(sure)} if len(found) == 1 else None


def plan_scaler(record: Any, trackers: Sequence[Tracker], context: Context) -> Plan:
    """Load the scaler that only one run lists, or neither."""
    state = context.state
    dropped = dropped_entry(context, "_growth_tracker")
    if not record and dropped is None:
        return Plan(lambda: None)
    saved = record["state"] if record else context.saved_for((dropped,))
    added = [each for each in state.with_noun("scaler") if not context.has(each.path)]
    seen = _scalers(trackers, {id(each.value): each.path for each in state})
    unused = [each for each in seen if not torch_compat.has_scaled(each)]
    found = (
        [each.value for each in added]
        or [each for each, steps in seen.items() if steps]
        or [each for each in unused if each.is_enabled()]
        or list(seen)
    )
    if len(found) == 1:
        paths = [each.path for each in added] + ([] if record else [(dropped,)])
        return Plan(functools.partial(found[0].load_state_dict, saved), stands_in_for=paths)
    if not (record and record["is_sure"]):
        return Plan(lambda: None)
    return refused(
        f"A GradScaler stepped the saved run, and this process has {len(found)}. Build it before "
        "the restore, and add it to the state"
    )


def dropped_entry(context: Context, *keys: str) -> str | None:
    """Name a saved entry that has these keys, and that the state no longer lists."""
    entries = context.saved.entries
    names = (name for name in entries if name not in context.state.mapping)
    return next((name for name in names if children(entries[name]).keys() >= set(keys)), None)


def _scalers(
    trackers: Sequence[Tracker], listed: Mapping[int, KeyPath]
) -> dict[torch.amp.GradScaler, bool | None]:
    """Return those that the state does not list, and whether each is known to step the run."""
    found: dict[torch.amp.GradScaler, bool | None] = {}
    for tracker in trackers:
        for scaler, steps in tracker.scalers.items():
            if id(scaler) not in listed and (steps or found.get(scaler) is None):
                found[scaler] = steps
    return found


def _state_of(scheduler: Any) -> Any:
    state = scheduler.state_dict()
    return data_in(state) if isinstance(scheduler, LRScheduler) else state


def _identity(known: Known) -> tuple[bool, str, str]:
    scheduler = known.get()
    if not isinstance(scheduler, LRScheduler):
        return known.is_late, "", ""
    return known.is_late, known.kind, repr(settings_of(scheduler, is_fresh=False))


def _take_twin(records: list[dict[str, Any]], known: Known, path: KeyPath | None) -> Any:
    by_path = [each for each in records if path and each["path"] == path]
    by_class = [each for each in records if each["class"] == known.kind]
    twin = next(iter(by_path or by_class), None)
    records[:] = [each for each in records if each is not twin]
    return twin
