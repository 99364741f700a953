"""One built scheduler on one optimizer, and the optimizer hooks that step it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from schedcb import _natives, _timm
from schedcb._base_values import BaseValues
from schedcb._binding import Binding
from schedcb._groups import (
    LR,
    DummyOptimizer,
    Group,
    Slot,
    call_keeping_types,
    changed_slots,
    hyperparameters,
    slots,
    write,
)
from schedcb._inspection import describe, extend_lists, slots_set_by
from schedcb._plain import to_plain
from schedcb._refusals import check_capture, check_not_spent, is_capturing
from schedcb._samples import Samples
from schedcb._spec import SchedulerSpec
from schedcb._torch_compat import allow_stepping, follow


def runs_on(optimizer: Optimizer) -> list["Run"]:
    """Return the runs that are connected to `optimizer`. The list is stored on the optimizer."""
    runs: list[Run] = vars(optimizer).setdefault("_schedcb_runs", [])
    return runs


@contextlib.contextmanager
def without_warmup(optimizer: Optimizer, slot: Slot, *, skip: "Run | None") -> Iterator[None]:
    """Undo other runs' warm-up of `slot` inside the block, so that no scheduler sees it."""
    others = [run for run in runs_on(optimizer) if run is not skip and run.spec.slot == slot]
    warming_up = [run for run in others if run.is_warming_up]
    for run in warming_up:
        run.rescale(1.0)
    try:
        yield
    finally:
        for run in warming_up:
            run.rescale()


