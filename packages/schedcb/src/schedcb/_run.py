"""The engine: one scheduler on one optimizer, and the moments at which it steps."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from schedcb._binding import Binding
from schedcb._groups import (
    RATE,
    Group,
    Slot,
    StandIn,
    call_keeping_types,
    changed_slots,
    hyperparameters,
    slots,
    write,
)
from schedcb._inspection import describe, extend_lists, slots_set_by
from schedcb._lengths import Interval
from schedcb._plain import plain
from schedcb._torch_compat import allow_stepping

OnChange = Literal["warn", "error", "adopt"]


@dataclass(frozen=True)
class Recipe:
    """A schedule with all its lengths resolved."""

    build: Callable[[Optimizer, dict[str, Any]], Any]
    arguments: dict[str, Any]
    slot: Slot
    interval: Interval
    warmup: int
    monitor: str | None
    on_change: OnChange
    steps_per_epoch: Fraction | None

    def steps_in(self, epochs: int) -> int:
        """Estimate the steps of past epochs. If nothing tells, the warm-up counts as over."""
        return int(epochs * (self.steps_per_epoch or self.warmup))


def runs_on(optimizer: Optimizer) -> list["Run"]:
    """Return the list, kept on the optimizer, of the runs that count its steps."""
    runs: list[Run] = vars(optimizer).setdefault("_schedcb_runs", [])
    return runs


@contextlib.contextmanager
def without_warmup(optimizer: Optimizer, slot: Slot, *, but: "Run | None") -> Iterator[None]:
    """Lift the ramp that another schedule has put on a slot, so that no scheduler sees it."""
    others = [run for run in runs_on(optimizer) if run is not but and run.recipe.slot == slot]
    ramping = [run for run in others if run.is_warming_up]
    for run in ramping:
        run.refresh(1.0)
    try:
        yield
    finally:
        for run in ramping:
            run.refresh()


class Run:
    """A built scheduler and its place in the run.

    Args:
        recipe: What to build.
        optimizer: What to build it on.
        fresh: The groups of `binding.view` as they were before any schedule, if they have moved.
        stale: The slots that an earlier scheduler has set. They go back to `fresh`.
    """

    def __init__(
        self,
        recipe: Recipe,
        optimizer: Optimizer,
        fresh: list[Group] | None = None,
        stale: Iterable[Slot] = (),
    ) -> None:
        self.recipe, self.optimizer = recipe, optimizer
        self.binding = Binding(optimizer, recipe.slot)
        self.fresh = plain(fresh) if fresh else hyperparameters(self.groups)
        self.joined = [0] * len(self.fresh)  # The position at which each group was added.
        self.steps = self.epochs = 0  # Those of the optimizer and of the trainer.
        self.position = 0  # The steps of the scheduler.
        self.is_shared = False  # Whether another schedule has set the same value.
        self.fit: object = None  # Under Poutyne, a token for the `fit` that this belongs to.
        self._unread_steps: Tensor | int = 0
        self._is_in_step = False
        self._peers = runs_on(optimizer)
        self._handles: list[RemovableHandle] = []
        self._restored: tuple[tuple[int, int], list[Group], list[Any]] | None = None
        self._stale = list(stale)
        self._build()

    @property
    def groups(self) -> list[Group]:
        """The groups that the scheduler works on."""
        return self.binding.view.param_groups

    @property
    def is_connected(self) -> bool:
        return bool(self._handles)

    @property
    def is_warming_up(self) -> bool:
        return self.steps + 1 < self.recipe.warmup

    def connect(self) -> None:
        self.disconnect()
        for run in self._peers:
            if run.recipe.slot == self.recipe.slot:
                run.is_shared = self.is_shared = True
        self._peers.append(self)
        self._handles = [
            self.optimizer.register_step_pre_hook(self._before_step),
            self.optimizer.register_step_post_hook(self._after_step),
            self.optimizer.register_load_state_dict_post_hook(self._after_optimizer_load),
        ]

    def disconnect(self) -> None:
        if self._handles:
            self._peers.remove(self)
        while self._handles:
            self._handles.pop().remove()

    def end_step(self) -> None:
        self.steps += 1
        if self.recipe.interval == "step":
            self._advance()
        elif self.steps < self.recipe.warmup:
            self.refresh()

    def end_epoch(self) -> None:
        if self.recipe.interval == "epoch" and self.recipe.monitor is None:
            self.admit_new_groups()
            self._advance()
        self.epochs += 1

    def read(self, metrics: Mapping[str, Any]) -> float:
        """Return the monitored metric."""
        monitor = str(self.recipe.monitor)
        if monitor not in metrics:
            raise KeyError(
                f"The schedule monitors {monitor!r}, which is not among the metrics: "
                f"{sorted(map(str, metrics))}. Report it, or pass one of those as monitor=."
            )
        metric = metrics[monitor]
        return float(metric.detach() if isinstance(metric, Tensor) else metric)

    def observe(self, metric: float) -> None:
        self.admit_new_groups()
        self._advance((metric,))

    def counted_steps(self) -> int:
        self.steps += int(self._unread_steps)
        self._unread_steps = 0
        return self.steps

    def refresh(self, factor: float | None = None) -> None:
        """Scale the scheduler's values anew, by the ramp unless a factor is given."""
        self.admit_new_groups()
        self.binding.withdraw()
        self.binding.publish(self._ramp() if factor is None else factor)

    def replay(self, position: int) -> None:
        """Step a new scheduler to `position`."""
        while self.position < position:
            call_keeping_types(self.groups, self.scheduler.step, ())
            self.position += 1
            if self.position in self.joined:
                for group, fresh, joined in zip(self.groups, self.fresh, self.joined, strict=True):
                    if joined == self.position:
                        RATE.put(group, fresh["lr"])

    def outlast_optimizer_load(self) -> None:
        """Keep the present values even if the optimizer's state is loaded before the next step."""
        place = self.steps, self.position
        self._restored = place, hyperparameters(self.groups), self.binding.shown()

    def admit_new_groups(self) -> None:
        """Have the scheduler take in what `add_param_group` added, as if it had been there."""
        if len(self.optimizer.param_groups) > len(self.fresh):
            with without_warmup(self.optimizer, self.recipe.slot, but=self):
                self._admit(len(self.fresh))

    def _admit(self, known: int) -> None:
        self.binding.add_new_groups(known)
        added = self.groups[known:]
        fresh = self.fresh + hyperparameters(added)
        stand_in = StandIn(fresh, self.binding.view.defaults)
        try:
            wider = self.recipe.build(stand_in, self.recipe.arguments)
        except ValueError as error:
            raise ValueError(
                f"The schedule can't take in the new param group: {error}. Give it single values, "
                "and not lists with one for each group."
            ) from error
        extend_lists(self.scheduler, wider, known, len(fresh))
        for group, source in zip(added, stand_in.param_groups[known:], strict=True):
            group.update({key: plain(value) for key, value in source.items() if key not in group})
        self.fresh = fresh
        self.joined += [self.position] * len(added)
        self.start = describe(wider, stand_in.param_groups, self.owned)
        self.binding.publish_initial_values()
        self.refresh()

    def _build(self) -> None:
        groups, stale = self.groups, self._stale
        found = hyperparameters(groups)
        write(groups, found, [RATE])  # As a plain number, which is what a resumed run will have.
        for group, fresh in zip(groups, self.fresh, strict=True):
            write([group], [fresh], [*stale, *changed_slots(group, fresh)])
        before = hyperparameters(groups)
        allow_stepping(self.binding.view)
        build, arguments = self.recipe.build, self.recipe.arguments
        self.scheduler = call_keeping_types(groups, build, (self.binding.view, arguments))
        self.owned = slots_set_by(self.scheduler, before, groups)
        write(groups, hyperparameters(groups), self.owned)  # As plain numbers.
        self.start = describe(self.scheduler, groups, self.owned)
        for group, old in zip(groups, found, strict=True):  # The rest is other people's.
            write([group], [old], set(slots(old)).difference(self.owned, stale))
        self.binding.publish_initial_values()

    def _ramp(self) -> float:
        count, warmup = self.steps + 1, self.recipe.warmup
        return count / warmup if count < warmup else 1.0

    def _advance(self, metric: tuple[float, ...] = ()) -> None:
        if self.is_shared and any(run.is_warming_up for run in self._peers):
            with without_warmup(self.optimizer, self.recipe.slot, but=self):
                self._step_scheduler(metric)
        else:
            self._step_scheduler(metric)

    def _step_scheduler(self, metric: tuple[float, ...]) -> None:
        binding = self.binding
        if is_indirect := binding.is_indirect:
            binding.withdraw()
        try:
            call_keeping_types(binding.view.param_groups, self.scheduler.step, metric)
        finally:
            if is_indirect:
                binding.publish(self._ramp())
        self.position += 1

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._is_in_step = True
        if len(optimizer.param_groups) != len(self.fresh):
            self.admit_new_groups()

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_in_step:  # The hooks run twice where `step` calls `super().step`.
            return
        self._is_in_step = False
        # Under AMP a fused optimizer is always called, and told by this flag to do nothing.
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None:
            self.end_step()
        elif self.recipe.interval == "epoch" and not self.is_warming_up:
            self._unread_steps += (found_inf == 0) * 1  # Reading it would wait for the device.
        elif not found_inf:
            self.end_step()

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        if self._restored and self._restored[0] == (self.counted_steps(), self.position):
            _, groups, shown = self._restored
            if len(shown) == len(optimizer.param_groups):
                write(self.groups, groups, self.owned + self._stale)
                for group, value in zip(optimizer.param_groups, shown, strict=True):
                    self.recipe.slot.put(group, value)
                self.binding.publish_initial_values()
