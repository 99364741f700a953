"""Plugins for Trainers from `lightning` and from `pytorch_lightning`."""

from ckptio._exact_resume import ExactResume
from ckptio._lightning_io import CheckpointIO

__all__ = ["CheckpointIO", "ExactResume"]
