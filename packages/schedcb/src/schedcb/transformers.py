"""Schedules for the Trainer of Hugging Face's transformers."""

from typing import TypeVar

from schedcb._drivers._trainer import add_schedule
from schedcb._schedule import Schedule

__all__ = ["prepare_trainer"]

_T = TypeVar("_T")


def prepare_trainer(trainer: _T, schedule: Schedule) -> _T:
    """Run a schedule under a Trainer, and keep its state in the Trainer's checkpoints.

    A schedule for the learning rate replaces the Trainer's own, and its warm-up. Call it again to
    add a schedule for another `param`.

    Args:
        trainer: A `transformers.Trainer` or an instance of a subclass. It is changed in place.
        schedule: The schedule to run. It gets the run's length from the Trainer. If it monitors a
            metric, it steps after each evaluation.

    Returns:
        The same Trainer.
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"prepare_trainer takes a schedule from schedcb, such as StepLR(3), not {schedule!r}."
        )
    add_schedule(trainer, schedule)
    return trainer
