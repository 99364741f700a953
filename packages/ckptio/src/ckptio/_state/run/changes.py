"""Let the settings that the user has changed between two runs take effect.

A value has three versions: as the old run built it, as the new run has, and as it was saved. The
user has changed it if the first two differ. The loop has if the saved one is not what the old
run's scheduler alone would have made of it.
"""

import copy
import functools
import logging
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ckptio._state.plan import Plan, first_few, refused
from ckptio._state.run.data import as_numbers, data_in, overlaid, set_options
from ckptio._state.run.schedulers import FUNCTION, Known, differences, position_of, schedules_of
from ckptio._state.run.tracking import Tracker

_Groups: TypeAlias = list[dict[str, Any]]
_States: TypeAlias = list[tuple[Any, dict[str, Any]]]  # Schedulers, and values for their state.

# Switching one of these on needs a running value that the saved state lacks.
_NEED_STATE = "amsgrad", "centered"
_WAY_OUT = "Resume with the old value, and change it after the restore"

_logger = logging.getLogger("ckptio")


class Pair(NamedTuple):
    """One of torch's schedulers, and the record of its saved twin."""

    live: Known
    saved: dict[str, Any]


class _UnsoundError(Exception):
    """Nothing tells what a run that had begun with the new setting would have now."""


class _Unsettled(float):
    """A value that both the user and the loop have changed. The loop has to set it again."""


def plan_changes(
    name: str,
    optimizer: Optimizer,
    tracker: Tracker,
    record: dict[str, Any],
    pairs: Sequence[Pair],
    *,
    has_foreign_scheduler: bool,
) -> Plan:
    """Plan what follows the loading of the optimizer and its schedulers."""
    old = _old_groups(record["built"], tracker.built)
    new = [_unscheduled(each, optimizer) for each in tracker.built["groups"]]
    changes = [differences(*each) for each in zip(old, new, strict=False)]
    texts = [text for each in changes for text in each.values()]
    for pair in pairs:
        texts += differences(pair.saved["settings"], pair.live.settings).values()
    described = f"{name} has changed: {first_few(sorted(dict.fromkeys(texts), key=len))}"
    saved = as_numbers(record["groups"])
    states: _States = []
    targets: _Groups = []
    try:
        if has_foreign_scheduler and any("lr" in each for each in changes):
            raise _UnsoundError("its scheduler is none of torch's, and would set the old rate")
        if _need_replay(pairs, changes, old, saved, optimizer):
            old, new, states = _replayed(pairs, tracker, record, old, saved)
        if texts:
            states += _plateau_settings(pairs)
            targets = [
                _targets(*each, optimizer, pairs) for each in zip(old, new, saved, strict=False)
            ]
    except _UnsoundError as error:
        return refused(f"{described}. That can't take effect, as {error}. {_WAY_OUT}")

    def apply() -> None:
        for scheduler, values in states:
            loaded = scheduler.state_dict()
            scheduler.load_state_dict(overlaid(loaded, data_in(loaded) | values))
        for group, built in zip(optimizer.param_groups, tracker.built["groups"], strict=False):
            group.update({key: value for key, value in built.items() if key not in group})
        for group, values in zip(optimizer.param_groups, targets, strict=False):
            _set(optimizer, group, values)
        if texts:
            tracker.is_retuned = True
            _logger.warning("%s. The run goes on with that.", described)
            tracker.before_next_step.append(functools.partial(_require_settled, described))

    return Plan(apply)


def _old_groups(old: dict[str, Any], new: dict[str, Any]) -> _Groups:
    """Return the old run's groups. A value that it did not see as built may be its default."""
    groups = []
    for before, now in zip(old["groups"], new["groups"], strict=False):
        follows = {key for key, value in new["defaults"].items() if now.get(key) == value}
        guessed = {key: old["defaults"][key] for key in follows & old["defaults"].keys()}
        groups.append(guessed | before)
    return groups


