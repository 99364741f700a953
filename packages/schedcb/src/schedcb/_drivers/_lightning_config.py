"""Reads the run's length from a Trainer, and applies a changed optimizer configuration."""

import math
from typing import Any

from torch.optim import Optimizer

from schedcb._base_values import move_base
from schedcb._core import BaseSchedule
from schedcb._drivers._lightning_others import callback_named
from schedcb._groups import LR, DummyOptimizer, Group, Slot, changed_slots, hyperparameters, write
from schedcb._lengths import DUMMY_RUN_LENGTH, RunLength
from schedcb._plain import State, to_plain
from schedcb._run import Run, runs_on


def run_length_of(trainer: Any, step_offset: int = 0) -> RunLength:
    """Return the length in the schedule's steps, which are `step_offset` ahead of the Trainer's."""
    *first, per_epoch = _epoch_lengths(trainer)
    # Weight averaging adds an epoch for the statistics of batch normalization.
    averaging = callback_named(trainer, "StochasticWeightAveraging")
    epochs = averaging.swa_end + 1 if averaging else trainer.max_epochs
    epochs = epochs if epochs and 0 < epochs < math.inf else None
    limit = max(1, trainer.max_steps + step_offset) if trainer.max_steps > 0 else None
    # `max_steps` counts the steps of all optimizers, and we can't know how many are this one's.
    if limit and len(trainer.optimizers) > 1:
        epochs_end_first = (
            epochs and per_epoch and epochs * per_epoch * len(trainer.optimizers) <= limit
        )
        return RunLength.of(None, epochs if epochs_end_first else None, per_epoch)
    # Either limit may be reached first, so the steps per epoch can't be derived from them.
    if limit and per_epoch is None:
        return RunLength(limit, epochs)
    return RunLength.of(limit, epochs, per_epoch, tuple(first))


def _epoch_lengths(trainer: Any) -> list[Any]:
    """List the steps in each epoch. The last entry holds for all later ones, and may be None."""
    batches = trainer.num_training_batches
    if batches == math.inf:
        return [None]
    factors = [trainer.accumulate_grad_batches]
    if varying := callback_named(trainer, "GradientAccumulationScheduler"):
        factors = [varying.get_accumulate_grad_batches(n) for n in range(max(varying.epochs) + 1)]
    return [math.ceil(batches / factor) for factor in factors]


def keys_set_by(schedule: BaseSchedule, optimizer: Optimizer) -> list[str]:
    """Return the keys of the optimizer's groups that the schedule will set, before it is built."""
    slot = Slot.of(schedule.param)
    if slot != LR:
        return [slot.key]
    # Asking the Trainer for the real length would start its loader before it is restored.
    groups = hyperparameters(optimizer.param_groups)
    try:
        run = Run(
            schedule._scheduler_spec(DUMMY_RUN_LENGTH), DummyOptimizer(groups, optimizer.defaults)
        )
    except Exception:
        # A factory may need the real optimizer. A real error is raised again when training starts.
        return [slot.key]
    return list(dict.fromkeys(each.key for each in run.scheduled_slots if each.key in groups[0]))


def reconfigured_groups(
    state: State, slot: Slot, old: list[Group], new: list[Group]
) -> list[Group]:
    """Return the saved initial groups as if the optimizer's had been `new` instead of `old`."""
    groups: list[Group] = to_plain(state["fresh"])
    for group, was, now in zip(groups, old, new, strict=False):
        changed = changed_slots(was, now)
        if slot == LR:
            write([group], [now], [each for each in changed if each != LR])
        if slot in changed:
            move_base(group, slot.get(was), slot.get(now))
    return groups


def reconfigure_tuple_elements(run: Run, old: list[Group], new: list[Group]) -> None:
    """Apply changes to the unscheduled elements of a tuple, such as `betas[1]` beside `betas[0]`.

    The caller of `adopt_config` leaves the whole key alone, so nothing else would set them.
    """
    keys = {slot.key for slot in run.optimizer_slots}
    scheduled = {slot for each in runs_on(run.optimizer) for slot in each.optimizer_slots}
    for group, was, now in zip(run.optimizer.param_groups, old, new, strict=False):
        changed = [slot for slot in changed_slots(was, now) if slot.key in keys]
        write([group], [now], set(changed) - scheduled)
