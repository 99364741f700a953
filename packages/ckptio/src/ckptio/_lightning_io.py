"""Pickles from 0.1.0 name this module. See `_old_names`."""

from ckptio._integrations.lightning_io import exists_once_written as _exists_once_written
from ckptio.lightning import CheckpointIO

__all__ = ["CheckpointIO", "_exists_once_written"]
