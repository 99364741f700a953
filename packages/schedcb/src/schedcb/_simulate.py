"""A schedule's values without a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from schedcb._binding import as_rate
from schedcb._groups import StandIn
from schedcb._lengths import Extent, UnknownLengthError
from schedcb._run import Run
from schedcb._schedule import Schedule

Metrics = Sequence[float | Mapping[str, Any]]


def simulate(
    schedule: Schedule,
    *,
    initial: float,
    total_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    metrics: Metrics | None = None,
) -> list[float]:
    """Return the value that each optimizer step of a run would use. `schedule` stays as it is.

    If the run is given in epochs alone, there is one value for each epoch.

    Examples:
        >>> simulate(StepLR(2, gamma=0.5), initial=1.0, epochs=5)
        [1.0, 1.0, 0.5, 0.5, 0.25]

    Args:
        schedule: What to simulate, from its start.
        initial: The optimizer's own value of the scheduled parameter.
        total_steps: As for `attach`.
        epochs: As for `attach`. By default there is one for each of `metrics`.
        steps_per_epoch: As for `attach`.
        metrics: For a schedule with a monitor, each epoch's metric, or its metrics by name.
    """
    extent = extent_of(schedule, total_steps, epochs, steps_per_epoch, metrics)
    recipe = schedule._recipe(extent)
    total, each = extent.total_steps, extent.steps_per_epoch
    if total is None:
        if extent.epochs is None or recipe.interval == "step" or recipe.warmup:
            raise UnknownLengthError("A simulation", "run's total number of steps")
        total = extent.epochs
    elif each is None and recipe.interval == "epoch":
        raise UnknownLengthError("A simulation by epochs", "number of steps in an epoch")

    group, slot = as_rate(1.0), recipe.slot
    group[slot.key] = float(initial) if slot.element is None else (initial,) * (slot.element + 1)
    run = Run(recipe, StandIn([group]))
    run.refresh()
    values = []
    for step in range(total):
        while recipe.interval == "epoch" and step >= (run.epochs + 1) * (each or 1):
            if recipe.monitor is not None:
                run.observe(_metric(run, metrics))
            run.end_epoch()
        values.append(float(slot.get(run.optimizer.param_groups[0])))
        run.end_step()
    return values


def extent_of(
    schedule: Schedule,
    total_steps: int | None,
    epochs: int | None,
    steps_per_epoch: int | None,
    metrics: Metrics | None,
) -> Extent:
    if epochs is None and metrics is not None and not (total_steps and steps_per_epoch):
        epochs = len(metrics)
    return Extent.of(total_steps, epochs, steps_per_epoch).with_total(schedule.total_steps)


def _metric(run: Run, metrics: Metrics | None) -> float:
    if metrics is None or run.epochs >= len(metrics):
        raise ValueError(
            f"The schedule monitors {run.recipe.monitor!r}, and epoch {run.epochs} has no value "
            "for it. Pass metrics= with one for each epoch."
        )
    measured = metrics[run.epochs]
    return run.read(measured) if isinstance(measured, Mapping) else float(measured)
