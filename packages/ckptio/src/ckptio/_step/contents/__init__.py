"""Any checkpoint, ours or another tool's, as one tree of stand-ins whose tensors are read in parts.

Nothing that a file names is imported or run here.
"""
