"""What every layer needs: errors, memory, trees, threads, ranks and torch's private names.

Nothing here knows about files or checkpoints.
"""
