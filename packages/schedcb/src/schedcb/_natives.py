"""Finds torch's own schedulers, and refuses one that sets the rate during a schedule's warm-up.

Most go on from the warmed-up rate, so the warm-up's factor would stay in the rate for good.
"""

import gc
import weakref
from collections.abc import MutableMapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from schedcb._plain import equal
from schedcb._torch_compat import LAST_LRS, walk

_ById = MutableMapping[int, LRScheduler]


def mark_as_built(scheduler: object, optimizer: Optimizer) -> None:
    """Note that a schedule has built `scheduler`, so that it is not taken for a native one."""
    for each in walk(scheduler):
        if isinstance(each, LRScheduler):
            _built_on(optimizer)[id(each)] = each


def native_schedulers(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer has no reference to its schedulers, so pass over all objects of the process."""
    schedulers = [each for each in _all_objects() if issubclass(type(each), LRScheduler)]
    built = _built_on(optimizer)
    return [each for each in schedulers if id(each) not in built and _drives(each, optimizer)]


def check_not_set_by(schedulers: list[LRScheduler], rates: list[Any]) -> None:
    for scheduler in schedulers:
        if equal(getattr(scheduler, LAST_LRS, None), rates):
            raise ValueError(
                f"The {type(scheduler).__name__} from torch has set the learning rate during a "
                "schedule's warm-up, which would be lost or applied twice. Attach it as a schedule "
                "from schedcb too, or put both in a schedcb.ChainedScheduler."
            )


def _all_objects() -> list[Any]:
    objects = gc.get_objects()
    # Python 3.12 freezes a few objects by itself. If a scheduler is frozen, so is its base class.
    if not gc.get_freeze_count() or id(LRScheduler) in map(id, objects):
        return objects
    del objects
    gc.unfreeze()  # The collector does not list what is frozen.
    try:
        gc.collect()  # Or the garbage would be frozen too, and never be freed.
        return gc.get_objects()
    finally:
        gc.freeze()


def _drives(scheduler: LRScheduler, optimizer: Optimizer) -> bool:
    own = vars(scheduler).get("optimizer")  # It may be a wrapper, which shares the groups.
    return getattr(own, "param_groups", None) is optimizer.param_groups


def _built_on(optimizer: Optimizer) -> _ById:
    built: _ById = vars(optimizer).setdefault("_schedcb_built", weakref.WeakValueDictionary())
    return built
