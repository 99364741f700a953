"""A run's folder over time: when to save, which steps to keep, and which one to restore.

`cadence` and `retention` only decide. `Folder` and `Run` read, in any number of processes.
`OwnedFolder` changes a folder, for the one `StepWriter` or `Mirror` that owns it.
"""
