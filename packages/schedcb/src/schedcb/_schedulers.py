"""One schedule for each scheduler of torch: the same name and arguments, without the optimizer.

An argument that counts steps or epochs may also be a length such as "3ep", "10%" or "2B tokens".
The options after the arguments are those of `Schedule`.
"""

# ruff: noqa: N803  (names such as T_max are torch's)

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch.optim import lr_scheduler

from schedcb import _curves
from schedcb._core import check_choice
from schedcb._lengths import Count, Length, LengthResolver, in_steps, tokens_in
from schedcb._named import CommonOptions, NamedSchedule, Options
from schedcb._values import listed, whole_number

if TYPE_CHECKING:
    from typing_extensions import Unpack

Factor = Callable[[int], float]
PerGroup = float | Sequence[float]
_CYCLE_LENGTH = "total_steps", "epochs", "steps_per_epoch"


class LambdaLR(NamedSchedule):
    """Sets the initial value times `lr_lambda(position)`."""

    _scheduler_class = lr_scheduler.LambdaLR

    def __init__(
        self, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1, **options: Unpack[Options]
    ) -> None:
        super().__init__(options, lr_lambda=lr_lambda, last_epoch=last_epoch)


class MultiplicativeLR(NamedSchedule):
    """Multiplies the value by `lr_lambda(position)` at each interval."""

    _scheduler_class = lr_scheduler.MultiplicativeLR

    def __init__(
        self, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1, **options: Unpack[Options]
    ) -> None:
        super().__init__(options, lr_lambda=lr_lambda, last_epoch=last_epoch)


class StepLR(NamedSchedule):
    """Multiplies the value by `gamma` every `step_size` intervals."""

    _scheduler_class = lr_scheduler.StepLR
    _lengths = ("step_size",)

    def __init__(
        self,
        step_size: Length,
        gamma: float = 0.1,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, step_size=step_size, gamma=gamma, last_epoch=last_epoch)


class MultiStepLR(NamedSchedule):
    """Multiplies the value by `gamma` at each milestone."""

    _scheduler_class = lr_scheduler.MultiStepLR
    _lengths = ("milestones",)

    def __init__(
        self,
        milestones: Iterable[Length],
        gamma: float = 0.1,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            options, milestones=listed("milestones", milestones), gamma=gamma, last_epoch=last_epoch
        )


class ConstantLR(NamedSchedule):
    """Scales the value by `factor` for the first `total_iters` intervals."""

    _scheduler_class = lr_scheduler.ConstantLR
    _lengths = ("total_iters",)

    def __init__(
        self,
        factor: float = 1.0 / 3,
        total_iters: Length | None = 5,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, factor=factor, total_iters=total_iters, last_epoch=last_epoch)


class LinearLR(NamedSchedule):
    """Scales the value by a factor that changes linearly over `total_iters` intervals."""

    _scheduler_class = lr_scheduler.LinearLR
    _lengths = ("total_iters",)

    def __init__(
        self,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        total_iters: Length | None = 5,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            options,
            start_factor=start_factor,
            end_factor=end_factor,
            total_iters=total_iters,
            last_epoch=last_epoch,
        )


class ExponentialLR(NamedSchedule):
    """Multiplies the value by `gamma` at each interval."""

    _scheduler_class = lr_scheduler.ExponentialLR

    def __init__(self, gamma: float, last_epoch: int = -1, **options: Unpack[Options]) -> None:
        super().__init__(options, gamma=gamma, last_epoch=last_epoch)


class PolynomialLR(NamedSchedule):
    """Decays the value to zero over `total_iters` intervals, along a polynomial."""

    _scheduler_class = lr_scheduler.PolynomialLR
    _lengths = ("total_iters",)

    def __init__(
        self,
        total_iters: Length | None = 5,
        power: float = 1.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, total_iters=total_iters, power=power, last_epoch=last_epoch)


class CosineAnnealingLR(NamedSchedule):
    """Anneals the value to `eta_min` along a cosine, over `T_max` or by default the whole run."""

    _scheduler_class = lr_scheduler.CosineAnnealingLR
    _lengths = ("T_max",)

    def __init__(
        self,
        T_max: Length | None = None,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, T_max=T_max, eta_min=eta_min, last_epoch=last_epoch)


