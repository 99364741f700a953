"""`ForeignLoader`: save and restore another library's loader, and say when that is not exact.

accelerate's and Fabric's wrappers count the epochs, and do not save that count. accelerate also
keeps torch's random sampler, which has no state, so the generators that each epoch's order came
from are recorded.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, Sampler

from ckptio._base.generators import get_state, set_state
from ckptio._loader import layout
from ckptio._loader.prepared import (
    Accelerate,
    is_seeded_by_epoch,
    place_of_sampler,
    prepared,
    wrapped_sampler,
)
from ckptio._state.foreign import probes
from ckptio._state.foreign import torchdata_compat as torchdata
from ckptio._state.rng import RNGState, generators_of, is_generator, preserving

_KEY = "ckptio"  # Beside torchdata's own keys. Its fields are part of the stored format.
_ADVICE = "Use ckptio.ResumableLoader around a plain DataLoader."


class ForeignLoader:
    """Any loader but a `ResumableLoader`. Only `state` and `load` need it to have a state."""

    def __init__(self, loader: Any) -> None:
        self._wrapper = prepared(loader)
        self._inner = self._wrapper.inner if self._wrapper else loader
        self._recorder: _OrderRecorder | None = None

    def record_orders(self) -> None:
        """From now on, record each epoch's order, if a wrapper's sampler can't give it again."""
        chain = list(layout.samplers(self._inner)) if self._wrapper else []
        if all(map(torchdata.keeps_its_order, chain)):
            return
        holder, name = place_of_sampler(chain)
        sampler = getattr(holder, name, None)
        if isinstance(sampler, _OrderRecorder):
            self._recorder = sampler
        elif _is_torchs(sampler) and hasattr(sampler, "generator"):
            self._recorder = _OrderRecorder(sampler, self._inner)
            setattr(holder, name, self._recorder)
            if self._inner.num_workers:
                torchdata.drop_unused_iterator(self._inner)  # It has drawn its order already.

    def state(self) -> Any:
        wrapper = self._wrapper
        state = torchdata.state_of(self._inner)
        if wrapper is None or _KEY in state:  # It was just loaded.
            return state
        epoch, is_open = wrapper.place(has_finished=torchdata.has_finished(state))
        is_last = False
        if is_open and isinstance(wrapper, Accelerate):
            state, missing, is_last = wrapper.state_in_loop()
            state = torchdata.in_loop(state, missing)
        recorder = self._recorder
        own = {
            "epoch": epoch,
            "is_open": is_open,
            "order": recorder.start if recorder else None,
            "is_last": is_last,
            "generators": list(map(get_state, recorder.generators)) if recorder else [],
        }
        return {**state, _KEY: own}

    def load(self, saved: Any, rngs: Sequence[RNGState]) -> None:
        torchdata.load(self._inner, saved, rngs)
        own = _own_part(saved)
        if not (self._wrapper and own):
            return
        self._wrapper.go_to(own["epoch"], is_used_up=self._is_used_up(saved))
        if torchdata.has_finished(saved):
            torchdata.start_iterator(self._inner)  # It may draw an order, which must not count.
        if recorder := self._recorder:
            recorder.start = own["order"]
            recorder.is_replaying = not torchdata.has_finished(saved)
            for generator, state in zip(recorder.generators, own["generators"], strict=False):
                set_state(generator, state)

    def generators(self) -> list[torch.Generator]:
        """Return the loader's own and its samplers'. The order is part of a stored format."""
        samplers = self._samplers()
        holders = [self._inner, *samplers, *map(wrapped_sampler, samplers)]
        found = (getattr(holder, "generator", None) for holder in holders)
        return [each for each in found if isinstance(each, torch.Generator)]

    def own_generators(self) -> list[Any]:
        """Return `generators`, and those of any kind that its samplers have under other names."""
        found = (each for one in self._samplers() for each in getattr(one, "__dict__", {}).values())
        return [*self.generators(), *filter(is_generator, found)]

    def may_create_generator(self) -> bool:
        """Tell whether a sampler may get a generator only as it runs, which torch's never do."""
        return not all(each is None or _is_torchs(each) for each in self._samplers())

    def has_pending_state(self) -> bool:
        """Tell whether no loop has begun since its state was loaded."""
        return torchdata.pending_state(self._inner) is not None

    def inexact_reason(self, saved: Any, rngs: Sequence[RNGState]) -> str | None:
        """Say why the batches after a restore will differ from the saved run's, if that shows."""
        wrapper = self._wrapper
        if wrapper is None:
            return self._inner_reason(saved, rngs, is_order_known=False)
        own = _own_part(saved)
        if not own:
            return "it was saved without its epoch and its order."
        is_used_up = self._is_used_up(saved)
        rank, ranks = layout.rank_of(self._inner)
        is_between_epochs = own["epoch"] and not own["is_open"]
        if wrapper.is_dispatcher and (is_used_up or (ranks > 1 and is_between_epochs)):
            return (
                "accelerate's dispatch_batches, which is its default for an iterable dataset, "
                "can't go on from the end of an epoch. Pass dispatch_batches=False."
            )
        if wrapper.is_dispatcher and rank:
            return None  # It reads nothing.
        if self._recorder and own["is_open"] and not own["order"]:
            return (
                "this epoch's order was drawn before the manager saw the loader. Call restore "
                "before the loop, also in the first run."
            )
        is_seeded = any(map(is_seeded_by_epoch, layout.samplers(self._inner)))
        return self._inner_reason(saved, rngs, is_order_known=is_seeded or bool(self._recorder))

    def _inner_reason(
        self, saved: Any, rngs: Sequence[RNGState], *, is_order_known: bool
    ) -> str | None:
        loader = self._inner
        is_known = torchdata.is_torchdatas(loader) and isinstance(saved, dict)
        if not is_known or isinstance(loader.dataset, IterableDataset):
            return None
        has_begun = torchdata.batches_done(saved) > 0
        has_ended = torchdata.has_finished(saved) or torchdata.is_last(loader, saved)
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) or loader.sampler
        own = list(filter(is_generator, getattr(sampler, "__dict__", {}).values()))
        if is_order_known or _has_state(sampler):
            # The loader draws from that one too.
            own = [each for each in own if each is loader.generator]
        elif has_begun and not has_ended and probes.draws_an_order(sampler, own):
            return f"its {type(sampler).__name__} has no state, and draws a new order. {_ADVICE}"
        saved_ids = {id(each) for rng in rngs for each in generators_of(rng)}
        if not saved_ids.issuperset(map(id, own)):
            return "it was saved without its generator."
        return None

    def _samplers(self) -> list[Any]:
        batch_sampler = getattr(self._inner, "batch_sampler", None)
        inside = getattr(batch_sampler, "sampler", None)
        return [getattr(self._inner, "sampler", None), batch_sampler, inside]

    def _is_used_up(self, saved: Any) -> bool:
        """Tell whether the state is from inside a loop, at its last batch."""
        own = saved[_KEY]
        return bool(own["is_open"] and own.get("is_last", torchdata.is_last(self._inner, saved)))


