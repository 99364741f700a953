"""A schedule under Poutyne, with a checkpoint from which a new model goes on to the same end."""

import tempfile
from pathlib import Path

import poutyne
import torch

from schedcb import OneCycleLR

EPOCHS = 6
inputs = torch.randn(10, 16, 4, generator=torch.Generator().manual_seed(0))
batches = [(batch, batch.sum(1, keepdim=True)) for batch in inputs]


def train(folder, after_epoch=0):
    torch.manual_seed(0)
    network = torch.nn.Linear(4, 1)
    model = poutyne.Model(network, "adam", "mse")
    schedule = OneCycleLR(max_lr=0.1)  # Its length comes from `fit`.

    # StateCheckpoint takes anything with a state_dict, which LRSchedulerCheckpoint does not.
    parts = {"network": network, "optimizer": model.optimizer, "schedule": schedule}
    checkpoint = poutyne.StateCheckpoint(parts, str(folder / "epoch-{epoch}.pt"))
    if after_epoch:
        with open(folder / f"epoch-{after_epoch}.pt", "rb") as file:
            checkpoint.restore(file)

    model.fit_generator(
        batches,
        epochs=EPOCHS,
        initial_epoch=after_epoch + 1,
        callbacks=[schedule, checkpoint],  # The schedule first, so that its step is saved.
        verbose=False,
    )
    return network.weight


with tempfile.TemporaryDirectory() as folder:
    whole = train(Path(folder))
    print("resumed run is identical:", torch.equal(train(Path(folder), after_epoch=2), whole))
