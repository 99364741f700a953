"""Two common schedules that torch lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from schedcb import _curves
from schedcb._core import check_choice
from schedcb._lengths import Length, LengthResolver
from schedcb._named import NamedSchedule, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class WarmupStableDecay(NamedSchedule):
    """Holds the value after the `warmup`, and decays it at the end of the run.

    The initial value is multiplied by `final_factor + (1 - final_factor) * f`. As `p` goes from 0
    to 1 over the decay, `f` is `1 - p` ("linear"), `(1 + cos(pi * p)) / 2` ("cosine") or
    `1 - sqrt(p)` ("sqrt"). It steps with the optimizer by default.

    Examples:
        >>> simulate(WarmupStableDecay(decay=4, warmup=2), initial=1.0, total_steps=7)
        [0.5, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]

    Args:
        decay: The length of the decay.
        final_factor: The final value, as a fraction of the initial value.
        shape: The curve of the decay.
        **options: The options of `Schedule`.
    """

    _scheduler_class = _curves.WarmupStableDecay
    _default_interval = "step"
    _lengths = ("decay",)

    def __init__(
        self,
        decay: Length = "10%",
        *,
        final_factor: float = 0.0,
        shape: Literal["linear", "cosine", "sqrt"] = "linear",
        **options: Unpack[Options],
    ) -> None:
        check_choice("shape", shape, tuple(_curves.SHAPES))
        super().__init__(options, decay=decay, final_factor=final_factor, shape=shape)
        if not 0 <= self._arguments["final_factor"] <= 1:
            raise ValueError(f"final_factor must be from 0 to 1, not {final_factor}.")

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        if resolver.span is None:
            raise resolver.unknown_length_error(type(self).__name__)
        return super()._resolve(resolver) | {"end": resolver.span}

    def _check_by_building(self) -> None:
        """Skip the check, because only the real run's length shows whether the decay fits."""


class InverseSqrt(NamedSchedule):
    """Sets the initial value times `sqrt(timescale / max(n, timescale))` for the n-th interval.

    With `warmup=` alone this is the schedule of the original Transformer, whose peak is the
    optimizer's rate. It steps with the optimizer by default.

    Examples:
        >>> simulate(InverseSqrt(warmup=4), initial=1.0, total_steps=16)[3::12]
        [1.0, 0.5]

    Args:
        timescale: Where the decay starts. By default that is the end of the warm-up.
        **options: The options of `Schedule`.
    """

    _scheduler_class = _curves.InverseSqrt
    _default_interval = "step"
    _lengths = ("timescale",)

    def __init__(self, timescale: Length | None = None, **options: Unpack[Options]) -> None:
        super().__init__(options, timescale=timescale)

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        if self._arguments["timescale"] is not None:
            return super()._resolve(resolver)
        warmup = resolver.count("warmup", self.warmup or 0)
        if resolver.interval == "epoch" and isinstance(self.warmup, int):  # An int counts steps.
            warmup = round(warmup / (resolver.run_length.steps_per_epoch or warmup or 1))
        return {"timescale": max(1, warmup)}
