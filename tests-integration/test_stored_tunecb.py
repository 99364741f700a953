"""What each release of tunecb stored still opens whole. To add this release's: run this file."""

import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import torch
from ray.tune import Checkpoint

import tunecb
from testkit.cluster import StubTrial
from testkit.stored import new_folder, releases
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = releases("tunecb")
CLASSES = [tunecb.TuneCallback, tunecb.TuneReportCallback, tunecb.TuneReportCheckpointCallback]


def fit(rate, *callbacks, extra=None):
    model = make_model(pl, extra=extra)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model.configure_optimizers = lambda: ([optimizer], [halving])
    trainer = make_trainer(pl, "cpu", None, callbacks)
    trainer.fit(model, make_loader(), make_loader(shuffle=False))
    return trainer


def make_callback():
    return tunecb.TuneReportCheckpointCallback(
        {"score": "val_loss"}, "my.ckpt", checkpoint_every=2, stop_on_nan="score"
    )


def assert_reports_as_configured(callbacks, storage):
    """Check a fit with `callbacks` against the arguments in `make_callback`."""
    with (trial := StubTrial(storage)).attempt():
        fit(0.01, *callbacks)
    assert [list(report) for report in trial.reports] == [["score"]] * 3
    assert [each and (each / "my.ckpt").exists() for each in trial.folders] == [None, True, True]


@pytest.mark.parametrize("rate", [0.01, 0.03], ids=["the same config", "a mutated one"])
def test_a_trials_checkpoint(rate, stored, tmp_path):
    trial, seen = StubTrial(tmp_path), set()
    trial.checkpoint = Checkpoint.from_directory(stored)
    watch = pl.callbacks.LambdaCallback(on_train_start=lambda t, _: seen.update(t.callback_metrics))
    with trial.attempt():
        trainer = fit(rate, tunecb.TuneReportCheckpointCallback(), watch)
    assert (len(trial.reports), trainer.global_step) == (2, 12)
    assert "val_loss" in seen
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(rate / 8)


def test_an_unused_pickled_callback(stored, tmp_path):
    callbacks = pickle.loads((stored / "fresh.pickle").read_bytes())
    assert_reports_as_configured(pickle.loads(pickle.dumps(callbacks)), tmp_path / "again")
    assert_reports_as_configured(callbacks, tmp_path / "opened")


def test_the_pickled_deprecated_callback(stored, tmp_path):
    with (trial := StubTrial(tmp_path)).attempt():
        fit(0.01, pickle.loads((stored / "deprecated.pickle").read_bytes()))
    assert ([list(each) for each in trial.reports], trial.folders) == ([["loss"]] * 3, [None] * 3)


def test_a_callback_in_the_hyperparameters(stored, tmp_path):
    checkpoint = torch.load(stored / "hyperparameters.ckpt", weights_only=False)
    assert_reports_as_configured([checkpoint["hyper_parameters"]["extra"]], tmp_path)


def test_weights_only_opens_the_classes_that_the_user_allows(stored):
    with torch.serialization.safe_globals(CLASSES):
        *classes, callback = torch.load(stored / "classes.pt", weights_only=True)
    assert classes == CLASSES
    assert vars(callback) == vars(tunecb.TuneCallback("fit_end"))


def write(folder):
    with tempfile.TemporaryDirectory() as storage:
        with (trial := StubTrial(Path(storage, "stopped"))).attempt(stop_after=1):
            fit(0.01, tunecb.TuneReportCheckpointCallback())
        shutil.copy(trial.folders[0] / "checkpoint", folder)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        deprecated = tunecb.TuneReportCallback("loss")
    pickles = {"fresh": [make_callback()], "deprecated": deprecated}
    for name, value in pickles.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    fit(0.01, extra=make_callback()).save_checkpoint(folder / "hyperparameters.ckpt")
    torch.save([*CLASSES, tunecb.TuneCallback("fit_end")], folder / "classes.pt")


if __name__ == "__main__":
    write(new_folder(tunecb))
