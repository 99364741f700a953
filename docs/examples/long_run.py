"""One manager for a long run on machines that come and go, and an evaluator beside it.

Usage: python long_run.py train FOLDER MIRROR, and anywhere else: python long_run.py evaluate MIRROR

MIRROR is a URL such as s3://bucket/run. For MinIO, set AWS_ENDPOINT_URL and its two keys. Kill the
trainer, delete FOLDER and run it again: it ends with the same bits.
"""

import hashlib
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckptio

EPOCHS = 40

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
torch.manual_seed(0)
backbone = nn.Sequential(nn.Linear(64, 4096), nn.ReLU()).requires_grad_(False)
model = nn.Sequential(backbone, nn.Dropout(0.2), head := nn.Linear(4096, 10))


def train(folder, mirror):
    dataset = TensorDataset(pixels[:1500], labels[:1500])
    loader = ckptio.ResumableLoader(DataLoader(dataset, batch_size=50, shuffle=True))
    optimizer = torch.optim.AdamW(head.parameters())
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with ckptio.CheckpointManager(
        folder,
        save_every="0.5s",  # "10min" in a real run
        keep_every=500,
        monitor="accuracy",  # The evaluator adds it.
        mode="max",
        mirror=mirror,
        frozen_once=True,
    ) as manager:
        step = manager.restore(state) or 0
        print(f"starting after step {step}")
        while loader.epoch < EPOCHS:
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
                step += 1
                if manager.should_save(step):
                    manager.save(step, state)
        manager.save(step, state)
    print("weights:", hashlib.sha256(head.weight.detach().numpy()).hexdigest())


def evaluate(mirror):
    manager = ckptio.CheckpointManager(mirror)
    for step in manager.follow(timeout=60):
        manager.restore({"model": model}, step)
        accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
        manager.add_metrics(step, {"accuracy": accuracy})
        print(f"step {step}: accuracy {accuracy:.1%}")


if __name__ == "__main__":
    {"train": train, "evaluate": evaluate}[sys.argv[1]](*sys.argv[2:])
