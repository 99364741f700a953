"""PyTorch checkpoints that are whole, checked and fast, in torch's own file format."""

from ckptio._background import release_buffers, save_async
from ckptio._errors import CorruptCheckpointError
from ckptio._load import load
from ckptio._location import get_filesystem
from ckptio._manager import CheckpointManager
from ckptio._rng import RNGState
from ckptio._save import atomic_save, save
from ckptio._verify import Verification, verify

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
