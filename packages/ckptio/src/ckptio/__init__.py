"""PyTorch checkpoints that are whole, checked and fast, in torch's own file format."""

from ckptio._base.errors import CorruptCheckpointError
from ckptio._io.load import load
from ckptio._io.save import atomic_save, release_buffers, save, save_async
from ckptio._io.verify import Verification, verify
from ckptio._manager import CheckpointManager
from ckptio._storage.locate import get_filesystem
from ckptio._training.loader import ResumableLoader
from ckptio._training.rng import RNGState

__all__ = [
    "CheckpointManager",
    "CorruptCheckpointError",
    "RNGState",
    "ResumableLoader",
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

for _name in __all__:  # So that pickles name the public path, and private modules can move.
    globals()[_name].__module__ = __name__

from ckptio import _old_names  # noqa: E402, F401 (it needs the names above)
