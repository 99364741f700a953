"""A schedule in a plain loop. The run is stopped inside an epoch, and goes on to the same end."""

import tempfile
from pathlib import Path

import torch

from schedcb import WarmupStableDecay

EPOCHS, STEPS_PER_EPOCH = 5, 20
batches = torch.randn(STEPS_PER_EPOCH, 16, 4, generator=torch.Generator().manual_seed(0))


def train(checkpoint, stop_at=EPOCHS * STEPS_PER_EPOCH):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = WarmupStableDecay(decay="30%", warmup="2ep")
    schedule.attach(optimizer, epochs=EPOCHS, steps_per_epoch=STEPS_PER_EPOCH)

    parts, done = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step in range(done, stop_at):
        batch = batches[step % STEPS_PER_EPOCH]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
        optimizer.step()  # There is no scheduler.step() to remember.
        if (step + 1) % STEPS_PER_EPOCH == 0:
            schedule.end_epoch()

    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save({"step": stop_at, **states}, checkpoint)
    return model.weight


with tempfile.TemporaryDirectory() as folder:
    whole = train(Path(folder, "whole.pt"))
    train(Path(folder, "stopped.pt"), stop_at=27)
    print("resumed run is identical:", torch.equal(train(Path(folder, "stopped.pt")), whole))
