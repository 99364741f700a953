"""The `CheckpointIO` plugin and `ExactResume`. Lightning's internals are in `compat`."""
