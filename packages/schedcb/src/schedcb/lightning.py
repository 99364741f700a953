"""The callback for Trainers from `lightning` and from `pytorch_lightning`."""

from schedcb._lightning_callback import ScheduleCallback

__all__ = ["ScheduleCallback"]
