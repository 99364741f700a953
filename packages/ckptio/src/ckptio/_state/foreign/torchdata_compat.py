"""The private names of torchdata's `StatefulDataLoader`. They were checked against version 0.11."""

from collections.abc import Sequence
from typing import Any

from ckptio._loader import layout
from ckptio._loader.reachable import attributes
from ckptio._state.rng import RNGState, preserving


def is_torchdatas(loader: Any) -> bool:
    return "next_iter_state" in attributes(loader)


def state_of(loader: Any) -> Any:
    """Return the state. If it was just loaded, don't build the iterator: `set_epoch` may follow."""
    return pending_state(loader) or loader.state_dict()


def pending_state(loader: Any) -> Any:
    """Return a state that was loaded, until an iterator has been built from it."""
    return vars(loader).get("next_iter_state")


def load(loader: Any, saved: Any, rngs: Sequence[RNGState]) -> None:
    """Load the state, so that building the next iterator leaves the generators as they are.

    Building one draws a seed. The saved run had made that draw before it saved its generators.
    """
    loader.load_state_dict(saved)
    if not is_torchdatas(loader):
        if any(map(is_torchdatas, vars(loader).values())):
            start_iterator(loader)  # It is around torchdata's.
        return

    def build_once() -> Any:
        del loader._get_iterator
        with preserving(rngs):
            return loader._get_iterator()

    loader._get_iterator = build_once


def start_iterator(loader: Any) -> None:
    """Make a restored loader build its iterator now, for the next `iter` to return."""
    loader.state_dict()


def drop_unused_iterator(loader: Any) -> None:
    """Forget an iterator that `state_dict` has built, unless a loop has taken it."""
    if loader._initial_iter_for_state_dict:
        loader.load_state_dict({})


def has_finished(saved: Any) -> bool:
    """Tell whether the loop over the saved epoch had ended."""
    return bool(saved.get("_iterator_finished"))


def in_loop(saved: dict[str, Any], further_batches: int) -> dict[str, Any]:
    """Return the state of a loop that is still open, and so many batches further on."""
    counts = saved.keys() & {"_num_yielded", "_sampler_iter_yielded"}
    advanced = {count: saved[count] + further_batches for count in counts}
    return saved | advanced | {"_iterator_finished": False}


def batches_done(saved: Any) -> int:
    done = saved.get("_num_yielded", 0) + saved.get("_steps_since_snapshot", 0)
    return int(done + saved.get("_snapshot", {}).get("_snapshot_step", 0))


def is_last(loader: Any, saved: Any) -> bool:
    return batches_done(saved) == layout.length(loader)


def keeps_its_order(sampler: Any) -> bool:
    """Tell whether a sampler is torchdata's, which keep a state in their iterators."""
    return type(sampler).__module__.startswith("torchdata.")
