"""The live objects of a training run, on one rank or many.

`DistributedState` collects their state and restores it. A `Layout` stores one step of it, as a
single file or as a folder of shards.
"""
