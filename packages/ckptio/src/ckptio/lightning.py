"""Plugins for Trainers from `lightning` and from `pytorch_lightning`."""

import torch as _torch

from ckptio import _exports  # noqa: F401 (it gives the public classes their public names)
from ckptio._integrations.lightning.checkpoint_io import CheckpointIO
from ckptio._integrations.lightning.exact_resume import ExactResume

__all__ = ["CheckpointIO", "ExactResume"]

CheckpointIO.__module__ = ExactResume.__module__ = __name__  # So that pickles name this module.

# Its name in pickles from 0.1.0. See `_old_names`.
_torch.serialization.add_safe_globals([(ExactResume, "ckptio._exact_resume.ExactResume")])
