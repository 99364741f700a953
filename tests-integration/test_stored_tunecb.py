"""What each release of tunecb stored still opens whole. To add this release's: run this file."""

import shutil
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from ray.tune import Checkpoint

import tunecb
from testkit.cluster import StubTrial
from testkit.stored import new_folder, releases
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = releases("tunecb")


def fit(rate, *callbacks):
    model = make_model(pl)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model.configure_optimizers = lambda: ([optimizer], [halving])
    trainer = make_trainer(pl, "cpu", None, [tunecb.TuneReportCheckpointCallback(), *callbacks])
    trainer.fit(model, make_loader(), make_loader(shuffle=False))
    return trainer


@pytest.mark.parametrize("rate", [0.01, 0.03], ids=["the same config", "a mutated one"])
def test_a_trials_checkpoint(rate, stored, tmp_path):
    trial, seen = StubTrial(tmp_path), set()
    trial.checkpoint = Checkpoint.from_directory(stored)
    watch = pl.callbacks.LambdaCallback(on_train_start=lambda t, _: seen.update(t.callback_metrics))
    with trial.attempt():
        trainer = fit(rate, watch)
    assert (len(trial.reports), trainer.global_step) == (2, 12)
    assert "val_loss" in seen
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(rate / 8)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:
        with (trial := StubTrial(Path(storage))).attempt(stop_after=1):
            fit(0.01)
        shutil.copy(trial.folders[0] / "checkpoint", new_folder(tunecb))
