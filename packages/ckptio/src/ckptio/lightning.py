"""Plugins for Trainers from `lightning` and from `pytorch_lightning`."""

from ckptio._integrations.exact_resume import ExactResume
from ckptio._integrations.lightning_io import CheckpointIO

__all__ = ["CheckpointIO", "ExactResume"]
