"""A plateau on a torchmetrics object. To store the current version's checkpoint: run this file."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from schedcb import ReduceLROnPlateau
from schedcb.lightning import ScheduleCallback
from testkit.stored import STORED, releases
from testkit.trainers import make_trainer

# The first epoch is far worse, so the best value is the second's.
TARGETS = [9.0, -9.0, 9.0, 0.7, 0.3, 0.1]


class Module(pl.LightningModule):
    def __init__(self, metric):
        super().__init__()
        self.network = torch.nn.Linear(1, 1)
        self.metric = metric

    def training_step(self, batch):
        self.metric(torch.tensor([TARGETS[self.global_step]], device=self.device))
        self.log("error", self.metric, on_step=False, on_epoch=True)
        return self.network(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Median(torchmetrics.CatMetric):
    def compute(self):
        return super().compute().median()


def best_of(metric, folder, device="cpu", resume=None):
    def save(trainer, *args):
        if trainer.global_step == 5:
            trainer.save_checkpoint(folder / "lightning.ckpt")

    schedule = ReduceLROnPlateau(monitor="error")
    callbacks = [ScheduleCallback(schedule), pl.callbacks.LambdaCallback(on_train_batch_end=save)]
    trainer = make_trainer(pl, device, folder, callbacks, max_epochs=2)
    trainer.fit(Module(metric), DataLoader(torch.ones(3, 1)), ckpt_path=resume, weights_only=True)
    return schedule.scheduler.best


@pytest.mark.parametrize(
    ("make", "expected"),
    [(Median, 0.3), (lambda: torchmetrics.MaxMetric() - torchmetrics.MinMetric(), 0.6)],
)
def test_a_resume_inside_the_epoch_has_the_whole_epochs_value(make, expected, tmp_path, device):
    whole = best_of(make(), tmp_path, device)
    assert best_of(make(), tmp_path, device, tmp_path / "lightning.ckpt") == whole
    assert whole == pytest.approx(expected)


@releases("plateau")
def test_so_has_a_resume_from_a_stored_checkpoint(stored, tmp_path):
    assert best_of(Median(), tmp_path, resume=stored / "lightning.ckpt") == pytest.approx(0.3)


if __name__ == "__main__":
    version = ScheduleCallback(ReduceLROnPlateau()).state_dict()["version"]
    (folder := STORED / f"plateau-{version}").mkdir()
    best_of(Median(), folder)
