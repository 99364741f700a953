"""Kept only because a `ScheduleCallback` that was pickled with 0.1.0 names this module."""

from schedcb.lightning import ScheduleCallback

__all__ = ["ScheduleCallback"]
