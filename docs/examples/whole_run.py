"""Find a rate, then train with it on a schedule. Kill it at any moment, and run it again.

Usage: python whole_run.py FOLDER
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import ckptio
import schedcb
from statecache import rollback

STEPS = 1200


def find_rate(model, optimizer, train_step):
    losses = {}
    with rollback(model, optimizer):
        for rate in torch.logspace(-3, 2, 60).tolist():
            optimizer.param_groups[0]["lr"] = rate
            losses[rate] = train_step()
            if not losses[rate] < 4 * min(losses.values()):
                break
    return min(losses, key=losses.get) / 10


def main(folder):
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    schedule = schedcb.CosineAnnealingLR(T_max="100%", interval="step", warmup="10%")

    def train_step():
        batch = torch.randint(1500, (64,))
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(pixels[batch]), labels[batch])).backward()
        optimizer.step()
        return loss.item()

    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    with ckptio.CheckpointManager(folder, save_every=25) as manager:
        done = manager.restore(state) or 0
        print(f"starting after step {done}")
        if not done:
            optimizer.param_groups[0]["lr"] = find_rate(model, optimizer, train_step)
        schedule.attach(optimizer, total_steps=STEPS)
        for step in range(done + 1, STEPS + 1):
            train_step()
            if manager.should_save(step):
                manager.save(step, state)

    accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
