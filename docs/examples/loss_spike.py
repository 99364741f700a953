"""Go back when the loss spikes, and carry on with other batches. Kill it, and run it again.

Usage: python loss_spike.py [FOLDER]
"""

import sys
import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn

import ckptio
import schedcb
from statecache import SpikeGuard

STEPS = 400


def main(folder):
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedcb.CosineAnnealingLR(interval="step").attach(optimizer, total_steps=STEPS)
    guard = SpikeGuard(model, optimizer, every=20)
    state = {"model": model, "optimizer": optimizer, "guard": guard}

    with ckptio.CheckpointManager(folder, save_every=25) as manager:
        for step in range((manager.restore(state) or 0) + 1, STEPS + 1):
            batch = torch.randint(1500, (128,))
            inputs = 1000 * torch.rand(128, 64) if step == 225 else pixels[batch]  # One is garbage.
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels[batch])
            loss.backward()
            optimizer.step()
            if guard.observe(loss):
                print(f"step {step}: loss {loss:.1f}, rolled back")
            if manager.should_save(step):
                manager.save(step, state)

    accuracy = (model(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
