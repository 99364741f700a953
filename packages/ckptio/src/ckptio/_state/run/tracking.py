"""`Tracker`: the facts about one optimizer that no state dict has.

They are recorded when a manager first sees the optimizer, and by two hooks at each of its steps.
They live as long as the optimizer, so a notebook's second manager has them too.
"""

import gc
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from ckptio._base import torch_compat
from ckptio._state import searching
from ckptio._state.run.data import as_numbers, data_in, options_of
from ckptio._state.run.schedulers import Known, members_of, position_of, schedules_of
from ckptio._state.tensors import innermost

# No tracker may hold its optimizer or a scheduler, or they would never be freed.
_trackers = WeakIdKeyDictionary()


class UsedGradient(NamedTuple):
    """A gradient as an optimizer's step has left it.

    Attributes:
        is_kept: Whether the step before had the same tensor, so that the loop zeroes it in place.
    """

    tensor: TensorWeakRef
    version: int
    is_kept: bool

    def is_still(self, gradient: torch.Tensor) -> bool:
        return self.tensor() is gradient and self.version == _version_of(gradient)


class Tracker:
    """Get one from `track`.

    Attributes:
        built: The settings of its param groups before training, as far as they are known.
        schedulers: Those that it has or had.
        used: The gradients of its latest step, by their parameter's `id`.
        scalers: The process's scalers, and whether each steps it. That is None until a step.
        before_next_step: What a restore has left to do until the loop has shown its ways.
        is_retuned: Whether the latest restore has let a changed setting take effect.
        listeners: Their `before_step` and `after_step` are called with the optimizer.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.built: dict[str, Any] = {}
        self.schedulers: list[Known] = []
        self.used: dict[int, UsedGradient] = {}
        self.scalers = weakref.WeakKeyDictionary[torch.amp.GradScaler, bool | None]()
        self.before_next_step: list[Callable[[Optimizer], None]] = []
        self.has_searched_at_a_save = False
        self.is_retuned = False
        self.listeners = weakref.WeakSet[Any]()
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_step_post_hook(_after_step)

    def end_replays(self) -> None:
        for known in self.schedulers:
            scheduler: Any = known.get()
            if hasattr(type(scheduler), "end_replay"):
                scheduler.end_replay()

    def settle(self, optimizer: Optimizer) -> None:
        self.end_replays()
        while self.before_next_step:
            self.before_next_step[0](optimizer)  # If it raises, it does so at each step.
            del self.before_next_step[0]

    def note(self, optimizer: Optimizer, found: Sequence[Any], *, is_restoring: bool) -> None:
        """Take in those of the `found` schedulers and scalers that are new to it."""
        own = [*schedulers_among(found, optimizer), *schedules_of(optimizer)]
        is_new = is_restoring and not self.built
        is_fresh = is_new and not any(optimizer.state.values()) and not any(map(position_of, own))
        is_late = bool(self.built) and not is_restoring
        self.built = self.built or _settings_of(optimizer, is_fresh=is_fresh)
        if is_restoring:
            self.end_replays()
            self.before_next_step.clear()
            self.is_retuned = False
            self.schedulers = [each for each in self.schedulers if each.get() is not None]
        for scheduler in own:
            if not any(each.get() is scheduler for each in self.schedulers):
                self.schedulers.append(Known.of(scheduler, is_fresh=is_fresh, is_late=is_late))
        for each in found:
            if isinstance(each, torch.amp.GradScaler):
                self.scalers.setdefault(each, None)
        self.has_searched_at_a_save |= not is_restoring


def tracker_of(optimizer: Optimizer) -> Tracker:
    if optimizer not in _trackers:
        _trackers[optimizer] = Tracker(optimizer)
    tracker: Tracker = _trackers[optimizer]
    return tracker


def track(
    optimizers: Sequence[Optimizer],
    listed: Collection[Any],
    *,
    is_restoring: bool,
    searches: bool = True,
) -> list[Tracker]:
    """Return their trackers. The process is searched at a restore, and at the first save."""
    trackers = list(map(tracker_of, optimizers))
    if searches and any(is_restoring or not each.has_searched_at_a_save for each in trackers):
        found = _search(optimizers, listed)
    else:
        found = list(listed)
    for optimizer, tracker in zip(optimizers, trackers, strict=True):
        tracker.note(optimizer, found, is_restoring=is_restoring)
    return trackers


def live_schedulers(optimizer: Optimizer) -> list[Any]:
    """Return those that have been found for it."""
    known = _trackers[optimizer].schedulers if optimizer in _trackers else []
    return [each.get() for each in known if each.get() is not None]


def schedulers_among(found: Sequence[Any], optimizer: Optimizer) -> list[LRScheduler]:
    """Return the optimizer's own, without the members of a `SequentialLR` or the like."""
    marks = vars(optimizer)
    if "_schedcb_runs" in marks and "_schedcb_schedules" not in marks:
        return []  # schedcb 0.2.0 does not say which ones are inside its schedules.
    own = [
        each
        for each in found
        if isinstance(each, LRScheduler) and id(each) not in marks.get("_schedcb_built", ())
        if getattr(vars(each).get("optimizer"), "param_groups", None) is optimizer.param_groups
    ]
    inner = {id(member) for each in own for member in members_of(each)}
    return [each for each in own if id(each) not in inner]


