"""Train a classifier on scikit-learn's digits. Kill it at any moment, and run it again.

Usage: python train_digits.py FOLDER
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckptio

EPOCHS = 12


def main(folder):
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    loader = DataLoader(TensorDataset(pixels[:1500], labels[:1500]), batch_size=100, shuffle=True)
    model = nn.Sequential(
        *(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(1024, 1024), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(1024, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    state = {"model": model, "optimizer": optimizer, "rng": ckptio.RNGState()}
    with ckptio.CheckpointManager(folder) as manager:
        done = manager.restore(state) or 0
        print(f"starting after epoch {done}")
        for epoch in range(done + 1, EPOCHS + 1):
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
            manager.save(epoch, state)
            print(f"epoch {epoch} done")

    accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
