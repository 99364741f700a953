"""Whole checkpoints and exact resumes for transformers' Trainer.

`mixin` hands the Trainer's steps to a `Training`, which has an `OutputFolder`, a `Saver` and a
`Position`. Only `compat` and `mixin` know the Trainer's private names.
"""
