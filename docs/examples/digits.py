"""Train a classifier on scikit-learn's digits, with nothing but PyTorch.

Usage: python digits.py WEIGHTS
"""

import random
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

EPOCHS = 12
TRAINING, HELD_OUT = slice(1500), slice(1500, None)


def digits(part):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    return pixels[part].float() / 16, labels[part]


class AugmentedDigits(Dataset):
    """An ordinary dataset, which knows nothing of checkpoints."""

    def __init__(self):
        self.pixels, self.labels = digits(TRAINING)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.pixels[index] * random.uniform(0.8, 1.2)
        return image + 0.1 * torch.randn_like(image), self.labels[index]


def build():
    torch.manual_seed(0)
    loader = DataLoader(
        AugmentedDigits(), batch_size=100, shuffle=True, num_workers=2, persistent_workers=True
    )
    model = nn.Sequential(
        nn.Linear(64, 1024),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(1024, 1024),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(1024, 10),
    )
    return loader, model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def train_on(batch, model, optimizer):
    inputs, targets = batch
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()


def evaluate(model):
    pixels, labels = digits(HELD_OUT)
    accuracy = (model.eval()(pixels).argmax(1) == labels).float().mean()
    print(f"held-out accuracy {accuracy:.1%}")


def main(weights):
    loader, model, optimizer = build()
    for epoch in range(EPOCHS):
        for batch in loader:
            train_on(batch, model, optimizer)
        print(f"epoch {epoch + 1} done")
    torch.save(model.state_dict(), weights)
    evaluate(model)


if __name__ == "__main__":
    main(sys.argv[1])