class Run:
    """A built scheduler and its position in the training run.

    Args:
        spec: What to build.
        optimizer: What to build it on.
        initial_groups: The groups of `binding.view` before any schedule changed them. By default
            these are the current groups.
        stale_slots: The slots that an earlier scheduler set. They are reset to `initial_groups`.
    """

    def __init__(
        self,
        spec: SchedulerSpec,
        optimizer: Optimizer,
        initial_groups: list[Group] | None = None,
        stale_slots: Iterable[Slot] = (),
    ) -> None:
        self.spec = spec
        self.optimizer = optimizer
        self.binding = Binding(optimizer, spec.slot)
        self.initial_groups = (
            to_plain(initial_groups) if initial_groups else hyperparameters(self.groups)
        )
        self.added_at = [0] * len(self.initial_groups)  # The position at which each was added.
        self.steps = 0  # Optimizer steps so far.
        self.step_offset = 0  # The part of `steps` that a new `tokens_per_step` has added.
        self.epochs = 0
        self.position = 0  # Scheduler steps so far.
        self.is_shared = False  # Whether another schedule has set the same value.
        self.base = (spec.base or BaseValues.of(optimizer, spec.slot)).record()
        self.pending_metric: float | None = None  # Measured, but not yet given to the scheduler.
        self._unread_steps: Tensor | int = 0  # Counted on the device, and not yet in `steps`.
        self._is_in_step = False
        self._is_unchecked = True
        self._peers = runs_on(optimizer)
        self._natives: list[LRScheduler] | None = None  # Searched for once, and only if need be.
        self._handles: list[RemovableHandle] = []
        self._restored: tuple[tuple[int, int], list[Group], list[Any]] | None = None
        self._stale_slots = list(stale_slots)
        self._build()
        self.samples = Samples(self.scheduler)

    @property
    def groups(self) -> list[Group]:
        """The groups that the scheduler works on."""
        return self.binding.view.param_groups

    @property
    def optimizer_slots(self) -> list[Slot]:
        """The slots that the schedule sets in the real optimizer."""
        return self.scheduled_slots if self.spec.slot == LR else [self.spec.slot]

    @property
    def is_connected(self) -> bool:
        return bool(self._handles)

    @property
    def is_warming_up(self) -> bool:
        return self.steps + 1 < self.spec.warmup

    def connect(self) -> None:
        self.disconnect()
        for run in self._peers:
            if run.spec.slot == self.spec.slot:
                run.is_shared = True
                self.is_shared = True
        self._peers.append(self)
        hooks = self._before_step, self._after_step, self._after_optimizer_load
        self._handles = follow(self.optimizer, *hooks)

    def disconnect(self) -> None:
        if self._handles:
            self._peers.remove(self)
        while self._handles:
            self._handles.pop().remove()

    def end_step(self) -> None:
        self.steps += 1
        if self.spec.interval == "step":
            self._advance()
        elif self.steps < self.spec.warmup:
            self.rescale()

    def end_epoch(self) -> None:
        if self.spec.interval == "epoch" and self.spec.monitor is None:
            self.add_new_groups()
            self._advance()
        self.epochs += 1

    def read_metric(self, metrics: Mapping[str, Any]) -> float:
        """Return the monitored metric."""
        monitor = str(self.spec.monitor)
        if monitor not in metrics:
            raise KeyError(
                f"The schedule monitors {monitor!r}, which is not among the metrics: "
                f"{sorted(map(str, metrics))}. Report it, or pass one of those as monitor=."
            )
        metric = metrics[monitor]
        return float(metric.detach() if isinstance(metric, Tensor) else metric)

    def step_with_metric(self, metric: float) -> None:
        self.add_new_groups()
        self._advance((metric,))
        self.pending_metric = None

    def counted_steps(self) -> int:
        self.steps += int(self._unread_steps)
        self._unread_steps = 0
        return self.steps

    def rescale(self, factor: float | None = None) -> None:
        """Give the optimizer the scheduler's values times `factor`, by default the warm-up's."""
        self.add_new_groups()
        self._unapply()
        self.binding.apply(self._warmup_factor() if factor is None else factor)

    def replay(self, position: int) -> None:
        """Step a new scheduler to `position`."""
        while self.position < position:
            self._call_step(())
            self.position += 1
            if self.position in self.added_at:
                groups = zip(self.groups, self.initial_groups, self.added_at, strict=True)
                for group, initial, added_at in groups:
                    if added_at == self.position:
                        LR.put(group, initial["lr"])

    def keep_values_on_optimizer_load(self) -> None:
        """Keep the current values even if the optimizer's state is loaded before the next step."""
        progress = self.steps, self.position
        self._restored = progress, hyperparameters(self.groups), self.binding.effective_values()

    def add_new_groups(self) -> None:
        """Extend the scheduler to the groups that `add_param_group` added since it was built."""
        if len(self.optimizer.param_groups) > len(self.initial_groups):
            with without_warmup(self.optimizer, self.spec.slot, skip=self):
                self._extend_scheduler(len(self.initial_groups))

    def _extend_scheduler(self, known: int) -> None:
        self.binding.add_new_groups(known)
        added = self.groups[known:]
        initial_groups = self.initial_groups + hyperparameters(added)
        dummy = DummyOptimizer(initial_groups, self.binding.view.defaults)
        try:
            rebuilt = self.spec.build(dummy, self.spec.arguments)
        except ValueError as error:
            raise ValueError(
                f"The schedule can't be extended to the new param group: {error}. Pass single "
                "values as its arguments, not lists with one value per group."
            ) from error
        extend_lists(self.scheduler, rebuilt, known, len(initial_groups))
        # The scheduler has new lists of functions now.
        self.samples = Samples(self.scheduler)
        for group, source in zip(added, dummy.param_groups[known:], strict=True):
            group.update(
                {key: to_plain(value) for key, value in source.items() if key not in group}
            )
        self.initial_groups = initial_groups
        self.added_at += [self.position] * len(added)
        self.initial_state = describe(rebuilt, dummy.param_groups, self.scheduled_slots)
        self.binding.store_initial_values()
        self.rescale()

    def _build(self) -> None:
        groups = self.groups
        stale_slots = self._stale_slots
        found = hyperparameters(groups)
        write(groups, found, [LR])  # Convert NumPy rates to floats, as a resumed run will have.
        for group, initial in zip(groups, self.initial_groups, strict=True):
            write([group], [initial], [*stale_slots, *changed_slots(group, initial)])
        before = hyperparameters(groups)
        allow_stepping(self.binding.view)
        build = self.spec.build
        arguments = self.spec.arguments
        self.scheduler = call_keeping_types(groups, build, (self.binding.view, arguments))
        _natives.mark_as_built(self.scheduler, self.binding.view)
        is_timm = _timm.is_timm(self.scheduler)
        spec = self.spec
        self._step_to = (
            _timm.stepper(self.scheduler, spec.interval, spec.monitor) if is_timm else None
        )
        self.scheduled_slots = slots_set_by(self.scheduler, before, groups)
        write(groups, hyperparameters(groups), self.scheduled_slots)  # Convert NumPy values too.
        self.initial_state = describe(self.scheduler, groups, self.scheduled_slots)
        # Put back the values that this scheduler does not set.
        for group, old in zip(groups, found, strict=True):
            write([group], [old], set(slots(old)).difference(self.scheduled_slots, stale_slots))
        self.binding.store_initial_values()

    def _warmup_factor(self) -> float:
        count = self.steps + 1
        warmup = self.spec.warmup
        return count / warmup if count < warmup else 1.0

    def _unapply(self) -> None:
        if self.binding.is_warmup_overwritten():
            if self._natives is None:
                self._natives = _natives.native_schedulers(self.optimizer)
            _natives.check_not_set_by(self._natives, self.binding.effective_values())
        self.binding.unapply()

    def _advance(self, metric: tuple[float, ...] = ()) -> None:
        if self.is_shared and any(run.is_warming_up for run in self._peers):
            with without_warmup(self.optimizer, self.spec.slot, skip=self):
                self._step_scheduler(metric)
        else:
            self._step_scheduler(metric)

    def _step_scheduler(self, metric: tuple[float, ...]) -> None:
        binding = self.binding
        if is_indirect := binding.is_indirect:
            self._unapply()
        try:
            self._call_step(metric)
        finally:
            if is_indirect:
                binding.apply(self._warmup_factor())
        self.position += 1

    def _call_step(self, metric: tuple[float, ...]) -> None:
        groups = self.binding.view.param_groups
        if self._step_to is not None:
            call_keeping_types(groups, self._step_to, (self.position + 1, *metric))
        elif self.samples.values:
            arguments = self.position + 1, self.scheduler.step, *metric
            call_keeping_types(groups, self.samples.record, arguments)
        else:
            call_keeping_types(groups, self.scheduler.step, metric)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_capturing():
            counts_steps = self.spec.interval == "step" or self.is_warming_up
            check_capture(optimizer, self.optimizer_slots, counts_steps=counts_steps)
        if len(optimizer.param_groups) != len(self.initial_groups):
            self.add_new_groups()
        if self._is_unchecked:
            self._check_first_step()
        self._is_in_step = True

    def _check_first_step(self) -> None:
        """This waits for a step, because a state may yet be loaded into a new schedule."""
        if not self.steps and not self.is_shared:
            check_not_spent(
                self.spec.slot, self.initial_groups, self.binding.unscaled(), self._first_values
            )
        self._is_unchecked = False

    def _first_values(self, groups: list[Group]) -> list[Any]:
        dummy = DummyOptimizer(groups, self.binding.view.defaults)
        self.spec.build(dummy, self.spec.arguments)
        return [group["lr"] for group in dummy.param_groups]

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_in_step:  # The hooks run twice where `step` calls `super().step`.
            return
        self._is_in_step = False
        # GradScaler calls a fused optimizer even on overflow, and sets this flag to skip the step.
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None:
            self.end_step()
        elif self.spec.interval == "epoch" and not self.is_warming_up:
            self._unread_steps += (found_inf == 0) * 1  # Reading the flag would sync the device.
        elif not found_inf:
            self.end_step()

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        if self._restored and self._restored[0] == (self.counted_steps(), self.position):
            _, groups, effective = self._restored
            if len(effective) == len(optimizer.param_groups):
                write(self.groups, groups, self.scheduled_slots + self._stale_slots)
                for group, value in zip(optimizer.param_groups, effective, strict=True):
                    self.spec.slot.put(group, value)
                self.binding.store_initial_values()
