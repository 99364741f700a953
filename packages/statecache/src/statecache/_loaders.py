"""Roll torchdata's `StatefulDataLoader` back. The private names are those of torchdata 0.11.

Its own methods can't do that: `state_dict` starts an epoch, and `load_state_dict` leaves a running
loop where it is and makes the next one repeat the rest.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from statecache import _rng

_FIELDS = "_iterator", "_initial_iter_for_state_dict", "next_iter_state"


def is_stateful_loader(obj: object) -> bool:
    return isinstance(obj, torch.utils.data.DataLoader) and vars(obj).keys() >= set(_FIELDS)


def record(loader: Any) -> Callable[[], None]:
    fields = {name: getattr(loader, name) for name in _FIELDS}
    iterator = fields["_iterator"]
    pending = copy.deepcopy(fields["next_iter_state"])
    saved = None if iterator is None else copy.deepcopy(iterator.state_dict())
    each: Any
    samplers: tuple[Any, ...]
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    owners = loader, *samplers
    generators = filter(None, (getattr(each, "generator", None) for each in owners))
    steps = _rng.capture(generators, with_globals=False)
    if iterator is None:  # Otherwise its state has theirs.
        for each in (loader.dataset, *samplers):
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict"):
                steps.append(functools.partial(_load, each, copy.deepcopy(each.state_dict())))
    place = _place(loader)

    def undo() -> None:
        nonlocal place
        if iterator is not None and _place(loader) != place:
            loader.next_iter_state = copy.deepcopy(saved)
            rebuilt = loader._get_iterator()
            # A loop holds the old object. The new one takes the old workers, and stops them.
            iterator.__dict__, rebuilt.__dict__ = vars(rebuilt), vars(iterator)
        vars(loader).update(fields, next_iter_state=copy.deepcopy(pending))
        place = _place(loader)
        for step in steps:
            step()

    return undo


def _place(loader: Any) -> list[object]:
    names = "_sampler_iter", "_num_yielded", "_finished"
    return [loader._iterator, *(getattr(loader._iterator, name, None) for name in names)]


def _load(owner: Any, state: Any) -> None:
    owner.load_state_dict(copy.deepcopy(state))