def _search(optimizers: Sequence[Optimizer], listed: Collection[Any]) -> list[Any]:
    found = searching.instances_of(LRScheduler, torch.amp.GradScaler)
    known = [each for optimizer in optimizers for each in live_schedulers(optimizer)]
    own = [each for optimizer in optimizers for each in schedulers_among(found, optimizer)]
    if set(map(id, own)) <= set(map(id, [*known, *listed])):
        return found
    references = list(map(weakref.ref, found))
    del found, own
    gc.collect()  # One that the program has dropped must not count.
    return [each for reference in references if (each := reference()) is not None]


def _settings_of(optimizer: Optimizer, *, is_fresh: bool) -> dict[str, Any]:
    """After training has begun, a value is taken to be as built only if something confirms it."""
    groups = as_numbers(options_of(optimizer))
    defaults = as_numbers(data_in(dict(optimizer.defaults)))
    if not is_fresh:
        # A default that is a tensor changes with the groups' value, which is that same tensor.
        shared = {key for key, value in optimizer.defaults.items() if torch.is_tensor(value)}
        for group in groups:
            changed = {key for key, value in group.items() if defaults.get(key, value) != value}
            for key in shared | changed | ({"lr"} if "initial_lr" in group else set()):
                group.pop(key, None)
        defaults = {key: value for key, value in defaults.items() if key not in shared}
    return {"groups": groups, "defaults": defaults}


def _version_of(tensor: torch.Tensor) -> int:
    return torch_compat.version_of(tensor) + torch_compat.version_of(innermost(tensor))


@torch_compat.never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    tracker = _trackers.get(optimizer)
    if tracker is None:  # It is a copy of one.
        return
    tracker.settle(optimizer)
    for scaler, has_stepped in list(tracker.scalers.items()):
        tracker.scalers[scaler] = has_stepped or torch_compat.is_stepping(scaler)
    for listener in list(tracker.listeners) if tracker.listeners else ():
        listener.before_step(optimizer)


@torch_compat.never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    tracker = _trackers.get(optimizer)
    if tracker is None:
        return
    used = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None:
                before = tracker.used.get(id(parameter))
                is_kept = before is not None and before.tensor() is gradient
                used[id(parameter)] = UsedGradient(
                    TensorWeakRef(gradient), _version_of(gradient), is_kept
                )
    tracker.used = used
    for listener in list(tracker.listeners) if tracker.listeners else ():
        listener.after_step(optimizer)
