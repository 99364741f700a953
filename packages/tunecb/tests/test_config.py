"""A trial runs with the config and the checkpoint that it should."""

import shutil

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import numpy as np
import torch
from packages.tunecb.tests.small_runs import fit, loader, make_module, trainer_with

from testkit.compare import assert_identical
from tunecb import TuneReportCheckpointCallback as Report

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tunecb")


def epochs(trial):
    return [report["at"] for report in trial.reports]


def test_last_means_the_trials_checkpoint_and_not_a_file_that_lightning_finds(trial, tmp_path):
    def saver():
        return pl.callbacks.ModelCheckpoint(tmp_path / "shared", save_last=True)

    fit(saver())  # Another trial has used the folder.
    for stop_after in 1, 1, None:
        with trial.attempt(stop_after=stop_after):
            trainer = fit(Report(), saver(), ckpt_path="last")
    assert epochs(trial) == [0, 1, 2]
    assert_identical(trainer.model.state_dict(), fit().model.state_dict())


def test_a_real_path_is_only_where_the_first_attempt_starts(trial, tmp_path):
    fit(max_epochs=1).save_checkpoint(pretrained := tmp_path / "last.ckpt")
    for stop_after in 1, None:
        with trial.attempt(stop_after=stop_after):
            fit(Report(), ckpt_path=pretrained)
    assert epochs(trial) == [1, 2]


@pytest.mark.slow
@pytest.mark.compat
@pytest.mark.parametrize("new_lr", [0.001, 0.02])
def test_the_finders_run_once_in_a_trial(new_lr, lib, trial, tmp_path):
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters(), module.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def run(lr=0.001):
        module = make_module(
            configure, lib, train_dataloader=lambda m: loader(m.hparams.batch_size)
        )
        module.hparams.update(lr=lr, batch_size=6)
        sizes = lib.callbacks.BatchSizeFinder(max_trials=1, steps_per_trial=1)
        finders = sizes, lib.callbacks.LearningRateFinder(num_training_steps=20)
        trainer = trainer_with(*finders, Report("at"), lib=lib, root=tmp_path, max_epochs=8)
        trainer.fit(module, val_dataloaders=loader())
        return module

    with trial.attempt():
        unbroken = run()
    trial.checkpoint, trial.reports = None, []
    shutil.rmtree(tmp_path / "storage")
    with trial.attempt(stop_after=4):
        run()
    with trial.attempt():
        resumed = run(new_lr)
    assert epochs(trial) == list(range(8))
    assert resumed.groups == unbroken.groups[-len(resumed.groups) :]
    assert resumed.hparams == unbroken.hparams
    assert (resumed.hparams.lr != 0.001, resumed.hparams.batch_size != 6) == (True, True)
    assert_identical(resumed.state_dict(), unbroken.state_dict())


class Winner(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, config["width"])
        torch.nn.init.ones_(self.layer.weight), torch.nn.init.ones_(self.layer.bias)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        config = self.hparams.config
        optimizer = torch.optim.SGD(self.parameters(), config["lr"])
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, *config["decay"])]


def test_numpy_values_from_a_search_space_load_with_weights_only_and_resume_exactly(trial):
    config = {"lr": np.float32(0.01), "width": np.int64(2), "kind": np.str_("a")}
    config["decay"] = [np.array([1, 2]), np.float32(0.7)]
    config["decay"][0] = list(config["decay"][0])

    def run():
        (trainer := trainer_with(Report(on="train_epoch_end"))).fit(Winner(config), loader())
        return trainer.model

    with trial.attempt():
        unbroken = run()
    trial.checkpoint = type(trial.checkpoint).from_directory(trial.folders[0])
    with trial.attempt():
        run()
    winner = Winner.load_from_checkpoint(trial.folders[-1] / "checkpoint", weights_only=True)
    assert_identical(winner.state_dict(), unbroken.state_dict())
    assert (winner.hparams.config, type(unbroken.hparams.config["lr"])) == (config, np.float32)


def test_arguments_work_as_yaml_and_omegaconf_hand_them_over(trial):
    options = pytest.importorskip("omegaconf").OmegaConf.create(
        {"metrics": {"epoch": "at"}, "on": ["validation_end"], "checkpoint_every": "2e0"}
    )
    for _ in range(2):
        with trial.attempt():
            fit(Report(**options, resume="false"))
    assert [each["epoch"] for each in trial.reports] == [0, 1, 2] * 2
    assert [bool(folder) for folder in trial.folders] == [False, True, True] * 2
    for name, value in {"checkpoint_every": "2.5", "save_checkpoints": "never"}.items():
        with pytest.raises(TypeError, match=name):
            Report(**{name: value})
