"""`CheckpointManager`. `cadence` decides when to save, and `writer` saves."""
