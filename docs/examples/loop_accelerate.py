"""Train with accelerate. Kill it at any moment, and run it again.

Usage: python loop_accelerate.py FOLDER, or the same through `accelerate launch` or `torchrun`
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import ckptio


def add_noise(points):
    return torch.stack(points) + 0.1 * torch.randn(len(points), 8)


def main(folder):
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    torch.manual_seed(0)
    loader = DataLoader(torch.randn(400, 8), 8, shuffle=True, num_workers=1, collate_fn=add_noise)
    model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    loader = ckptio.ResumableLoader(loader)  # After `prepare`, which divides it between the ranks.

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with ckptio.CheckpointManager(folder, save_every=7) as manager:
        step = manager.restore(state) or 0
        while loader.epoch < 4:
            for points in loader:
                with accelerator.accumulate(model):
                    loss = nn.functional.mse_loss(model(points), points.sum(1, keepdim=True))
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:  # accelerate's own count is not saved.
                    step += 1
                    if manager.should_save(step):
                        manager.save(step, state)
        manager.save(step, state)
    accelerator.print(f"{step} steps done")
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
