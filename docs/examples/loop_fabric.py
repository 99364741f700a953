"""Train with Lightning Fabric. Kill it at any moment, and run it again.

Usage: python loop_fabric.py FOLDER [DEVICES]
"""

import sys

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

import ckptio


def add_noise(points):
    return torch.stack(points) + 0.1 * torch.randn(len(points), 8)


def main(folder, devices="1"):
    fabric = Fabric(devices=int(devices))
    fabric.launch()
    torch.manual_seed(0)
    loader = DataLoader(torch.randn(400, 8), 8, shuffle=True, num_workers=1, collate_fn=add_noise)
    model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loader = ckptio.ResumableLoader(fabric.setup_dataloaders(loader))

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with ckptio.CheckpointManager(folder, save_every=7) as manager:
        step = manager.restore(state) or 0
        while loader.epoch < 4:
            for points in loader:
                optimizer.zero_grad()
                fabric.backward(nn.functional.mse_loss(model(points), points.sum(1, keepdim=True)))
                optimizer.step()
                scheduler.step()
                step += 1
                if manager.should_save(step):
                    manager.save(step, state)
        manager.save(step, state)
    fabric.print(f"{step} steps done")


if __name__ == "__main__":
    main(*sys.argv[1:])
