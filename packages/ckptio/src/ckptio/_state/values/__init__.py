"""Ordinary values: store them as tensors and plain data, and restore them in place.

An `Encoder` turns a value into a tree that `weights_only=True` loads, and notes by its path each
node that was something else. A `Merge` takes the tree and the notes, and updates the live objects.
The notes are part of a stored format.
"""
