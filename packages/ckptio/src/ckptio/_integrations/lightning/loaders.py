"""Wrap a fit's plain DataLoaders, in a way that neither the fit nor its checkpoints show."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.loops_compat import Loops
from ckptio._loader import ResumableLoader, control
from ckptio._loader.sources import OTHER, kind_of

_logger = logging.getLogger("ckptio")


class Loaders:
    """The training loaders. Lightning has added its own sampler by the time they are wrapped."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops

    @contextlib.contextmanager
    def wrapping(self) -> Iterator[None]:
        """Wrap each loader that Lightning sets up in this block."""

        def wrap(load_states: Callable[[], None]) -> None:
            load_states()  # Lightning knows only of the loaders that had a state of their own.
            self._loops.loaders = list(map(_wrapped, self._loops.loaders))
            self._keep_previous_states()

        try:
            with self._loops.before_first_iteration(wrap):
                yield
        finally:
            self._loops.loaders = list(map(control.stood_in_for, self._loops.loaders))

    def check(self, trainer: Any) -> None:
        given = (each for each in self._loops.loaders if control.stood_in_for(each) is each)
        if compat.shards_loaders(trainer) and any(map(_is_unsharded, given)):
            warnings.warn(
                "Lightning can't divide a ResumableLoader between the ranks, so each gets all the "
                "samples. Pass the plain DataLoader, which ExactResume resumes by itself.",
                stacklevel=2,
            )

    def are_ours(self) -> list[bool]:
        return [control.stood_in_for(each) is not each for each in self._loops.loaders]

    def fitting(self, states: list[Any]) -> list[Any]:
        """Drop the state of a plain DataLoader that the user has changed, as by its batch size."""
        kept = list(states)
        for number, (loader, state) in enumerate(zip(self._loops.loaders, states, strict=False)):
            if state is not None and control.stood_in_for(loader) is not loader:
                try:
                    control.check_state(loader, state)
                except ValueError:
                    kept[number] = None
                    _logger.warning("The loader has changed, so it starts at its first batch.")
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

    def _keep_previous_states(self) -> None:
        """Lightning fetches a batch ahead if a loader has no length."""
        for each in self._loops.loaders if self._loops.lacks_length else ():
            if isinstance(each, ResumableLoader):
                control.keep_previous_state(each)


def _wrapped(loader: Any) -> Any:
    if hasattr(loader, "state_dict") or kind_of(loader) == OTHER:
        return loader
    return control.stand_in(loader)


def _is_unsharded(loader: object) -> bool:
    return isinstance(loader, ResumableLoader) and control.is_same_on_all_ranks(loader)
