"""The pickle inside a torch file, and the tensors' storages that it refers to.

These modules write it, load it, or inspect and prune it without running any of its code.
"""
