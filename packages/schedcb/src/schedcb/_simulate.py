"""Computes a schedule's values without a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from schedcb._binding import dummy_group
from schedcb._groups import DummyOptimizer
from schedcb._lengths import RunLength, UnknownLengthError
from schedcb._run import Run
from schedcb._schedule import Schedule

Metrics = Sequence[float | Mapping[str, Any]]


def simulate(
    schedule: Schedule,
    *,
    initial: float,
    total_steps: int | str | None = None,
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
        initial: The scheduled parameter's value in the optimizer, such as its `lr`.
        total_steps: As for `attach`.
        epochs: As for `attach`. It defaults to the length of `metrics`.
        steps_per_epoch: As for `attach`.
        metrics: For a schedule with a monitor, one entry per epoch: a number, or metrics by name.
    """
    run_length = run_length_of(schedule, total_steps, epochs, steps_per_epoch, metrics)
    spec = schedule._scheduler_spec(run_length)
    total = run_length.total_steps
    per_epoch = run_length.steps_per_epoch
    if total is None:
        if run_length.epochs is None or spec.interval == "step" or spec.warmup:
            raise UnknownLengthError("A simulation", "run's total number of steps")
        total = run_length.epochs
    elif per_epoch is None and spec.interval == "epoch":
        raise UnknownLengthError("A simulation by epochs", "number of steps in an epoch")

    group = dummy_group(1.0)
    slot = spec.slot
    group[slot.key] = float(initial) if slot.element is None else (initial,) * (slot.element + 1)
    run = Run(spec, DummyOptimizer([group]))
    run.rescale()
    values = []
    for step in range(total):
        while spec.interval == "epoch" and step >= (run.epochs + 1) * (per_epoch or 1):
            if spec.monitor is not None:
                run.step_with_metric(_metric(run, metrics))
            run.end_epoch()
        values.append(float(slot.get(run.optimizer.param_groups[0])))
        run.end_step()
    return values


def run_length_of(
    schedule: Schedule,
    total_steps: int | str | None,
    epochs: int | None,
    steps_per_epoch: int | None,
    metrics: Metrics | None,
) -> RunLength:
    if epochs is None and metrics is not None and not (total_steps and steps_per_epoch):
        epochs = len(metrics)
    given = RunLength.of(schedule._steps_in(total_steps), epochs, steps_per_epoch)
    return given.with_total(schedule._steps_in(schedule.total_steps))


def _metric(run: Run, metrics: Metrics | None) -> float:
    if metrics is None or run.epochs >= len(metrics):
        raise ValueError(
            f"The schedule monitors {run.spec.monitor!r}, and epoch {run.epochs} has no value "
            "for it. Pass metrics= with one for each epoch."
        )
    measured = metrics[run.epochs]
    return run.read_metric(measured) if isinstance(measured, Mapping) else float(measured)
