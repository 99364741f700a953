"""PyTorch checkpoints that are whole, checked and fast, in torch's own file format."""

from ckptio._base.errors import CorruptCheckpointError
from ckptio._io.background import release_buffers, save_async
from ckptio._io.load import load
from ckptio._io.save import atomic_save, save
from ckptio._io.verify import Verification, verify
from ckptio._manager import CheckpointManager
from ckptio._storage.location import get_filesystem
from ckptio._training.rng import RNGState

__all__ = [
    "CheckpointManager",
    "CorruptCheckpointError",
    "RNGState",
    "Verification",
    "atomic_save",
    "get_filesystem",
    "load",
    "release_buffers",
    "save",
    "save_async",
    "verify",
]

__version__ = "0.1.0"
