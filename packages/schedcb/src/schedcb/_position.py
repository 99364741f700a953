"""Converts a saved position, when a run resumes with another size of step or another interval."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from schedcb._lengths import RunLength, nearest
from schedcb._spec import SchedulerSpec


def epoch_lengths(run: RunLength) -> list[str] | None:
    """List the steps in each epoch, as fractions. The last entry holds for all later epochs."""
    if run.steps_per_epoch is None or run.ends_by_steps:
        return None
    return [str(each) for each in (*run.first_epochs, run.steps_per_epoch)]


def step_offset(saved: Mapping[str, Any], tokens_per_step: int | None) -> int:
    """Return how far keeping its place in tokens has put a schedule ahead of the trainer's step."""
    steps = _same_tokens(saved, tokens_per_step)
    offset: int = saved.get("step_offset", 0)
    return offset if steps is None else offset + steps - int(saved["steps"])


def converted_counts(saved: Mapping[str, Any], spec: SchedulerSpec) -> dict[str, Any]:
    """Return the counts that differ for a run which has had the new batch size and interval."""
    steps = _same_tokens(saved, spec.tokens_per_step)
    if steps is None:
        steps = _same_epoch(saved, spec.run_length)
    position = saved["position"]
    has_moved = steps != saved["steps"] or spec.interval != saved["options"]["interval"]
    if has_moved and spec.monitor is None:
        position = steps if spec.interval == "step" else saved["epochs"]
    counts = {
        "steps": steps,
        "step_offset": step_offset(saved, spec.tokens_per_step),
        "position": position,
        "joined": [round(each * position / max(1, saved["position"])) for each in saved["joined"]],
    }
    return {key: value for key, value in counts.items() if value != saved[key]}


def _same_tokens(saved: Mapping[str, Any], tokens_per_step: int | None) -> int | None:
    old = saved.get("options", {}).get("tokens_per_step")
    if old is None or tokens_per_step is None:
        return None
    return nearest(Fraction(saved["steps"] * old, tokens_per_step))


def _same_epoch(saved: Mapping[str, Any], run: RunLength) -> int:
    steps: int = saved["steps"]
    old = saved["epoch_lengths"]
    new = epoch_lengths(run)
    if old is None or new is None or old == new:
        return steps
    before = RunLength(None, None, Fraction(old[-1]), tuple(map(int, old[:-1])))
    return run.same_place(steps, before)
