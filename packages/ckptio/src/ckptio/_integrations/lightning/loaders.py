"""Wrap a fit's plain DataLoaders, in a way that neither the fit nor its checkpoints show."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.loops_compat import MID_EPOCH, Loops
from ckptio._loader import ResumableLoader, control
from ckptio._loader.changed import Change

_NO_STATE = "it had a state of its own"


class Loaders:
    """The training loaders. Lightning has added its own sampler by the time they are wrapped.

    Attributes:
        have_changed: Whether one of them differs from the loader that the checkpoint had.
    """

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self.have_changed = False

    @contextlib.contextmanager
    def wrapping(self) -> Iterator[None]:
        """Wrap each loader that Lightning sets up in this block."""

        def wrap(load_states: Callable[[], None]) -> None:
            load_states()  # Lightning knows only of the loaders that had a state of their own.
            self._loops.loaders = list(map(control.stand_in, self._loops.loaders))
            if self._loops.lacks_length:  # Lightning then fetches a batch ahead.
                control.keep_previous_states(self._loops.loaders)

        try:
            with self._loops.before_first_iteration(wrap):
                yield
        finally:
            self._loops.loaders = list(map(control.stood_in_for, self._loops.loaders))

    def check(self, trainer: Any) -> None:
        given = (each for each in self._loops.loaders if control.stood_in_for(each) is each)
        if compat.shards_loaders(trainer) and any(map(control.is_same_on_all_ranks, given)):
            raise ValueError(
                "Lightning can't divide a ResumableLoader between the ranks, so each would get all "
                "the samples. Pass the plain DataLoader, which ExactResume resumes by itself. If "
                "each rank has its own dataset, pass use_distributed_sampler=False to the Trainer."
            )

    def are_ours(self) -> list[bool]:
        return [control.stood_in_for(each) is not each for each in self._loops.loaders]

    def fitting(self, states: list[Any], stage: str) -> list[Any]:
        """Fit each state to its plain DataLoader, which the user may have changed."""
        kept = list(states)
        for number, (loader, state) in enumerate(zip(self._loops.loaders, states, strict=False)):
            if state is not None and control.stood_in_for(loader) is not loader:
                kept[number] = self._fitted(loader, state, stage)
        return kept

    def as_saved(self, states: list[Any]) -> list[Any]:
        """Return the loaders, bare where the checkpoint has no state for them."""
        pairs = zip(self._loops.loaders, states, strict=False)
        return [control.stood_in_for(each) if state is None else each for each, state in pairs]

    def leave_out_of(self, checkpoint: dict[str, Any]) -> None:
        """Lightning alone must be able to resume the checkpoint, with the bare loaders."""
        pairs = zip(self._loops.loaders, self.are_ours(), strict=True)
        is_ours = [is_ours for each, is_ours in pairs if hasattr(each, "state_dict")]
        if any(is_ours):
            states = zip(compat.loader_states_in(checkpoint), is_ours, strict=False)
            compat.set_loader_states(checkpoint, [state for state, ours in states if not ours])

    def give_own_states(self, checkpoint: dict[str, Any], own: dict[str, Any]) -> None:
        """Replace rank 0's loader states, which Lightning would load on every rank."""
        is_wrapped = own.get("is_wrapped", [False] * len(own["loaders"]))
        pairs = zip(own["loaders"], is_wrapped, strict=True)
        if compat.loader_states_in(checkpoint):
            states = [state for state, ours in pairs if state is not None and not ours]
            compat.set_loader_states(checkpoint, states)

    def _fitted(self, loader: ResumableLoader, state: Any, stage: str) -> Any:
        is_ours = isinstance(state, Mapping) and "version" in state
        change = Change(loader, state) if is_ours else None
        if change is not None and not change:
            return state
        self.have_changed = True
        if stage not in MID_EPOCH or self._loops.has_had_last_batch:
            if stage in MID_EPOCH:
                self._loops.leave_batches(0)
            return None if change is None or change.has_other_data else change.after_epoch()
        if not (change and change.can_keep_sample and len(self._loops.loaders) == 1):
            raise ValueError(
                f"The loader has changed in the middle of an epoch: {change or _NO_STATE}. Samples "
                "would repeat, since only a single loader over the same data, with one of torch's "
                "samplers, can go on from the same sample. Resume with the old loader, or from a "
                "checkpoint at the end of an epoch. Or resume once without ExactResume, and "
                "Lightning goes on with the new loader's first batch."
            )
        fitted, left = change.at_same_sample()
        self._loops.leave_batches(left)
        return fitted
