"""A run's folder over time: which steps it holds, which are kept, and which one to restore.

`Folder` and `StepWriter` do the I/O. Policies, such as `Retention`, only decide.
"""

# Pickles from 0.1.0 also look for the class here.
from ckptio._manager.manager import CheckpointManager

__all__ = ["CheckpointManager"]