def _unscheduled(group: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Leave out what a schedule of schedcb sets or adds, since it follows a change by itself."""
    scheduled = [each.spec.slot for each in vars(optimizer).get("_schedcb_runs", ())]
    scheduled += [each.param for each in schedules_of(optimizer)]
    keys = {each if isinstance(each, str) else each[0] for each in scheduled}
    if "max_momentum" in group:
        keys |= {"momentum", "betas"}
    own = optimizer.defaults.keys() - keys if scheduled else group.keys()
    return {key: value for key, value in group.items() if key in own}


def _need_replay(
    pairs: Sequence[Pair],
    changes: list[dict[str, str]],
    old: _Groups,
    saved: _Groups,
    optimizer: Optimizer,
) -> bool:
    stepped = [each for each in pairs if not isinstance(each.live.get(), ReduceLROnPlateau)]
    is_retuned = any(differences(each.saved["settings"], each.live.settings) for each in stepped)
    is_scheduled = any(
        key == "lr" or key not in optimizer.defaults or before[key] != now.get(key)
        for keys, before, now in zip(changes, old, saved, strict=False)
        for key in keys
    )
    return is_retuned or (bool(stepped) and is_scheduled)


def _replayed(
    pairs: Sequence[Pair], tracker: Tracker, record: dict[str, Any], old: _Groups, saved: _Groups
) -> tuple[_Groups, _Groups, _States]:
    """Return the groups as the old and the new settings have them now, and the new state."""
    live, twin = pairs[0]
    if len(pairs) > 1:
        raise _UnsoundError("the order in which its several schedulers have stepped is not known")
    if live.start is None:
        raise _UnsoundError("its scheduler had already stepped when a manager first saw it")
    start = tracker.built["groups"]
    new, state = _replay(live.get(), live.start, start, twin["position"])
    has_new_function = any(FUNCTION in key for key in differences(twin["settings"], live.settings))
    if twin["start"] is not None and not has_new_function:
        old, _ = _replay(live.get(), twin["start"], record["built"]["groups"], twin["position"])
    else:  # The old run can't be repeated, so take the scheduled values to be the scheduler's own.
        old = [
            before | {key: was.get(key) for key in now if key == "lr" or now[key] != first[key]}
            for before, was, first, now in zip(old, saved, start, new, strict=False)
        ]
    return old, new, [(live.get(), state)]


def _replay(
    scheduler: Any, start: dict[str, Any], groups: _Groups, position: int
) -> tuple[_Groups, dict[str, Any]]:
    """Step a copy of the scheduler from its `start`, on copies of the groups."""
    optimizer = torch.optim.SGD([torch.empty(0)])
    optimizer.param_groups = [{"params": [], **copy.deepcopy(each)} for each in groups]
    optimizer.defaults = scheduler.optimizer.defaults
    twin = _copied(scheduler, optimizer)
    try:
        twin.load_state_dict(as_numbers(overlaid(twin.state_dict(), copy.deepcopy(start))))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped.
            for _ in range(position - position_of(twin)):
                twin.step()
    except Exception as error:
        raise _UnsoundError(f"its scheduler does not get to step {position} ({error})") from error
    options = [
        {key: each[key] for key in keys}
        for each, keys in zip(optimizer.param_groups, groups, strict=True)
    ]
    return as_numbers(options), data_in(twin.state_dict())


def _copied(value: Any, optimizer: Optimizer) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_copied(each, optimizer) for each in value)
    if not isinstance(value, LRScheduler):
        return optimizer if isinstance(value, Optimizer) else copy.copy(value)
    twin = copy.copy(value)
    vars(twin).update({name: _copied(each, optimizer) for name, each in vars(value).items()})
    return twin


def _plateau_settings(pairs: Sequence[Pair]) -> _States:
    """A plateau can't be replayed, so it keeps its progress and takes the new settings."""
    states: _States = []
    for live, saved in pairs:
        scheduler = live.get()
        changed = differences(saved["settings"], live.settings)
        if changed and isinstance(scheduler, ReduceLROnPlateau):
            if "mode" in changed:
                raise _UnsoundError("its best metric so far is for the other mode")
            states.append((scheduler, {name: live.settings[name] for name in changed}))
    return states


def _targets(
    old: dict[str, Any],
    new: dict[str, Any],
    saved: dict[str, Any],
    optimizer: Optimizer,
    pairs: Sequence[Pair],
) -> dict[str, Any]:
    """Return the values of one group that have to differ from the saved ones."""
    targets = {}
    plateaus = [each.live for each in pairs if isinstance(each.live.get(), ReduceLROnPlateau)]
    for key in differences(old, new).keys() & saved.keys():
        is_rmsprops = key == "momentum" and isinstance(optimizer, torch.optim.RMSprop)
        if (key in _NEED_STATE or is_rmsprops) and not old[key]:
            raise _UnsoundError(f"the saved state has no running value for {key}")
        is_number = all(isinstance(each[key], (int, float)) for each in (old, new, saved))
        is_tensor = any(torch.is_tensor(each.get(key)) for each in optimizer.param_groups)
        if _is_close(saved[key], old[key]):
            targets[key] = new[key]
        elif key == "lr" and plateaus and old[key]:
            least = min(*plateaus[0].settings["min_lrs"], new[key])
            targets[key] = max(saved[key] * new[key] / old[key], least)
        elif pairs or is_tensor or not is_number or not old[key]:
            raise _UnsoundError(f"the loop has changed {key} too")
        else:
            targets[key] = _Unsettled(saved[key] * new[key] / old[key])
    if "lr" in targets and "initial_lr" not in new and saved.get("initial_lr") == old["lr"]:
        targets["initial_lr"] = new["lr"]  # For a scheduler that is built after the restore.
    return targets


def _is_close(a: Any, b: Any) -> bool:
    """A rate that is a tensor has less precision than its replay."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_is_close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-5)
    return bool(a == b)


def _set(optimizer: Optimizer, group: dict[str, Any], values: dict[str, Any]) -> None:
    set_options(group, values)
    if values.get("fused") or values.get("capturable"):  # These need the count beside the weights.
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].to(parameter.device, torch.float32)


def _require_settled(described: str, optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for key, value in group.items():
            if type(value) is _Unsettled:
                raise ValueError(
                    f"{described}. That can't take effect, as the loop had changed {key} too, and "
                    f"has not set it again. {_WAY_OUT}."
                )
