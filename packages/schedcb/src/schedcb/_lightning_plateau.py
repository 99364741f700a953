"""Kept only because a used `ScheduleCallback` that was pickled with 0.1.0 names this module."""

from typing import Any

from schedcb._drivers._lightning_plateau import MetricTracker


class Measurements(MetricTracker):
    """The name of `MetricTracker` in 0.1.0."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["_name"], state["_debt"], state["_is_open"], state["is_validated"])
