"""Save and restore a `StatefulDataLoader` that accelerate or Fabric has wrapped.

The wrapper counts the epochs, and does not save that count. accelerate also keeps torch's random
sampler, which has no state, so the generators that each epoch's order came from are recorded.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Sampler

from ckptio._loader import layout
from ckptio._loader.prepared import (
    Prepared,
    is_seeded_by_epoch,
    place_of_sampler,
    prepared,
)
from ckptio._training import stateful_loader
from ckptio._training.rng import RNGState

_KEY = "ckptio"  # Beside torchdata's own keys. Its fields are part of the stored format.


class _Recorded(Sampler[Any]):
    """Gives the same orders as a random sampler, and can give the latest one again.

    Attributes:
        start: The random state from which the latest order was drawn.
        is_replaying: Whether the next order is drawn from `start`.
    """

    def __init__(self, sampler: Any, loader: Any) -> None:
        self._sampler, self._loader, self.is_replaying = sampler, loader, False
        self.start: dict[str, Any] | None = None

    @property
    def generators(self) -> list[Any]:
        return [] if self._sampler.generator is None else [self._sampler.generator]

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        rng = RNGState(*self.generators)
        # torchdata may ask several times while it applies a state.
        if self.start and (self.is_replaying or stateful_loader.pending_state(self._loader)):
            self.is_replaying = False
            with stateful_loader.preserving([RNGState()]):
                rng.load_state_dict(self.start)
                order = list(self._sampler)
        else:
            self.start, order = rng.state_dict(), list(self._sampler)
        yield from order


def record_orders(values: Iterable[object]) -> None:
    """From now on, record the orders of the prepared loaders among `values`."""
    for loader in filter(None, map(prepared, values)):
        _recorder(loader)


def state_of(loader: Prepared) -> dict[str, Any]:
    if (loaded := stateful_loader.pending_state(loader.inner)) and _KEY in loaded:
        return dict(loaded)
    recorder = _recorder(loader)
    state = stateful_loader.state_of(loader.inner)
    epoch, is_open = loader.place(has_finished=stateful_loader.has_finished(state))
    is_last = False
    if is_open and loader.loads_ahead:
        state, missing, is_last = loader.state_in_loop()
        state = stateful_loader.unfinished(stateful_loader.advanced(state, missing))
    own: dict[str, Any] = {"epoch": epoch, "is_open": is_open, "order": recorder and recorder.start}
    own["is_last"] = is_last
    own["generators"] = [each.get_state() for each in recorder.generators] if recorder else []
    return dict(state) | {_KEY: own}


def load(loader: Prepared, saved: Any, rngs: Sequence[RNGState]) -> None:
    recorder, inner = _recorder(loader), loader.inner
    if not (own := _own_part(saved)):
        stateful_loader.load(inner, saved, rngs)
        return
    loader.go_to(own["epoch"], is_used_up=_is_used_up(loader, saved))
    stateful_loader.load(inner, saved, rngs)
    if stateful_loader.has_finished(saved):
        stateful_loader.start_iterator(inner)  # It may draw an order, which must not count.
    if recorder:
        recorder.start = own["order"]
        recorder.is_replaying = not stateful_loader.has_finished(saved)
        for generator, state in zip(recorder.generators, own["generators"], strict=False):
            generator.set_state(state.cpu())


def inexact_reason(loader: Prepared, saved: Any, rngs: Sequence[RNGState]) -> str | None:
    if not (own := _own_part(saved)):
        return "it was saved without its epoch and its order."
    is_used_up, (rank, ranks) = _is_used_up(loader, saved), layout.rank_of(loader.inner)
    if loader.is_dispatcher and (is_used_up or (ranks > 1 and own["epoch"] and not own["is_open"])):
        return (
            "accelerate's dispatch_batches, which is its default for an iterable dataset, can't go "
            "on from the end of an epoch. Pass dispatch_batches=False."
        )
    if loader.is_dispatcher and rank:
        return None  # It reads nothing.
    recorder = _recorder(loader)
    if recorder and own["is_open"] and not own["order"]:
        return (
            "this epoch's order was drawn before the manager saw the loader. Call restore before "
            "the loop, also in the first run."
        )
    is_settled = bool(recorder) or any(map(is_seeded_by_epoch, layout.samplers(loader.inner)))
    is_ahead = loader.loads_ahead and own["is_open"] and not is_used_up
    return stateful_loader.inexact_reason(
        loader.inner, saved, rngs, is_order_known=is_settled, is_ahead=is_ahead
    )


def _is_used_up(loader: Prepared, saved: Any) -> bool:
    """Tell whether the state is from inside a loop, at its last batch."""
    own = saved[_KEY]
    return bool(own["is_open"] and own.get("is_last", stateful_loader.is_last(loader.inner, saved)))


def _own_part(saved: Any) -> Any:
    return saved.get(_KEY) if isinstance(saved, Mapping) else None


def _recorder(loader: Prepared) -> _Recorded | None:
    """Return the recorder of a loader whose sampler needs one. The first call puts it in place."""
    chain = list(layout.samplers(loader.inner))
    if not hasattr(loader.inner, "state_dict") or stateful_loader.keeps_its_order(chain):
        return None
    holder, name = place_of_sampler(chain)
    sampler = getattr(holder, name, None)
    if isinstance(sampler, _Recorded):
        return sampler
    is_torchs = type(sampler).__module__.startswith(("torch.", "torchdata."))
    if not (is_torchs and hasattr(sampler, "generator")):
        return None
    setattr(holder, name, recorder := _Recorded(sampler, loader.inner))
    if loader.inner.num_workers:
        stateful_loader.drop_unused_iterator(loader.inner)  # It has drawn its order already.
    return recorder
