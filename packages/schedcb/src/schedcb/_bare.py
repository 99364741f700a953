"""Resumes from a bare torch scheduler's `state_dict`, which is what Poutyne's callbacks save."""

from collections.abc import Mapping
from typing import Any

from schedcb._groups import LR
from schedcb._inspection import class_name_of, load, without_bookkeeping
from schedcb._plain import State, differences, to_plain
from schedcb._resume import check_groups, fast_forward, should_adopt, wrong_class_error
from schedcb._run import Run
from schedcb._torch_compat import LAST_LRS, walk_state

# The progress of `ReduceLROnPlateau`. For other schedulers, a replay reproduces the progress.
_PROGRESS = ("best", "cooldown_counter", "last_epoch", "num_bad_epochs")


def is_bare(state: Mapping[str, Any]) -> bool:
    return any("last_epoch" in each for each in walk_state(state))


def resume_bare(run: Run, saved: State) -> Run:
    """Return a run at the position of `saved`, in place of the newly built `run`."""
    # The state does not name its class, so compare its keys.
    found = _keys(saved)
    expected = _keys(run.scheduler.state_dict())
    if found != expected:
        raise wrong_class_error(f"a scheduler with the keys {found}", class_name_of(run.scheduler))
    rates = saved.get(LAST_LRS) or [group["lr"] for group in run.initial_groups]
    check_groups(len(rates), run.optimizer)

    position = next(each["last_epoch"] for each in walk_state(saved) if "last_epoch" in each)
    per_epoch = run.spec.run_length.steps_per_epoch
    if run.spec.interval == "step":
        steps = position
        epochs = position // per_epoch if per_epoch else 0
    else:
        steps = run.spec.steps_in(position)
        epochs = position
    # The replay sets what the state lacks, such as a cycled momentum.
    run = fast_forward(run, steps, epochs)
    run.position = position

    replayed = without_bookkeeping(to_plain(run.scheduler.state_dict()))
    changes = [each for each in differences(saved, replayed) if each[0] not in _PROGRESS]
    if should_adopt(changes, run.spec.on_change):
        if run.spec.monitor is None:
            return run
        kept = _PROGRESS if saved.get("mode") == replayed.get("mode") else ()
        saved = {key: saved[key] for key in kept if key in saved}
    load(run.scheduler, saved)
    run.binding.unapply()
    for group, rate in zip(run.groups, rates, strict=True):
        LR.put(group, rate)
    run.rescale()
    return run


def _keys(state: Mapping[str, Any]) -> list[list[str]]:
    members = walk_state(without_bookkeeping(state))
    return [sorted(key for key in each if not key.startswith("_")) for each in members]
