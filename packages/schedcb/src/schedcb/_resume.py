"""The stored state of a run, and the ways to go on from one."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb._groups import RATE, Group, Slot, hyperparameters, write
from schedcb._inspection import calls_functions, kind_of, load, load_keywords
from schedcb._plain import differences, plain, revive, same
from schedcb._run import OnChange, Recipe, Run, without_warmup

VERSION = 1
KEYS = {"kind", "param", "options", "arguments", "fresh", "start", "owned", "joined", "is_shared"}
KEYS |= {"steps", "epochs", "position", "scheduler", "groups", "shown"}
Change = tuple[str, Any, Any]
State = dict[str, Any]


def state_of(run: Run) -> State:
    run.admit_new_groups()
    with without_warmup(run.optimizer, run.recipe.slot, but=run):
        groups = hyperparameters(run.groups)
        for group, value in zip(groups, run.binding.unscaled(), strict=True):
            group["lr"] = value
        state = {
            "version": VERSION,
            "kind": kind_of(run.scheduler),
            "param": str(run.recipe.slot),
            "options": _options(run.recipe),
            "arguments": run.recipe.arguments,
            "fresh": run.fresh,  # The groups before the scheduler was built,
            "start": run.start,  # and the scheduler just after.
            "owned": [list(slot) for slot in run.owned],
            "joined": run.joined,
            "is_shared": run.is_shared,
            "steps": run.counted_steps(),
            "epochs": run.epochs,
            "position": run.position,
            "scheduler": run.scheduler.state_dict(),
            "groups": groups,
            "shown": run.binding.shown(),
        }
        return dict(plain(state))


def check_version(state: Mapping[str, Any], known: int = VERSION) -> None:
    if state["version"] > known:
        raise ValueError(
            f"The schedule's state has version {state['version']}, and this schedcb reads up to "
            f"version {known}. Upgrade schedcb."
        )


def other_class(saved: str, kind: str) -> ValueError:
    return ValueError(
        f"The state is of {saved}, and this schedule is {kind}. Load it into the same class, or "
        "start the new schedule without it."
    )


def check_groups(saved: int, optimizer: Optimizer) -> None:
    if saved != len(optimizer.param_groups):
        raise ValueError(
            f"The schedule's state is for {saved} param groups, and the optimizer has "
            f"{len(optimizer.param_groups)}. Give it the same groups before the state is applied."
        )


def adopts(changes: Iterable[Change], on_change: OnChange) -> bool:
    """Act on `on_change`, and tell whether the new schedule is to replace the saved one."""
    if not (named := "; ".join(f"{name} was {old!r}, now {new!r}" for name, old, new in changes)):
        return False
    fact = f"The schedule has changed since its state was saved: {named}."
    advice = "Pass on_change='adopt' to take the new schedule at the saved position."
    if on_change == "error":
        raise ValueError(f"{fact} {advice}")
    if on_change == "warn":
        warnings.warn(f"{fact} The saved schedule goes on. {advice}", stacklevel=2)
    return on_change == "adopt"


def resume(
    recipe: Recipe,
    optimizer: Optimizer,
    saved: State,
    stale: Iterable[Slot] = (),
    fresh: list[Group] | None = None,
) -> Run:
    """Go on from `saved`. With `fresh`, do so as if the run had begun with those groups."""
    if saved["param"] != str(recipe.slot):
        raise ValueError(
            f"The state is of a schedule for {saved['param']}, and this one is for {recipe.slot}. "
            "Load each state into its own schedule."
        )
    check_groups(len(saved["groups"]), optimizer)
    stale = [*(Slot(*slot) for slot in saved["owned"]), *stale]
    # Built as the saved one was, it differs from that only by what the user has changed.
    run = Run(recipe, optimizer, saved["fresh"], stale)
    if kind_of(run.scheduler) != saved["kind"]:
        raise other_class(saved["kind"], kind_of(run.scheduler))
    stale = list(dict.fromkeys(stale + run.owned))
    changes = _changes(saved, run)
    is_new = adopts(changes, recipe.on_change)
    if fresh is not None and _differ(saved["fresh"], fresh, stale):
        run, is_new = Run(recipe, optimizer, fresh, stale), True
    elif changes and not is_new:
        run = Run(_saved_recipe(saved, recipe), optimizer, saved["fresh"], stale)
        load_keywords(run.scheduler, saved["start"])
        run.start = plain(saved["start"])
    run.steps, run.epochs, run.joined = saved["steps"], saved["epochs"], list(saved["joined"])
    run.is_shared = saved["is_shared"]
    if is_new and changes and run.is_shared and recipe.monitor is None:
        warnings.warn(
            f"Several schedules set {recipe.slot}, and one can't be replayed without the others. "
            f"The new {saved['kind']} goes on from the saved value. Chain them to replay them all.",
            stacklevel=2,
        )
    if not is_new:
        _continue(run, saved, stale)
    elif recipe.monitor is None:
        _replay(run, saved)
    else:
        _keep_reductions(run, saved)
    return run


def begin_late(run: Run, steps: int, epochs: int, initial: list[Any] | None = None) -> Run:
    """Replace a new run by one that has been going for a while, where no state was saved."""
    recipe = run.recipe
    # A plateau can't be replayed, and a scheduler with `last_epoch=` has placed itself.
    if recipe.monitor is None and getattr(run.scheduler, "last_epoch", 0) <= 0:
        fresh = plain(run.fresh)
        for number, group in enumerate(fresh):
            value = group.pop("initial_lr", group["lr"])
            group["lr"] = initial[number] if initial and number < len(initial) else value
        run = Run(recipe, run.optimizer, fresh, run.owned)
        run.replay(steps if recipe.interval == "step" else epochs)
    run.steps, run.epochs = steps, epochs
    run.refresh()
    return run


def _options(recipe: Recipe) -> dict[str, Any]:
    return {"interval": recipe.interval, "warmup": recipe.warmup, "monitor": recipe.monitor}


def _saved_recipe(saved: State, recipe: Recipe) -> Recipe:
    arguments = recipe.arguments
    if saved["arguments"].keys() == arguments.keys():  # One of the two may be a factory.
        arguments = revive(saved["arguments"], arguments)
    return replace(recipe, arguments=arguments, **saved["options"])


def _changes(saved: State, run: Run) -> list[Change]:
    arguments = [
        (name, old, new)
        for name, old, new in differences(saved["arguments"], plain(run.recipe.arguments))
        # A factory is given the length whether it uses it or not. Where it does, that shows in the
        # scheduler's state, unless it went into a function.
        if name.rpartition(".")[2] != "length" or (old and new and calls_functions(run.scheduler))
    ]
    options = differences(saved["options"], _options(run.recipe))
    return [*(arguments or differences(saved["start"], run.start)), *options]


def _differ(old: list[Group], new: list[Group], places: list[Slot]) -> bool:
    return any(
        not same(slot.get(first), slot.get(second))
        for first, second in zip(old, new, strict=True)
        for slot in places
        if slot.key in first and slot.key in second
    )


def _continue(run: Run, saved: State, places: list[Slot]) -> None:
    run.position = saved["position"]
    load(run.scheduler, saved["scheduler"])
    write(run.groups, saved["groups"], places)
    if run.is_warming_up or run.recipe.slot != RATE:
        run.binding.show(saved["shown"])


def _replay(run: Run, saved: State) -> None:
    position, interval = saved["position"], run.recipe.interval
    if interval != saved["options"]["interval"]:
        position = run.steps if interval == "step" else run.epochs
        run.joined = [round(each * position / max(1, saved["position"])) for each in run.joined]
    run.replay(position)
    if run.is_shared:  # The replay lacks what the others have done.
        _carry_values_over(run, saved)
    run.refresh()


def _keep_reductions(run: Run, saved: State) -> None:
    """Carry over what a scheduler that follows a metric has done, since that has no replay."""
    run.position = saved["position"]
    old, new = saved["start"]["scheduler"], run.start["scheduler"]
    if run.recipe.monitor == saved["options"]["monitor"]:
        # What starts out as it did before is either progress or an argument that has not changed.
        unchanged = [key for key in new if key in old and same(old[key], new[key])]
        load(run.scheduler, {key: saved["scheduler"][key] for key in unchanged})
    _carry_values_over(run, saved)
    run.refresh()


def _carry_values_over(run: Run, saved: State) -> None:
    """Set the saved values, in proportion to any change of the optimizer's own."""
    floors = getattr(run.scheduler, "min_lrs", [0.0] * len(run.groups))
    for number, group in enumerate(run.groups):
        value = saved["groups"][number]["lr"]
        was, now = float(saved["fresh"][number]["lr"]), float(run.fresh[number]["lr"])
        if was != now:
            value = now * (float(value) / was) if was else now
        RATE.put(group, max(value, min(now, floors[number])))
