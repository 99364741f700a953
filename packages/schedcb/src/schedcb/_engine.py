"""Starts, replaces and stops a schedule's `Run`, and holds a loaded state until it is needed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from schedcb._bare import is_bare, resume_bare
from schedcb._base_values import BaseValues
from schedcb._groups import Group, restore_on_error
from schedcb._plain import State, to_plain
from schedcb._resume import KEYS, VERSION, check_version, fast_forward, resume, state_of
from schedcb._run import Run, runs_on, without_warmup
from schedcb._spec import SchedulerSpec


def checked_state(state: object) -> State:
    """Check that `state` comes from a schedule or a bare torch scheduler, and return a copy."""
    if isinstance(state, Mapping):
        if is_bare(state):
            return dict(to_plain(dict(state)))
        if isinstance(state.get("version"), int):
            check_version(state)
            if state.keys() >= KEYS or len(state) == 1:
                return dict(to_plain(dict(state)))
    found = f"has the keys {list(state)}" if isinstance(state, Mapping) else f"is {state!r:.80}"
    raise ValueError(
        f"This is not the state of a schedule or of a torch scheduler: it {found}. Pass what "
        "state_dict() returned."
    )


def unwrap_optimizer(optimizer: object) -> Optimizer:
    """Return the optimizer that really steps, inside wrappers such as Fabric's and Opacus's."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A schedule needs a torch optimizer, not {type(optimizer).__name__}.")
    for inner in getattr(optimizer, "optimizer", None), *vars(optimizer).values():
        if inner is optimizer or not isinstance(inner, Optimizer):
            continue
        if inner.param_groups is optimizer.param_groups:
            return unwrap_optimizer(inner)
    return optimizer


class Engine:
    """Holds a schedule's current run, or a loaded state that waits for the next one.

    Pickles from 0.1.0 name this class and its attributes `run` and `loaded`, so keep those names.
    """

    # As the user declared it. The run's own spec may come from a saved state instead.
    _spec: SchedulerSpec | None = None

    def __init__(self, loaded: State | None = None) -> None:
        self.run: Run | None = None  # Kept after `detach`, so that it can be inspected and resumed.
        self.loaded = loaded

    def __getstate__(self) -> dict[str, Any]:
        """Leave the optimizer out, even if a schedule's subclass pickles all its attributes."""
        return vars(Engine(self.state_for_copy()))

    def state_for_copy(self) -> State | None:
        """Return what a copy resumes from once it is attached, or None before any run."""
        return self.state() if self.run or self.loaded else None

    @property
    def attached(self) -> Run:
        if self.run is None or not self.run.is_connected:
            raise RuntimeError("The schedule has no optimizer. Call attach(optimizer) first.")
        return self.run

    def state(self) -> State:
        if self.loaded is not None:
            return dict(to_plain(self.loaded))
        return state_of(self.run) if self.run else {"version": VERSION}

    def start(
        self,
        spec: SchedulerSpec,
        optimizer: Optimizer,
        saved: State | None,
        initial_groups: list[Group] | None = None,
    ) -> Run:
        """Build the scheduler, restore `saved` if it is given, and start counting steps."""
        old = self.run
        if old and old.is_connected and old.optimizer is not optimizer:
            raise RuntimeError(
                "The schedule is attached to another optimizer. Call detach() first, or make a "
                "schedule for each optimizer."
            )
        for other in runs_on(optimizer):
            shares_slot = other is not old and other.spec.slot == spec.slot
            if shares_slot and other.is_warming_up and spec.warmup:
                raise ValueError(
                    f"Another schedule is warming up {spec.slot} of this optimizer. Give "
                    "warmup= to only one of them, or detach() the other."
                )
        spec = replace(spec, base=self._base_values(spec, optimizer, resumes=saved is not None))
        run = self._replace(
            spec, optimizer, lambda: self._build(spec, optimizer, saved, initial_groups)
        )
        run.connect()
        if saved is not None:
            run.keep_values_on_optimizer_load()
        self._spec = spec
        self.loaded = None
        return run

    def skip_to(self, steps: int, epochs: int, initial: list[Any] | None = None) -> Run:
        """Fast-forward a run that has just started, when there is no saved state to resume from."""
        new = self.attached
        run = self._replace(
            new.spec, new.optimizer, lambda: fast_forward(new, steps, epochs, initial)
        )
        run.connect()
        return run

    def load(self, state: State) -> None:
        """Apply `state` to the run, if any. When detached, also keep it for the next start."""
        was_connected = self.run is not None and self.run.is_connected
        if self.run and self._spec:
            self.start(self._spec, self.run.optimizer, state)
        if not was_connected:
            self.detach()
            self.loaded = state

    def detach(self) -> None:
        if self.run:
            self.run.disconnect()

    def _base_values(
        self, spec: SchedulerSpec, optimizer: Optimizer, *, resumes: bool
    ) -> BaseValues | None:
        """Return the earliest sight of the optimizer: this schedule's, a driver's or a peer's."""
        if resumes and self.run and self.run.optimizer is optimizer:
            return self.run.spec.base
        peers = [run for run in runs_on(optimizer) if run is not self.run]
        seen = [spec.base, *(run.spec.base for run in peers if run.spec.slot == spec.slot)]
        return next(filter(None, seen), None) or BaseValues.of(optimizer, spec.slot)

    def _replace(self, spec: SchedulerSpec, optimizer: Optimizer, build: Callable[[], Run]) -> Run:
        """Replace the current run with `build()`. If that raises, the current run continues."""
        with (
            restore_on_error(optimizer.param_groups),
            without_warmup(optimizer, spec.slot, skip=self.run),
        ):
            run = build()
        self.detach()
        self.run = run
        return run

    def _build(
        self,
        spec: SchedulerSpec,
        optimizer: Optimizer,
        saved: State | None,
        initial_groups: list[Group] | None,
    ) -> Run:
        old = self.run if self.run and self.run.optimizer is optimizer else None
        if saved is not None and "kind" in saved and not is_bare(saved):
            return resume(
                spec, optimizer, saved, old.scheduled_slots if old else (), initial_groups
            )
        if old and saved is not None:  # A bare or empty state has no initial groups.
            old.add_new_groups()
            run = Run(spec, optimizer, old.initial_groups, old.scheduled_slots)
        else:
            if old and old.is_warming_up:
                old.rescale(1.0)
            run = Run(spec, optimizer)
        if saved is not None and is_bare(saved):
            return resume_bare(run, saved)
        run.rescale()
        return run
