"""Snapshots and rollback of PyTorch training state, at memory speed."""

from statecache._cacher import StateCacher
from statecache._rollback import rollback

__all__ = ["StateCacher", "rollback"]

__version__ = "0.1.0"
