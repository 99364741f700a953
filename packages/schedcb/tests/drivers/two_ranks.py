"""One of two ranks whose own metrics disagree, in a whole run and in a resumed one."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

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

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        return self.network(batch).sum()

    def validation_step(self, batch):
        self.log("val_loss", LOSSES[self.global_rank][self.current_epoch])


def last_rate(folder, *callbacks, resume=None):
    schedule = ScheduleCallback(ReduceLROnPlateau(factor=0.5, patience=0))
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 4}
    trainer = make_trainer(pl, "cpu", folder, [schedule, *callbacks], **options)
    data = DataLoader(torch.ones(4, 1))
    trainer.fit(Module(), data, data, ckpt_path=resume)
    return trainer.optimizers[0].param_groups[0]["lr"]


join_ranks()
folder = Path(sys.argv[1])
saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
print("last rates:", last_rate(folder, saver), last_rate(folder, resume=folder / "step=6.ckpt"))
leave_ranks()
