"""One of two ranks whose own metrics disagree, in a whole run and in resumed ones."""

import math
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from schedcb import ReduceLROnPlateau
from schedcb.lightning import ScheduleCallback
from testkit.kill import join_ranks, leave_ranks
from testkit.trainers import make_trainer

# One rank always improves and the other never does. Their mean is 5, 4, 6, 6.
LOSSES = [[4.0, 2.0, 1.0, 0.0], [6.0, 6.0, 11.0, 12.0]]


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(1, 1)
        self.total = SumMetric()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        self.total.update(10**self.global_rank / (1 + self.global_step))
        self.log("total", self.total, on_step=False, on_epoch=True)
        return self.network(batch).sum()

    def validation_step(self, batch):
        self.log("val_loss", LOSSES[self.global_rank][self.current_epoch])


def last_rate(folder, *callbacks, resume=None):
    schedule = ScheduleCallback(ReduceLROnPlateau(factor=0.5, patience=0))
    decay = ReduceLROnPlateau(monitor="total", param="weight_decay")
    callbacks = [schedule, ScheduleCallback(decay), *callbacks]
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 4}
    trainer = make_trainer(pl, "cpu", folder, callbacks, **options)
    data = DataLoader(torch.ones(4, 1))
    trainer.fit(Module(), data, data, ckpt_path=resume)
    assert math.isclose(decay.scheduler.best, 11 / 7 + 11 / 8, rel_tol=1e-6)
    return trainer.optimizers[0].param_groups[0]["lr"]


join_ranks()
folder = Path(sys.argv[1])
saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
whole = last_rate(folder, saver)
resumed = [last_rate(folder, resume=folder / f"step={step}.ckpt") for step in (6, 7)]
print("last rates:", whole, *resumed)
leave_ranks()
