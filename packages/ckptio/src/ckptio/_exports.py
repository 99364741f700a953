"""The public names. `ckptio` imports this module, and so torch, when the first of them is used."""

# ruff: noqa: F401

import torch

import ckptio
from ckptio._base.errors import CorruptCheckpointError
from ckptio._io.load import load
from ckptio._io.save import atomic_save, release_buffers, save, save_async
from ckptio._io.verify import Verification, verify
from ckptio._loader import ResumableLoader
from ckptio._manager.manager import CheckpointManager
from ckptio._moving.load_into import load_into
from ckptio._state.rng import RNGState
from ckptio._storage.locate import get_filesystem

for _name in ckptio.__all__:
    vars(ckptio)[_name] = globals()[_name]
    globals()[_name].__module__ = "ckptio"  # So pickles name that, and private modules can move.

# `safe_globals([ckptio.RNGState])` allows only the new name, so allow the one from 0.1.0 here.
# Building one of these classes does no I/O and runs no code from the file.
torch.serialization.add_safe_globals(
    [
        (RNGState, "ckptio._rng.RNGState"),
        (Verification, "ckptio._verify.Verification"),
    ]
)
