"""What a schedule needs to know of a Trainer: the run's size, and the optimizer's configuration."""

import math
from typing import Any

from torch.optim import Optimizer

from schedcb._groups import RATE, Group, Slot, StandIn, changed_slots, hyperparameters, write
from schedcb._lengths import TRIAL_EXTENT, Extent
from schedcb._plain import plain
from schedcb._resume import State
from schedcb._run import Run, runs_on
from schedcb._schedule import Schedule


def extent_of(trainer: Any) -> Extent:
    batches = trainer.num_training_batches
    each = math.ceil(batches / trainer.accumulate_grad_batches) if batches < math.inf else None
    epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
    limit = trainer.max_steps if trainer.max_steps > 0 else None
    if limit and len(trainer.optimizers) > 1:  # It counts them all, in shares that we can't know.
        is_out_of_reach = epochs and each and epochs * each * len(trainer.optimizers) <= limit
        return Extent.of(None, epochs if is_out_of_reach else None, each)
    if limit and each is None:  # Either limit may come first, so they give no epoch's size.
        return Extent(limit, epochs)
    return Extent.of(limit, epochs, each)


def keys_set_by(schedule: Schedule, optimizer: Optimizer) -> list[str]:
    """Return the keys of the optimizer's groups that the schedule will set, before it is built."""
    slot = Slot.of(schedule.param)
    if slot != RATE:
        return [slot.key]
    # Asking the Trainer for the real length would start its loader before that is restored.
    groups = hyperparameters(optimizer.param_groups)
    try:
        run = Run(schedule._recipe(TRIAL_EXTENT), StandIn(groups, optimizer.defaults))
    except Exception:  # A factory may need the real thing. A true fault shows when that is built.
        return [slot.key]
    return list(dict.fromkeys(each.key for each in run.owned if each.key in groups[0]))


def reconfigured(state: State, slot: Slot, old: list[Group], new: list[Group]) -> list[Group]:
    """Return a run's first groups as they would be had the optimizer been made as `new`."""
    groups: list[Group] = plain(state["fresh"])
    for group, was, now in zip(groups, old, new, strict=False):
        changed, first = changed_slots(was, now), plain(group["lr"])
        if slot == RATE:
            write([group], [now], changed)
        if slot in changed:
            group["lr"] = slot.get(now)
            if state["is_shared"] and slot.get(was):  # Another schedule may have scaled it first.
                group["lr"] = group["lr"] * (first / slot.get(was))
            if "initial_lr" in group:
                group["initial_lr"] = plain(slot.get(now))
    return groups


def reconfigure_siblings(run: Run, old: list[Group], new: list[Group]) -> None:
    """Apply a change to the rest of a tuple such as "betas", whose key a schedule has claimed."""
    keys = {slot.key for slot in _real_slots(run)}
    scheduled = {slot for each in runs_on(run.optimizer) for slot in _real_slots(each)}
    for group, was, now in zip(run.optimizer.param_groups, old, new, strict=False):
        changed = [slot for slot in changed_slots(was, now) if slot.key in keys]
        write([group], [now], set(changed) - scheduled)


def _real_slots(run: Run) -> list[Slot]:
    return run.owned if run.recipe.slot == RATE else [run.recipe.slot]
