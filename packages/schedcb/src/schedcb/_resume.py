"""Saves a run's state, and resumes from it: unchanged, or with a changed schedule."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from torch.optim import Optimizer

from schedcb._groups import LR, Group, Slot, hyperparameters, write
from schedcb._inspection import calls_functions, class_name_of, load, load_keywords, state_dict_of
from schedcb._lengths import RunLength
from schedcb._plain import differences, equal, from_plain, to_plain
from schedcb._run import OnChange, Run, SchedulerSpec, without_warmup

VERSION = 1
# These keys are stored in users' files. `state_of` shows what each one holds.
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
            "owned": [list(slot) for slot in run.scheduled_slots],
            "joined": run.added_at,
            "is_shared": run.is_shared,
            "steps": run.counted_steps(),
            "epochs": run.epochs,
            "position": run.position,
            "epoch_lengths": _epoch_lengths(run.spec.run_length),  # Not in 0.1.0's.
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
    named = "; ".join(f"{name} was {old!r}, now {new!r}" for name, old, new in changes)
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


def with_new_base(saved: State, spec: SchedulerSpec, groups: list[Group]) -> list[Group] | None:
    """Return these initial groups, if the user has given the optimizer another base value.

    An optimizer that was loaded before the schedule was attached has the saved value as its base.
    """
    if "kind" not in saved or saved["param"] != str(spec.slot):
        return None
    values = zip(saved["fresh"], groups, saved["shown"], strict=False)
    changes = [
        (f"the optimizer's {spec.slot}", old["lr"], new["lr"])
        for old, new, shown in values
        if not any(equal(new["lr"], each) for each in (old["lr"], shown))
        if "initial_lr" not in new
    ]
    is_new = should_adopt(dict.fromkeys(changes), spec.on_change)
    return groups if is_new else None


def resume(
    spec: SchedulerSpec,
    optimizer: Optimizer,
    saved: State,
    stale_slots: Iterable[Slot] = (),
    initial_groups: list[Group] | None = None,
) -> Run:
    """Resume from `saved`. If `initial_groups` is given, act as if the run had begun with them."""
    if saved["param"] != str(spec.slot):
        raise ValueError(
            f"The state is of a schedule for {saved['param']}, and this one is for {spec.slot}. "
            "Load each state into its own schedule."
        )
    check_groups(len(saved["groups"]), optimizer)
    stale_slots = [*(Slot(*slot) for slot in saved["owned"]), *stale_slots]
    # Build from the saved initial groups, so that only the user's changes show up as differences.
    run = Run(spec, optimizer, saved["fresh"], stale_slots)
    if class_name_of(run.scheduler) != saved["kind"]:
        raise wrong_class_error(saved["kind"], class_name_of(run.scheduler))
    stale_slots = list(dict.fromkeys(stale_slots + run.scheduled_slots))
    changes = _changes(saved, run)
    is_new = should_adopt(changes, spec.on_change)
    if spec.on_change == "adopt" and (moved := _in_units_of(spec, saved)):
        saved = saved | moved
        is_new = True
    if initial_groups is not None and _differ(saved["fresh"], initial_groups, stale_slots):
        run = Run(spec, optimizer, initial_groups, stale_slots)
        is_new = True
    elif changes and not is_new:
        run = Run(_saved_spec(saved, spec), optimizer, saved["fresh"], stale_slots)
        load_keywords(run.scheduler, saved["start"])
        run.initial_state = to_plain(saved["start"])
    run.steps = saved["steps"]
    run.epochs = saved["epochs"]
    run.added_at = list(saved["joined"])
    run.is_shared = saved["is_shared"]
    if is_new and changes and run.is_shared and spec.monitor is None:
        warnings.warn(
            f"Several schedules set {spec.slot}, and one can't be replayed without the others. "
            f"The new {saved['kind']} continues from the saved value. Put them in one "
            "ChainedScheduler to replay them all.",
            stacklevel=2,
        )
    if not is_new:
        _continue(run, saved, stale_slots)
    elif spec.monitor is None:
        _replay(run, saved)
    else:
        _keep_reductions(run, saved)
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
    return {"interval": spec.interval, "warmup": spec.warmup, "monitor": spec.monitor}


def _epoch_lengths(run: RunLength) -> list[str] | None:
    """List the steps in each epoch, as fractions. The last entry holds for all later epochs."""
    if run.steps_per_epoch is None or run.ends_by_steps:
        return None
    return [str(each) for each in (*run.first_epochs, run.steps_per_epoch)]


def _in_units_of(spec: SchedulerSpec, saved: State) -> State:
    """Return the counts that differ for a run which has had the new batch size and interval."""
    steps = saved["steps"]
    old = saved.get("epoch_lengths")
    if old and (_epoch_lengths(spec.run_length) or old) != old:
        before = RunLength(None, None, Fraction(old[-1]), tuple(map(int, old[:-1])))
        steps = spec.run_length.same_place(steps, before)
    position = saved["position"]
    if spec.monitor is None and (steps, spec.interval) != (
        saved["steps"],
        saved["options"]["interval"],
    ):
        position = steps if spec.interval == "step" else saved["epochs"]
    joined = [round(each * position / max(1, saved["position"])) for each in saved["joined"]]
    counts = {"steps": steps, "position": position, "joined": joined}
    return {key: value for key, value in counts.items() if value != saved[key]}


def _saved_spec(saved: State, spec: SchedulerSpec) -> SchedulerSpec:
    arguments = spec.arguments
    if saved["arguments"].keys() == arguments.keys():  # They differ if just one is from a factory.
        arguments = from_plain(saved["arguments"], arguments)
    return replace(spec, arguments=arguments, **saved["options"])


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
    write(run.groups, saved["groups"], slots_to_set)
    if run.is_warming_up or run.spec.slot != LR:
        run.binding.restore_effective_values(saved["shown"])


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
