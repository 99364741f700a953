"""Snapshots and rollback of PyTorch training state, at memory speed."""

from statecache._cacher import StateCacher
from statecache._guard import SpikeGuard
from statecache._rollback import rollback

__all__ = ["SpikeGuard", "StateCacher", "rollback"]

__version__ = "0.3.0"

# Pickles then name `statecache.StateCacher`, whichever private module defines it.
SpikeGuard.__module__ = StateCacher.__module__ = rollback.__module__ = __name__
