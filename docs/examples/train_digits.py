"""Train a classifier on scikit-learn's digits. Kill it at any moment, and run it again.

Usage: python train_digits.py FOLDER
"""

import random
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ckptio

EPOCHS = 12
SAVE_EVERY = 14  # An epoch has 15 steps, so the saves fall in mid-epoch.


class AugmentedDigits(Dataset):
    """An ordinary dataset, which knows nothing of checkpoints."""

    def __init__(self, pixels, labels):
        self.pixels, self.labels = pixels, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.pixels[index] * random.uniform(0.8, 1.2)
        return image + 0.1 * torch.randn_like(image), self.labels[index]


def main(folder):
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    dataset = AugmentedDigits(pixels[:1500], labels[:1500])
    loader = ckptio.ResumableLoader(
        DataLoader(dataset, batch_size=100, shuffle=True, num_workers=2, persistent_workers=True)
    )
    model = nn.Sequential(
        *(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(1024, 1024), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(1024, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": ckptio.RNGState()}
    with ckptio.CheckpointManager(folder) as manager:
        step = manager.restore(state) or 0
        print(f"starting at batch {step % len(loader) + 1} of epoch {loader.epoch + 1}")
        while loader.epoch < EPOCHS:
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
                step += 1
                if step % SAVE_EVERY == 0:
                    manager.save(step, state)
            print(f"epoch {loader.epoch} done")
        manager.save(step, state)

    accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
