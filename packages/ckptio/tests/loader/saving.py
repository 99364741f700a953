"""Save a loader as a checkpoint would."""

import io

import pytest
import torch

both_modes = pytest.mark.parametrize("seed", [None, 0], ids=["recorded", "seeded"])


def stored(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(loader, epochs=3):
    """Return each batch and each end of an epoch, and the state just after each."""
    events, states = [], []
    while loader.epoch < epochs:
        for batch in loader:
            events.append(batch)
            states.append(stored(loader))
        events.append("end")
        states.append(stored(loader))
    return events, states
