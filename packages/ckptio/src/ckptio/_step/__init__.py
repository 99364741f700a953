"""One step of a run on storage: a file, a folder of shards, or a Trainer's folder.

A `Layout` lists, copies, checks and removes a step. `Checkpointer` moves a state to and from one,
on all ranks together.
"""
