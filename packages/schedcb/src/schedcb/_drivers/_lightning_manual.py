"""Refuses lengths that count one optimizer step per batch, if manual optimization takes others."""

from typing import Any

from schedcb._core import BaseSchedule
from schedcb._groups import DummyOptimizer
from schedcb._lengths import RunLength, UnknownLengthError


class StepCheck:
    """Compares the optimizer's steps with the batches.

    Attributes:
        has_tried: Whether this batch has called `step`. A step that AMP then skips is no mismatch.
    """

    def __init__(self, schedule: BaseSchedule) -> None:
        self.has_tried = False
        self._schedule = schedule
        self._steps_before = 0
        self._surplus = 0  # Steps minus batches.
        self._is_settled = False  # Whether the lengths have turned out not to depend on it.

    def begin_batch(self) -> None:
        self.has_tried = False
        self._steps_before = self._schedule._engine.attached.steps

    def end_batch(self, trainer: Any) -> None:
        steps = self._schedule._engine.attached.steps
        self._surplus += max(steps - self._steps_before, self.has_tried) - 1
        # A loop may skip a bad batch now and then, as AMP does.
        if self._is_settled or abs(self._surplus) <= max(2, steps / 10):
            return
        if not self._holds_at_any_pace(trainer):
            raise ValueError(
                f"The lengths of the {type(self._schedule).__name__} assume one optimizer step for "
                f"each batch, and training_step takes {'more' if self._surplus > 0 else 'fewer'}. "
                "Give the schedule the real number as total_steps=, and other lengths in steps or "
                "percent."
            )
        self._is_settled = True

    def _holds_at_any_pace(self, trainer: Any) -> bool:
        """Tell whether the schedule is the same without the estimate of an epoch's steps."""
        run = self._schedule._engine.attached
        assumed = run.spec.run_length
        if trainer.max_steps < 0:
            certain = RunLength(epochs=assumed.epochs)
        elif trainer.max_epochs in (None, -1):
            certain = RunLength(assumed.total_steps)
        else:
            certain = RunLength()  # Either limit may be reached first.
        dummy = DummyOptimizer(run.initial_groups, run.binding.view.defaults)
        try:
            spec = self._schedule._scheduler_spec(certain)
            # A factory shows only when it is called whether it uses the length.
            spec.build(dummy, spec.arguments)
        except UnknownLengthError:
            return False
        return spec.has_lengths_of(run.spec)
