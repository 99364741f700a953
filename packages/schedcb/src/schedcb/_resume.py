"""Saves a run's state, and resumes from it: unchanged, or with a changed schedule."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from schedcb._adoption import as_saved, keep_reductions, replay, set_counts
from schedcb._base_values import move_base, record_from
from schedcb._groups import LR, Group, Slot, hyperparameters, write
from schedcb._inspection import calls_functions, class_name_of, load, state_dict_of
from schedcb._plain import State, differences, equal, to_plain
from schedcb._position import converted_counts, epoch_lengths
from schedcb._run import Run, without_warmup
from schedcb._spec import OnChange, SchedulerSpec

VERSION = 2
# Every version has these keys in users' files. `state_of` shows what each one holds.
KEYS = {"kind", "param", "options", "arguments", "fresh", "start", "owned", "joined", "is_shared"}
KEYS |= {"steps", "epochs", "position", "scheduler", "groups", "shown"}
Change = tuple[str, Any, Any]

_logger = logging.getLogger("schedcb")


def state_of(run: Run) -> State:
    run.add_new_groups()
    with without_warmup(run.optimizer, run.spec.slot, skip=run):
        groups = hyperparameters(run.groups)
        for group, value in zip(groups, run.binding.unscaled(), strict=True):
            group["lr"] = value
        state = {
            "version": VERSION,
            "kind": class_name_of(run.scheduler),
            "param": str(run.spec.slot),
            "options": _options(run.spec),
            "arguments": run.spec.arguments,
            "fresh": run.initial_groups,  # The groups before the scheduler was built.
            "start": run.initial_state,  # The scheduler just after it was built.
            "base": run.base,
            "samples": run.samples.values,
            "owned": [list(slot) for slot in run.scheduled_slots],
            "joined": run.added_at,
            "is_shared": run.is_shared,
            "steps": run.counted_steps(),
            "step_offset": run.step_offset,
            "epochs": run.epochs,
            "position": run.position,
            "epoch_lengths": epoch_lengths(run.spec.run_length),
            "batches_per_step": run.spec.batches_per_step,
            "pending_metric": run.pending_metric,
            "scheduler": state_dict_of(run.scheduler),
            "groups": groups,
            "shown": run.binding.effective_values(),
        }
        return dict(to_plain(state))


def check_version(state: Mapping[str, Any], known: int = VERSION) -> None:
    if state["version"] > known:
        raise ValueError(
            f"The schedule's state has version {state['version']}, and this schedcb reads up to "
            f"version {known}. Upgrade schedcb."
        )


def wrong_class_error(saved: str, kind: str) -> ValueError:
    return ValueError(
        f"The state is of {saved}, and this schedule is {kind}. Load it into the same class, or "
        "start the new schedule without it."
    )


def check_groups(saved: int, optimizer: Optimizer) -> None:
    if saved != len(optimizer.param_groups):
        raise ValueError(
            f"The schedule's state is for {saved} param groups, and the optimizer has "
            f"{len(optimizer.param_groups)}. Give the optimizer the same groups before you resume."
        )


def should_adopt(changes: Iterable[Change], on_change: OnChange) -> bool:
    """Warn or raise as `on_change` says. Return whether the new schedule replaces the saved one."""
    texts = [f"{name} was {old!r}, now {new!r}" for name, old, new in changes]
    named = "; ".join(dict.fromkeys(texts))
    if not named:
        return False
    fact = f"The schedule has changed since its state was saved: {named}."
    advice = "Pass on_change='adopt' to switch to the new schedule at the saved position."
    if on_change == "error":
        raise ValueError(f"{fact} {advice}")
    if on_change == "warn":
        warnings.warn(f"{fact} The saved schedule is kept. {advice}", stacklevel=2)
    else:
        _logger.warning("%s The run goes on with the new one.", fact)
    return on_change == "adopt"


def resume(
    spec: SchedulerSpec,
    optimizer: Optimizer,
    saved: State,
    stale_slots: Iterable[Slot] = (),
    initial_groups: list[Group] | None = None,
) -> Run:
    """Resume from `saved`. If `initial_groups` is given, act as if the run had begun with them."""
    saved = _upgraded(saved)
    # Build from the saved initial groups, so that only the user's changes show up as differences.
    run, stale_slots = _rebuilt(spec, optimizer, saved, stale_slots)
    base = run.base
    changes = _changes(saved, run)
    base_changes: list[Change] = []
    if initial_groups is None:
        base = spec.base.merged_into(saved) if spec.base else saved["base"]
        initial_groups, base_changes = _rebased(saved, base)
    is_new = should_adopt(changes + base_changes, spec.on_change)
    if (changes or base_changes) and not is_new:
        run = as_saved(spec, optimizer, saved, stale_slots)
        base = saved["base"]
    elif _differ(saved["fresh"], initial_groups, stale_slots):
        run = Run(spec, optimizer, initial_groups, stale_slots)
        is_new = True
    counts = converted_counts(saved, spec) if spec.on_change == "adopt" else {}
    if counts:
        is_new = True
    if not is_new:
        changes = list(run.samples.changes(saved["samples"]))
        # A function is not saved, so "warn" could not keep the old one.
        is_new = should_adopt(changes, "error" if spec.on_change == "warn" else spec.on_change)
    run.base = base
    set_counts(run, saved | counts)
    if not is_new:
        _continue(run, saved, stale_slots)
    elif spec.monitor is None:
        replay(spec, run, saved, counts)
    else:
        keep_reductions(run, saved | counts)
    return run


def fast_forward(run: Run, steps: int, epochs: int, initial: list[Any] | None = None) -> Run:
    """Return a run that has reached `steps` and `epochs`, in place of the newly built `run`."""
    spec = run.spec
    # A plateau scheduler can't be replayed, and one built with `last_epoch=` is already in place.
    if spec.monitor is None and getattr(run.scheduler, "last_epoch", 0) <= 0:
        initial_groups = to_plain(run.initial_groups)
        for number, group in enumerate(initial_groups):
            value = group.pop("initial_lr", group["lr"])
            group["lr"] = initial[number] if initial and number < len(initial) else value
        run = Run(spec, run.optimizer, initial_groups, run.scheduled_slots)
        run.replay(steps if spec.interval == "step" else epochs)
    run.steps = steps
    run.epochs = epochs
    run.rescale()
    return run


def _options(spec: SchedulerSpec) -> dict[str, Any]:
    names = "interval", "warmup", "monitor", "tokens_per_step"
    return {name: getattr(spec, name) for name in names}


def _upgraded(saved: State) -> State:
    """Add the keys that a state of version 1 lacks."""
    base = [None if "initial_lr" in group else group["lr"] for group in saved["fresh"]]
    added = {
        "base": record_from(base),
        "samples": [],
        "step_offset": 0,
        "epoch_lengths": None,
        "pending_metric": None,
    }
    return added | saved


def _rebuilt(
    spec: SchedulerSpec, optimizer: Optimizer, saved: State, stale_slots: Iterable[Slot]
) -> tuple[Run, list[Slot]]:
    """Check that the state fits. Return a run at its start, and all slots that either one sets."""
    if saved["param"] != str(spec.slot):
        raise ValueError(
            f"The state is of a schedule for {saved['param']}, and this one is for {spec.slot}. "
            "Load each state into its own schedule."
        )
    check_groups(len(saved["groups"]), optimizer)
    stale_slots = [*(Slot(*slot) for slot in saved["owned"]), *stale_slots]
    run = Run(spec, optimizer, saved["fresh"], stale_slots)
    if class_name_of(run.scheduler) != saved["kind"]:
        raise wrong_class_error(saved["kind"], class_name_of(run.scheduler))
    return run, list(dict.fromkeys(stale_slots + run.scheduled_slots))


def _rebased(saved: State, base: dict[str, Any]) -> tuple[list[Group], list[Change]]:
    """Return the initial groups of a run that has begun with `base`, and how they differ."""
    groups = to_plain(saved["fresh"])
    changes: list[Change] = []
    for group, old, new in zip(groups, saved["base"]["values"], base["values"], strict=False):
        if not equal(old, new):
            move_base(group, old, new)
            changes += differences(old, new, f"the optimizer's {saved['param']}")
    return groups, changes


def _changes(saved: State, run: Run) -> list[Change]:
    arguments = [
        (name, old, new)
        for name, old, new in differences(saved["arguments"], to_plain(run.spec.arguments))
        # A factory gets the length even if it ignores it, so a new length alone is no change. If
        # the length is used, the scheduler's state differs, unless a function captured the length.
        if name.rpartition(".")[2] != "length" or (old and new and calls_functions(run.scheduler))
    ]
    options = differences(saved["options"], _options(run.spec))
    return [*(arguments or differences(saved["start"], run.initial_state)), *options]


def _differ(old: list[Group], new: list[Group], compared: list[Slot]) -> bool:
    return any(
        not equal(slot.get(first), slot.get(second))
        for first, second in zip(old, new, strict=True)
        for slot in compared
        if slot.key in first and slot.key in second
    )


def _continue(run: Run, saved: State, slots_to_set: list[Slot]) -> None:
    run.position = saved["position"]
    load(run.scheduler, saved["scheduler"])
    run.samples.load(saved["samples"])
    write(run.groups, saved["groups"], slots_to_set)
    if run.is_warming_up or run.spec.slot != LR:
        run.binding.restore_effective_values(saved["shown"])
