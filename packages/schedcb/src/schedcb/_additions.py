"""Two common schedules that torch lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from schedcb import _curves
from schedcb._lengths import Length, Ruler
from schedcb._named import NamedSchedule, Options
from schedcb._schedule import check_choice

if TYPE_CHECKING:
    from typing_extensions import Unpack


class WarmupStableDecay(NamedSchedule):
    """Holds the value after the `warmup`, and takes it down at the end of the run.

    With `p` going from 0 to 1 over the decay, the share of the way down that is left is `1 - p`
    ("linear"), `(1 + cos(pi * p)) / 2` ("cosine") or `1 - sqrt(p)` ("sqrt"). It steps with the
    optimizer by default.

    Examples:
        >>> simulate(WarmupStableDecay(decay=4, warmup=2), initial=1.0, total_steps=7)
        [0.5, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]

    Args:
        decay: The length of the decay.
        final_factor: The share of the initial value that is left in the end.
        shape: The curve of the decay.
        **options: Those of `Schedule`.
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
        if not 0 <= final_factor <= 1:
            raise ValueError(f"final_factor must be from 0 to 1, not {final_factor}.")
        super().__init__(options, decay=decay, final_factor=final_factor, shape=shape)

    def _resolve(self, ruler: Ruler) -> dict[str, Any]:
        if ruler.span is None:
            raise ruler.unknown(type(self).__name__)
        return super()._resolve(ruler) | {"end": ruler.span}

    def _try_out(self) -> None:
        """Whether the decay fits shows only beside the real run."""


class InverseSqrt(NamedSchedule):
    """Sets the initial value times `sqrt(timescale / max(n, timescale))` for the n-th interval.

    With `warmup=` alone this is the schedule of the original Transformer, whose peak is the
    optimizer's rate. It steps with the optimizer by default.

    Examples:
        >>> simulate(InverseSqrt(warmup=4), initial=1.0, total_steps=16)[3::12]
        [1.0, 0.5]

    Args:
        timescale: Where the decay starts. By default that is the end of the warm-up.
        **options: Those of `Schedule`.
    """

    _scheduler_class = _curves.InverseSqrt
    _default_interval = "step"
    _lengths = ("timescale",)

    def __init__(self, timescale: Length | None = None, **options: Unpack[Options]) -> None:
        super().__init__(options, timescale=timescale)

    def _resolve(self, ruler: Ruler) -> dict[str, Any]:
        if self._arguments["timescale"] is not None:
            return super()._resolve(ruler)
        warmup = ruler.count("warmup", self.warmup or 0)
        if ruler.interval == "epoch" and isinstance(self.warmup, int):  # That counts steps.
            warmup = round(warmup / (ruler.extent.steps_per_epoch or warmup or 1))
        return {"timescale": max(1, warmup)}
