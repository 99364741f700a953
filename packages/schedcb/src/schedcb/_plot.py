"""Plots a schedule. This is the only module that uses matplotlib."""

from __future__ import annotations

from typing import TYPE_CHECKING

from schedcb._groups import Slot
from schedcb._schedule import Schedule
from schedcb._simulate import Metrics, run_length_of, simulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(
    schedule: Schedule,
    *,
    initial: float,
    total_steps: int | str | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    metrics: Metrics | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the values of `simulate` on `ax`, or in a new figure, and return the axes."""
    values = simulate(
        schedule,
        initial=initial,
        total_steps=total_steps,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        metrics=metrics,
    )
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(
                "schedcb.plot needs matplotlib. Install the `plot` extra of schedcb, or run "
                "`pip install matplotlib`."
            ) from error
        _, ax = pyplot.subplots()
    run_length = run_length_of(schedule, total_steps, epochs, steps_per_epoch, metrics)
    ax.plot(values, drawstyle="steps-post", label=type(schedule).__name__)
    ax.set_xlabel("epoch" if run_length.total_steps is None else "optimizer step")
    ax.set_ylabel(str(Slot.of(schedule.param)))
    return ax
