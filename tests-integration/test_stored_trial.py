"""Each stored version of tunecb's state goes on exactly. To add one: run this file."""

import shutil
import tempfile
from pathlib import Path

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import torch
from ray.tune import Checkpoint

from testkit.cluster import StubTrial
from testkit.stored import STORED, releases
from testkit.trainers import make_loader, make_model, make_trainer
from tunecb import TuneReportCheckpointCallback

pytestmark = releases("trial")


def fit(weight, *callbacks):
    """Return the module, and the batches that it trained on."""
    torch.manual_seed(0)
    model, batches = make_model(pl, extra=weight), []
    model.register_buffer("weight", torch.tensor(weight))
    model.on_train_batch_start = lambda batch, index: batches.append(batch.tolist())
    trainer = make_trainer(pl, "cpu", None, callbacks, val_check_interval=2)
    trainer.fit(model, make_loader(generator=True), make_loader(shuffle=False))
    return model, batches


def test_a_trial_goes_on_inside_its_epoch_and_its_buffer_takes_a_new_value(stored, tmp_path):
    trial = StubTrial(tmp_path)
    trial.checkpoint = Checkpoint.from_directory(stored)
    with trial.attempt():
        model, batches = fit(5.0, TuneReportCheckpointCallback())
    assert model.weight == 5
    torch.testing.assert_close(batches, fit(5.0)[1][6:])


if __name__ == "__main__":
    (folder := STORED / "trial-2").mkdir()
    with tempfile.TemporaryDirectory() as storage:
        with (trial := StubTrial(Path(storage))).attempt(stop_after=3):
            fit(1.0, TuneReportCheckpointCallback())
        shutil.copy(trial.folders[-1] / "checkpoint", folder)