class _OrderRecorder(Sampler[Any]):
    """Gives the same orders as a random sampler, and can give the latest one again.

    Attributes:
        start: The random state from which the latest order was drawn.
        is_replaying: Whether the next order is drawn from `start`.
    """

    def __init__(self, sampler: Any, loader: Any) -> None:
        self._sampler = sampler
        self._loader = loader
        self.is_replaying = False
        self.start: dict[str, Any] | None = None

    @property
    def generators(self) -> list[Any]:
        return [] if self._sampler.generator is None else [self._sampler.generator]

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        rng = RNGState(*self.generators)
        # torchdata may ask several times while it applies a state.
        if self.start and (self.is_replaying or torchdata.pending_state(self._loader)):
            self.is_replaying = False
            with preserving([RNGState()]):
                rng.load_state_dict(self.start)
                order = list(self._sampler)
        else:
            self.start = rng.state_dict()
            order = list(self._sampler)
        yield from order


def generator_mismatch(loaders: Sequence[Any], present: int, saved: int) -> str:
    """Say why the saved generators can't be paired with those that these loaders have."""
    if present == saved or not loaders:
        return ""
    if not present and any(ForeignLoader(each).may_create_generator() for each in loaders):
        return ""
    return f"The loaders draw from {present} generators, and had {saved}"


def _is_torchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


def _has_state(sampler: Any) -> bool:
    return hasattr(sampler, "state_dict") or torchdata.keeps_its_order(sampler)


def _own_part(saved: Any) -> Any:
    return saved.get(_KEY) if isinstance(saved, Mapping) else None
