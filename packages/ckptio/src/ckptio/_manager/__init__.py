"""A run's folder over time: when to save, which steps to keep, and which one to restore.

`cadence` and `retention` only decide. `Folder` and `Run` read, in any number of processes.
`OwnedFolder` changes a folder, for the one `StepWriter` or `Mirror` that owns it.
"""

from ckptio._old_names import __getattr__  # noqa: F401 (pickles from 0.1.0 name this module)
