"""DDP: what it declares to be the same on all ranks, and the state that no state dict has."""
