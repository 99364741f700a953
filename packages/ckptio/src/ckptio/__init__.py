"""PyTorch checkpoints that are whole, checked and fast, in torch's own file format."""

import importlib as _importlib
import typing as _typing

from ckptio import _old_names  # noqa: F401
from ckptio._io import jobs as _jobs  # noqa: F401 (its exit hook can't be registered at exit)

if _typing.TYPE_CHECKING:
    from ckptio._base.errors import CorruptCheckpointError
    from ckptio._io.load import load
    from ckptio._io.save import atomic_save, release_buffers, save, save_async
    from ckptio._io.verify import Verification, verify
    from ckptio._loader import ResumableLoader
    from ckptio._manager.manager import CheckpointManager
    from ckptio._moving.load_into import load_into
    from ckptio._state.rng import RNGState
    from ckptio._storage.locate import get_filesystem
else:

    def __getattr__(name: str) -> object:
        """Import the public names on first use, so that the command can start without torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module("ckptio._exports"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "CheckpointManager",
    "CorruptCheckpointError",
    "RNGState",
    "ResumableLoader",
    "Verification",
    "atomic_save",
    "get_filesystem",
    "load",
    "load_into",
    "release_buffers",
    "save",
    "save_async",
    "verify",
]

__version__ = "0.3.0"
