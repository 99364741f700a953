"""Keep pickles from 0.1.0 loadable. They name private modules that have since moved.

This module stands in for each of those. `_exact_resume` and `_lightning_io` do the same for
`ckptio.lightning`, and are real files so that they import Lightning only when a pickle needs it.
"""

import sys
from types import SimpleNamespace

import torch

import ckptio
from ckptio import *  # noqa: F403

# The parts of a pickled manager. `CheckpointManager.__setstate__` only reads their attributes.
Folder = Note = Ranks = Retention = StopFlag = Team = Url = SimpleNamespace

for _name in (
    *("_background", "_errors", "_load", "_location", "_rng", "_save", "_verify"),
    *("_folder", "_ranks", "_retention", "_signals", "_step"),
):
    sys.modules[f"ckptio.{_name}"] = vars(ckptio)[_name] = sys.modules[__name__]

# `safe_globals([ckptio.RNGState])` allows only the new name, so allow the old one here. Building
# one of these classes does no I/O and runs no code from the file.
torch.serialization.add_safe_globals(
    [
        (ckptio.CorruptCheckpointError, "ckptio._errors.CorruptCheckpointError"),
        (ckptio.RNGState, "ckptio._rng.RNGState"),
        (ckptio.Verification, "ckptio._verify.Verification"),
    ]
)
