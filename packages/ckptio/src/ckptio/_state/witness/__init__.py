"""A witness: a small record of the optimizer steps after a save, for a resumed run to compare.

`recording` takes it, from the `samples` of tensors and the `facts` about the run. `judging`
compares two.
"""
