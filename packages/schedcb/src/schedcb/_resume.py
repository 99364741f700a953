"""Saves a run's state, and resumes from it: unchanged, or with a changed schedule."""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb._base_values import move_base, record_from
from schedcb._groups import LR, DummyOptimizer, Group, Slot, hyperparameters, write
from schedcb._inspection import calls_functions, class_name_of, load, load_keywords, state_dict_of
from schedcb._plain import differences, equal, from_plain, to_plain
from schedcb._position import converted_counts, epoch_lengths
from schedcb._run import Run, without_warmup
from schedcb._spec import OnChange, SchedulerSpec

VERSION = 2
# Every version has these keys in users' files. `state_of` shows what each one holds.
KEYS = {"kind", "param", "options", "arguments", "fresh", "start", "owned", "joined", "is_shared"}
KEYS |= {"steps", "epochs", "position", "scheduler", "groups", "shown"}
Change = tuple[str, Any, Any]
State = dict[str, Any]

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
        run = _as_saved(spec, optimizer, saved, stale_slots)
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
    _set_counts(run, saved | counts)
    if not is_new:
        _continue(run, saved, stale_slots)
    elif spec.monitor is None:
        if run.is_shared and (changes or counts):
            _check_same_past(spec, run, saved, counts)
        _replay(run, saved | counts)
    else:
        _keep_reductions(run, saved | counts)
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


def _as_saved(
    spec: SchedulerSpec, optimizer: Optimizer, saved: State, stale_slots: list[Slot]
) -> Run:
    """Build the saved schedule in place of the changed one."""
    arguments = spec.arguments
    if saved["arguments"].keys() == arguments.keys():  # They differ if just one is from a factory.
        arguments = from_plain(saved["arguments"], arguments)
    spec = replace(spec, arguments=arguments, **saved["options"])
    run = Run(spec, optimizer, saved["fresh"], stale_slots)
    load_keywords(run.scheduler, saved["start"])
    run.initial_state = to_plain(saved["start"])
    return run


def _set_counts(run: Run, saved: State) -> None:
    run.steps = saved["steps"]
    run.step_offset = saved["step_offset"]
    run.epochs = saved["epochs"]
    run.added_at = list(saved["joined"])
    run.is_shared = saved["is_shared"]
    if run.spec.monitor == saved["options"]["monitor"]:
        run.pending_metric = saved["pending_metric"]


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


def _check_same_past(spec: SchedulerSpec, run: Run, saved: State, counts: State) -> None:
    """Raise unless the changed schedule, on its own, arrives at the same values as the saved one.

    Only then is the saved value, in which other schedules have a part, right for it too.
    """
    spec = replace(spec, slot=LR)
    defaults = run.binding.view.defaults
    old = _as_saved(spec, DummyOptimizer(saved["fresh"], defaults), saved, [])
    load(old.scheduler, saved["start"]["scheduler"])
    write(old.groups, saved["start"]["param_groups"], [LR])
    new = Run(spec, DummyOptimizer(saved["fresh"], defaults))
    pairs = zip(_replayed(old, saved), _replayed(new, saved | counts), strict=True)
    is_same = all(math.isclose(was, now, rel_tol=1e-6, abs_tol=1e-15) for was, now in pairs)
    # A function is not saved, so both replays have used the new one.
    if not is_same or any(old.samples.changes(saved["samples"])):
        raise ValueError(
            f"The changed {saved['kind']} would have set another {run.spec.slot} by now, and it "
            "can't be replayed without the other schedules that set it. Resume with the old "
            "schedule, or start a new run from the weights. Schedules in one ChainedScheduler can "
            "be changed at any time."
        )


def _replayed(run: Run, saved: State) -> list[float]:
    _set_counts(run, saved)
    run.replay(saved["position"])
    return [float(group["lr"]) for group in run.groups]


def _replay(run: Run, saved: State) -> None:
    run.replay(saved["position"])
    if run.is_shared:  # The replay left out the other schedules' changes to the value.
        _carry_values_over(run, saved)
    run.rescale()


def _keep_reductions(run: Run, saved: State) -> None:
    """Carry over the progress of a scheduler that monitors a metric, as it can't be replayed."""
    run.position = saved["position"]
    old = saved["start"]["scheduler"]
    new = run.initial_state["scheduler"]
    if run.spec.monitor == saved["options"]["monitor"]:
        # An entry with the same initial value in both is progress or an unchanged argument.
        unchanged = [key for key in new if key in old and equal(old[key], new[key])]
        load(run.scheduler, {key: saved["scheduler"][key] for key in unchanged})
    _carry_values_over(run, saved)
    run.rescale()


def _carry_values_over(run: Run, saved: State) -> None:
    """Set the saved values. If the optimizer's initial value has changed, scale them to match."""
    min_lrs = getattr(run.scheduler, "min_lrs", [0.0] * len(run.groups))
    for number, group in enumerate(run.groups):
        value = saved["groups"][number]["lr"]
        was = float(saved["fresh"][number]["lr"])
        now = float(run.initial_groups[number]["lr"])
        if was != now:
            value = now * (float(value) / was) if was else now
        LR.put(group, max(value, min(now, min_lrs[number])))