class CosineAnnealingWarmRestarts(NamedSchedule):
    """Repeats a cosine decay. The first lasts `T_0`, and each later one `T_mult` times as long."""

    _scheduler_class = lr_scheduler.CosineAnnealingWarmRestarts
    _lengths = ("T_0",)

    def __init__(
        self,
        T_0: Length,
        T_mult: Count = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, T_0=T_0, T_mult=T_mult, eta_min=eta_min, last_epoch=last_epoch)


class CyclicLR(NamedSchedule):
    """Moves the value between `base_lr` and `max_lr`. It steps with the optimizer by default."""

    _scheduler_class = lr_scheduler.CyclicLR
    _default_interval = "step"
    _lengths = ("step_size_up", "step_size_down")

    def __init__(
        self,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: Length = 2000,
        step_size_down: Length | None = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        check_choice("scale_mode", scale_mode, ("cycle", "iterations"))
        super().__init__(
            options,
            base_lr=base_lr,
            max_lr=max_lr,
            step_size_up=step_size_up,
            step_size_down=step_size_up if step_size_down is None else step_size_down,
            mode=mode,
            gamma=gamma,
            scale_fn=scale_fn,
            scale_mode=scale_mode,
            cycle_momentum=cycle_momentum,
            base_momentum=base_momentum,
            max_momentum=max_momentum,
            last_epoch=last_epoch,
        )


class OneCycleLR(NamedSchedule):
    """Takes the value up to `max_lr` and down again. It steps with the optimizer by default.

    The cycle lasts `total_steps` intervals, by default the whole run. After that the schedule keeps
    its last values.
    """

    _scheduler_class = _curves.OneCycleLR
    _default_interval = "step"
    _lengths = ("total_steps",)

    def __init__(
        self,
        max_lr: PerGroup,
        total_steps: Length | None = None,
        epochs: Count | None = None,
        steps_per_epoch: Count | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            options,
            max_lr=max_lr,
            total_steps=total_steps,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            pct_start=pct_start,
            anneal_strategy=anneal_strategy,
            cycle_momentum=cycle_momentum,
            base_momentum=base_momentum,
            max_momentum=max_momentum,
            div_factor=div_factor,
            final_div_factor=final_div_factor,
            three_phase=three_phase,
            last_epoch=last_epoch,
        )
        steps, epochs, steps_per_epoch = map(self._arguments.get, _CYCLE_LENGTH)
        if self.interval == "step":
            steps = in_steps(steps)
        is_absolute = not isinstance(steps, str) or tokens_in(steps) is not None
        if self.interval == "step" and is_absolute:
            # torch's `total_steps` argument also serves as the `total_steps` option of `Schedule`.
            self.total_steps = steps or (
                whole_number("epochs", epochs * steps_per_epoch, least=1)
                if epochs and steps_per_epoch
                else None
            )

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        arguments = dict(self._arguments)
        length, epochs, per_epoch = map(arguments.pop, _CYCLE_LENGTH)
        if length is None and per_epoch is not None:
            in_epochs = LengthResolver(resolver.run_length, "epoch")
            length = per_epoch * in_epochs.count("epochs", epochs)
        elif length is None and epochs is not None:
            length = f"{whole_number('epochs', epochs, least=1)}ep"
        return arguments | {"total_steps": resolver.count("total_steps", length)}


class ReduceLROnPlateau(NamedSchedule):
    """Multiplies the value by `factor` when `monitor` stalls for more than `patience` checks."""

    _scheduler_class = lr_scheduler.ReduceLROnPlateau

    def __init__(
        self,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: Count = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: Count = 0,
        min_lr: PerGroup = 0,
        eps: float = 1e-8,
        *,
        monitor: str = "val_loss",
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be the name of a metric, not {monitor!r}.")
        super().__init__(
            options,
            monitor,
            mode=mode,
            factor=factor,
            patience=patience,
            threshold=threshold,
            threshold_mode=threshold_mode,
            cooldown=cooldown,
            min_lr=min_lr,
            eps=eps,
        )
