"""A schedule's life from one attachment to the next, which is all that the drivers call."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from schedcb._bare import is_bare, resume_bare
from schedcb._groups import Group, all_or_nothing
from schedcb._plain import plain
from schedcb._resume import KEYS, VERSION, State, begin_late, check_version, resume, state_of
from schedcb._run import Recipe, Run, runs_on, without_warmup


def checked(state: object) -> State:
    """Return a copy of a state that is ours or a bare scheduler's."""
    if isinstance(state, Mapping):
        if is_bare(state):
            return dict(plain(dict(state)))
        if isinstance(state.get("version"), int):
            check_version(state)
            if state.keys() >= KEYS or len(state) == 1:
                return dict(plain(dict(state)))
    found = f"has the keys {list(state)}" if isinstance(state, Mapping) else f"is {state!r:.80}"
    raise ValueError(
        f"This is not the state of a schedule or of a torch scheduler: it {found}. Pass what "
        "state_dict() returned."
    )


def innermost(optimizer: object) -> Optimizer:
    """Look through wrappers such as Fabric's and Accelerate's, for the one that really steps."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A schedule needs a torch optimizer, not {type(optimizer).__name__}.")
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups:
        return innermost(inner)
    return optimizer


class Engine:
    """Holds a schedule's run, or the state that waits for one."""

    def __init__(self) -> None:
        self.run: Run | None = None  # It stays after `detach`, to be looked at and continued.
        self.loaded: State | None = None
        self._recipe: Recipe | None = None  # As declared. The run's may be a saved one.

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no optimizer, and goes on from here once it is given one."""
        return vars(Engine()) | {"loaded": self.state() if self.run or self.loaded else None}

    @property
    def attached(self) -> Run:
        if self.run is None or not self.run.is_connected:
            raise RuntimeError("The schedule has no optimizer. Call attach(optimizer) first.")
        return self.run

    def state(self) -> State:
        if self.loaded is not None:
            return dict(plain(self.loaded))
        return state_of(self.run) if self.run else {"version": VERSION}

    def start(
        self,
        recipe: Recipe,
        optimizer: Optimizer,
        saved: State | None,
        fresh: list[Group] | None = None,
    ) -> Run:
        """Build the scheduler, at the place of `saved` if there is one, and start counting."""
        old = self.run
        if old and old.is_connected and old.optimizer is not optimizer:
            raise RuntimeError(
                "The schedule is attached to another optimizer. Call detach() first, or make a "
                "schedule for each optimizer."
            )
        for other in runs_on(optimizer):
            is_rival = other is not old and other.recipe.slot == recipe.slot
            if is_rival and other.is_warming_up and recipe.warmup:
                raise ValueError(
                    f"Another schedule is warming up {recipe.slot} of this optimizer. Give "
                    "warmup= to only one of them, or detach() the other."
                )
        run = self._replace(recipe, optimizer, lambda: self._build(recipe, optimizer, saved, fresh))
        run.connect()
        if saved is not None:
            run.outlast_optimizer_load()
        self._recipe, self.loaded = recipe, None
        return run

    def skip_to(self, steps: int, epochs: int, initial: list[Any] | None = None) -> Run:
        """Move a run that has just started to a place for which nobody saved its state."""
        new = self.attached
        run = self._replace(
            new.recipe, new.optimizer, lambda: begin_late(new, steps, epochs, initial)
        )
        run.connect()
        return run

    def load(self, state: State) -> None:
        """Apply a state now if there is a run, and at the next start unless that run is going."""
        was_connected = self.run is not None and self.run.is_connected
        if self.run and self._recipe:
            self.start(self._recipe, self.run.optimizer, state)
        if not was_connected:
            self.detach()
            self.loaded = state

    def detach(self) -> None:
        if self.run:
            self.run.disconnect()

    def _replace(self, recipe: Recipe, optimizer: Optimizer, build: Callable[[], Run]) -> Run:
        """Put a new run in the place of the old one, which goes on if that fails."""
        with (
            all_or_nothing(optimizer.param_groups),
            without_warmup(optimizer, recipe.slot, but=self.run),
        ):
            run = build()
        self.detach()
        run.fit, self.run = self.run and self.run.fit, run
        return run

    def _build(
        self,
        recipe: Recipe,
        optimizer: Optimizer,
        saved: State | None,
        fresh: list[Group] | None,
    ) -> Run:
        old = self.run if self.run and self.run.optimizer is optimizer else None
        if saved is not None and "kind" in saved and not is_bare(saved):
            return resume(recipe, optimizer, saved, old.owned if old else (), fresh)
        if old and saved is not None:  # Such a state has no groups to start from.
            old.admit_new_groups()
            run = Run(recipe, optimizer, old.fresh, old.owned)
        else:
            if old and old.is_warming_up:
                old.refresh(1.0)
            run = Run(recipe, optimizer)
        if saved is not None and is_bare(saved):
            return resume_bare(run, saved)
        run.refresh()
        return run
