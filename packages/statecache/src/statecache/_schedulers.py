"""Find the schedulers and schedules that go back with an optimizer, and copy their state."""

import copy
import functools
import gc
import itertools
import numbers
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from statecache import _torch_compat

_VALUES = (type(None), numbers.Number, str, bytes, torch.Tensor)


class _Rates(NamedTuple):
    """An optimizer's rates, as text since a tensor changes in place. A scheduler adds `initial`."""

    current: str
    initial: str


class Follower:
    """Captures and restores the unlisted schedulers of a guard's objects, many times in a run.

    A search takes tens of milliseconds. So `capture` repeats it only if an optimizer has a new rate
    that no known scheduler has set.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = objects
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._rates: dict[int, _Rates] = {}

    def capture(self) -> list[list[dict[str, Any]]]:
        """Return each optimizer's schedulers, as data that another process can restore."""
        optimizers = _optimizers_in(self._objects)
        if not all(map(self._is_explained, optimizers)):
            self._known = weakref.WeakSet(_search(optimizers))
        self._rates = {id(each): _rates_of(each) for each in optimizers}
        by_optimizer = _unlisted(self._objects, list(self._known))
        return [sorted(map(_describe, each), key=repr) for each in by_optimizer]

    def restore(self, captured: list[list[dict[str, Any]]]) -> None:
        """Give each scheduler its own state. One that was built since then stays as it is."""
        self._known = weakref.WeakSet(_search(_optimizers_in(self._objects)))
        by_optimizer = _unlisted(self._objects, list(self._known))
        for schedulers, saved in zip(by_optimizer, captured, strict=False):
            for each in saved:
                same_class = [live for live in schedulers if type(live).__name__ == each["class"]]
                if same_class:
                    # A search has no order, so tell two of one class apart by their settings.
                    own = max(same_class, key=functools.partial(_count_equal, each["state"]))
                    schedulers.remove(own)
                    _load(own, each["state"])

    def _is_explained(self, optimizer: Optimizer) -> bool:
        before = self._rates.get(id(optimizer))
        now = _rates_of(optimizer)
        if before is None or before.initial != now.initial:
            return False
        if before.current == now.current:
            return True
        own = [each for each in self._known if _drives(each, optimizer)]
        return any(
            not isinstance(each, LRScheduler) or repr(_torch_compat.last_rates(each)) == now.current
            for each in own
        )


def record(objects: Sequence[Any]) -> list[Callable[[], None]]:
    """Return the functions that put the unlisted schedulers of `objects` back as they are now."""
    by_optimizer = _unlisted(objects, _search(_optimizers_in(objects)))
    schedulers = itertools.chain.from_iterable(by_optimizer)
    return [functools.partial(_load, each, _state_of(each)) for each in schedulers]


def record_attached(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that detaches the schedules which `optimizer` gains from now on."""
    before = _attached_to(optimizer)

    def undo() -> None:
        for schedule in _attached_to(optimizer):
            if not any(schedule is each for each in before):
                schedule.detach()

    return undo


def _optimizers_in(objects: Sequence[Any]) -> list[Optimizer]:
    return [each for each in objects if isinstance(each, Optimizer)]


def _rates_of(optimizer: Optimizer) -> _Rates:
    current = [group.get("lr") for group in optimizer.param_groups]
    initial = [group.get("initial_lr") for group in optimizer.param_groups]
    return _Rates(repr(current), repr(initial))


def _unlisted(objects: Sequence[Any], found: list[Any]) -> list[list[Any]]:
    """Return, for each optimizer among `objects`, its schedulers that are not among them."""
    # A schedule's scheduler, or a member of a SequentialLR, goes back with what holds it.
    held = {id(part) for each in (*objects, *found) for part in _parts_of(each)}
    held.update(map(id, objects))
    free = [each for each in found if id(each) not in held]
    optimizers = _optimizers_in(objects)
    return [[each for each in free if _drives(each, optimizer)] for optimizer in optimizers]


def _search(optimizers: list[Optimizer]) -> list[Any]:
    """An optimizer has no reference to its scheduler, so pass over all objects of the process."""
    if not optimizers:
        return []
    classes = [LRScheduler, getattr(sys.modules.get("schedcb"), "Schedule", LRScheduler)]
    for cls in classes:  # The list grows, and so reaches the subclasses of subclasses.
        classes += cls.__subclasses__()
    objects = gc.get_objects()
    if gc.get_freeze_count() and not set(map(id, optimizers)) <= set(map(id, objects)):
        objects.clear()  # It would keep the garbage alive.
        objects = _objects_with_frozen_ones()
    found = itertools.compress(objects, map(set(classes).__contains__, map(type, objects)))
    return [each for each in found if any(_drives(each, optimizer) for optimizer in optimizers)]


def _objects_with_frozen_ones() -> list[Any]:
    gc.collect()  # Or the garbage would be frozen too, and never be freed.
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def _parts_of(holder: Any) -> Iterator[Any]:
    """Yield what a callback, a schedule, a wrapper or a SequentialLR holds, at any depth."""
    if isinstance(holder, torch.nn.Module | Optimizer):
        return
    parts = [getattr(holder, name, None) for name in ("schedule", "scheduler")]
    for part in *parts, *_torch_compat.members_of(holder):
        if hasattr(part, "load_state_dict"):
            yield part
            yield from _parts_of(part)


def _drives(scheduler: Any, optimizer: Optimizer) -> bool:
    layers = _with_wrapped(optimizer)
    if isinstance(scheduler, LRScheduler):
        own = getattr(scheduler, "optimizer", None)
        return isinstance(own, Optimizer) and any(each in layers for each in _with_wrapped(own))
    runs = [run for each in layers for run in vars(each).get("_schedcb_runs", ())]
    return any(run.scheduler is scheduler.scheduler for run in runs)


def _attached_to(optimizer: Optimizer) -> list[Any]:
    layers = _with_wrapped(optimizer)
    return [schedule for each in layers for schedule in vars(each).get("_schedcb_schedules", ())]


def _with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """Lightning, accelerate and Lookahead each wrap the real optimizer."""
    return [optimizer, *(each for each in vars(optimizer).values() if isinstance(each, Optimizer))]


def _describe(scheduler: Any) -> dict[str, Any]:
    return {"class": type(scheduler).__name__, "state": _state_of(scheduler)}


def _state_of(scheduler: Any) -> dict[str, Any]:
    state: dict[str, Any] = copy.deepcopy(_only_data(scheduler.state_dict()))
    return state


def _load(scheduler: Any, state: dict[str, Any]) -> None:
    left_out = {k: v for k, v in scheduler.state_dict().items() if not _is_data(v)}
    scheduler.load_state_dict(left_out | copy.deepcopy(state))


def _only_data(value: Any) -> Any:
    """A subclass's state has all its attributes. Leave out a function, the model and the like."""
    if type(value) is dict:
        return {key: _only_data(each) for key, each in value.items() if _is_data(each)}
    return list(map(_only_data, value)) if type(value) is list else value


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_is_data, value))
    return isinstance(value, (*_VALUES, dict))


def _count_equal(state: dict[str, Any], scheduler: Any) -> int:
    live = _state_of(scheduler)
    return sum(repr(live.get(key)) == repr(value) for key, value in state.items())
