"""Going on from the state of a bare torch scheduler, which is what Poutyne's own callbacks save."""

from collections.abc import Mapping
from typing import Any

from schedcb._groups import RATE
from schedcb._inspection import kind_of, load, without_bookkeeping
from schedcb._plain import differences, plain
from schedcb._resume import State, adopts, begin_late, check_groups, other_class
from schedcb._run import Run
from schedcb._torch_compat import LAST_RATES, walk_state

# What a plateau has learnt from its metric. In any other state, a replay reproduces the progress.
_PROGRESS = ("best", "cooldown_counter", "last_epoch", "num_bad_epochs")


def is_bare(state: Mapping[str, Any]) -> bool:
    return any("last_epoch" in each for each in walk_state(state))


def resume_bare(run: Run, saved: State) -> Run:
    """Replace a new run by one at the place of `saved`."""
    # The state does not name its class, so its keys have to.
    found, expected = _keys(saved), _keys(run.scheduler.state_dict())
    if found != expected:
        raise other_class(f"a scheduler with the keys {found}", kind_of(run.scheduler))
    rates = saved.get(LAST_RATES) or [group["lr"] for group in run.fresh]
    check_groups(len(rates), run.optimizer)

    position = next(each["last_epoch"] for each in walk_state(saved) if "last_epoch" in each)
    initial = next((each["base_lrs"] for each in walk_state(saved) if "base_lrs" in each), None)
    each = run.recipe.steps_per_epoch
    if run.recipe.interval == "step":
        steps, epochs = position, position // each if each else 0
    else:
        steps, epochs = run.recipe.steps_in(position), position
    # The replay sets what the state lacks, such as a cycled momentum.
    run = begin_late(run, steps, epochs, initial)
    run.position = position

    replayed = without_bookkeeping(plain(run.scheduler.state_dict()))
    changes = [each for each in differences(saved, replayed) if each[0] not in _PROGRESS]
    if adopts(changes, run.recipe.on_change):
        if run.recipe.monitor is None:
            return run
        kept = _PROGRESS if saved.get("mode") == replayed.get("mode") else ()
        saved = {key: saved[key] for key in kept if key in saved}
    load(run.scheduler, saved)
    run.binding.withdraw()
    for group, rate in zip(run.groups, rates, strict=True):
        RATE.put(group, rate)
    run.refresh()
    return run


def _keys(state: Mapping[str, Any]) -> list[list[str]]:
    members = walk_state(without_bookkeeping(state))
    return [sorted(key for key in each if not key.startswith("_")) for each in members]
