"""Two schedules under Lightning. A run that resumes from a checkpoint goes on to the same end."""

import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from schedcb import CosineAnnealingLR, ReduceLROnPlateau
from schedcb.lightning import ScheduleCallback

data = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(4, 1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.5, weight_decay=0.1)  # No scheduler here.

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.network(batch), batch.sum(1, keepdim=True))

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))


def train(folder, resume=None):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=6,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        callbacks=[
            ScheduleCallback(ReduceLROnPlateau(factor=0.5, patience=0, warmup="1ep")),
            ScheduleCallback(CosineAnnealingLR(param="weight_decay", interval="step")),
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ],
    )
    model = Regression()
    trainer.fit(model, DataLoader(data[:96], 16), DataLoader(data[96:], 16), ckpt_path=resume)
    return model.network.weight


with tempfile.TemporaryDirectory() as folder:
    whole = train(Path(folder, "whole"))
    resumed = train(Path(folder, "resumed"), resume=Path(folder, "whole", "epoch=1.ckpt"))
    print("resumed run is identical:", torch.equal(resumed, whole))
