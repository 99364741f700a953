"""Brings a changed schedule to the position of a saved one."""

import math
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb._groups import LR, DummyOptimizer, Group, Slot, write
from schedcb._inspection import load, load_keywords
from schedcb._natives import native_schedulers
from schedcb._plain import State, equal, from_plain, to_plain
from schedcb._run import Run
from schedcb._spec import SchedulerSpec


def replay(spec: SchedulerSpec, run: Run, saved: State, counts: State) -> None:
    """Step `run` to the saved position, or to the one in `counts`."""
    run.is_shared = run.is_shared or _is_set_by_torch_too(spec, run, saved)
    if run.is_shared:
        _check_same_past(spec, run, saved, counts)
    run.replay((saved | counts)["position"])
    if run.is_shared:  # The replay left out the other schedules' changes to the value.
        _carry_values_over(run, saved)
    run.rescale()


def keep_reductions(run: Run, saved: State) -> None:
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


def as_saved(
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


def set_counts(run: Run, saved: State) -> None:
    run.steps = saved["steps"]
    run.step_offset = saved["step_offset"]
    run.epochs = saved["epochs"]
    run.added_at = list(saved["joined"])
    run.is_shared = saved["is_shared"]
    if run.spec.monitor == saved["options"]["monitor"]:
        run.pending_metric = saved["pending_metric"]


def _is_set_by_torch_too(spec: SchedulerSpec, run: Run, saved: State) -> bool:
    """Tell whether one of torch's own schedulers has a part in the saved rate."""
    if spec.slot != LR or not native_schedulers(run.optimizer):
        return False
    alone = _replayed(_old_alone(spec, run, saved), saved)
    return not _are_close(alone, _rates_in(saved["groups"]))


def _check_same_past(spec: SchedulerSpec, run: Run, saved: State, counts: State) -> None:
    """Raise unless the changed schedule, on its own, arrives at the same values as the saved one.

    Only then is the saved value, in which other schedules have a part, right for it too. With a new
    base value, the saved one is scaled first, which an `eta_min` does not allow.
    """
    old = _old_alone(spec, run, saved)
    dummy = DummyOptimizer(run.initial_groups, run.binding.view.defaults)
    new = Run(replace(spec, slot=LR), dummy)
    carried = _scaled(_replayed(old, saved), run, saved)
    is_same = _are_close(carried, _replayed(new, saved | counts))
    # A function is not saved, so both replays have used the new one.
    if not is_same or any(old.samples.changes(saved["samples"])):
        raise ValueError(
            f"The changed {saved['kind']} would have set another {run.spec.slot} by now, and it "
            "can't be replayed without the other schedules that set it. Resume with the old "
            "schedule and base value, or start a new run from the weights. Schedules in one "
            "ChainedScheduler can be changed at any time."
        )


def _old_alone(spec: SchedulerSpec, run: Run, saved: State) -> Run:
    """Build the saved schedule at its start, on an optimizer of its own."""
    dummy = DummyOptimizer(saved["fresh"], run.binding.view.defaults)
    old = as_saved(replace(spec, slot=LR), dummy, saved, [])
    load(old.scheduler, saved["start"]["scheduler"])
    write(old.groups, saved["start"]["param_groups"], [LR])
    return old


def _replayed(run: Run, saved: State) -> list[float]:
    set_counts(run, saved)
    run.replay(saved["position"])
    return _rates_in(run.groups)


def _rates_in(groups: list[Group]) -> list[float]:
    return [float(group["lr"]) for group in groups]


def _are_close(first: list[float], second: list[float]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-15) for one, other in pairs)


def _carry_values_over(run: Run, saved: State) -> None:
    min_lrs = getattr(run.scheduler, "min_lrs", [0.0] * len(run.groups))
    values = _scaled([group["lr"] for group in saved["groups"]], run, saved)
    bases = _rates_in(run.initial_groups)
    for group, value, base, min_lr in zip(run.groups, values, bases, min_lrs, strict=False):
        LR.put(group, max(value, min(base, min_lr)))


def _scaled(values: list[Any], run: Run, saved: State) -> list[Any]:
    """If the optimizer's initial value has changed, scale the values to match."""
    scaled = list(values)
    bases = zip(_rates_in(saved["fresh"]), _rates_in(run.initial_groups), strict=False)
    for number, (was, now) in enumerate(bases):
        if was != now:
            scaled[number] = now * (float(values[number]) / was) if was else now
    return scaled
