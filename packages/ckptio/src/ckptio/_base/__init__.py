"""What every layer needs: errors, tensors' memory, checksums, threads and torch's private names.

Nothing here knows about files or checkpoints.
"""
