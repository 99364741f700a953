"""A stopped trial goes on where it was. The oracle is plain Lightning, never stopped."""

import os
from types import SimpleNamespace

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import pyarrow.fs
import torch
from packages.tunecb.tests.small_runs import fit, loader, make_module, plain_sgd, trainer_with
from ray import tune
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from testkit.compare import assert_identical
from testkit.trainers import outcome
from tunecb import TuneReportCheckpointCallback as Report


def with_schedulers(module):
    """The plateau scheduler reduces at every step but its first, so a lost step shows."""
    optimizer = plain_sgd(module)
    plateau = ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.999)
    decay = {"scheduler": ExponentialLR(optimizer, 0.99), "interval": "step"}
    return [optimizer], [decay, {"scheduler": plateau, "monitor": "mean_loss"}]


def stop_at_every_report(trial, make_callbacks, **options):
    """Return the last attempt's Trainer, and the events of all attempts."""
    events = []
    for _ in range(30):
        module = make_module(with_schedulers, options.get("lib", pl))
        with trial.attempt(stop_after=1):
            trainer = fit(*make_callbacks(), module=module, **options)
            return trainer, events + module.events
        events += module.events
    pytest.fail("The trial makes no progress.")


@pytest.mark.parametrize(
    "options",
    [{}, {"max_steps": 9}, {"validates": False}, {"check_val_every_n_epoch": 2}],
    ids=str,
)
@pytest.mark.parametrize(
    "on",
    [
        "validation_end",
        "validation_start",
        "train_epoch_start",
        "train_epoch_end",
        ["validation_end", "train_epoch_end"],
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.compat
def test_no_epoch_repeats_or_is_skipped(on, options, trial):
    if "validates" in options and on in ("validation_start", "validation_end"):
        on = [on, "train_end"]  # Alone, it would be refused.
    expected = fit(module=make_module(with_schedulers), **options)
    trainer, events = stop_at_every_report(trial, lambda: [Report(on=on)], **options)
    wanted = expected.lightning_module.events
    # Lightning has nothing to run once `max_steps` is reached, not even that epoch's end.
    assert events == wanted or ("max_steps" in options and events in (wanted[:-1], wanted[:-2]))
    assert_identical(outcome(trainer)["weights"], outcome(expected)["weights"])


def test_a_resume_from_the_last_batch_still_validates(lib, trial):
    expected = fit(module=make_module(with_schedulers), batch_size=12)
    trainer, events = stop_at_every_report(
        trial, lambda: [Report(on="train_batch_end")], batch_size=12, lib=lib
    )
    assert events == expected.lightning_module.events
    assert_identical(outcome(trainer), outcome(expected))


@pytest.mark.parametrize("on", ["train_batch_start", "train_batch_end", "validation_end"])
def test_a_resume_in_the_middle_of_an_epoch_keeps_the_count_of_steps(on, trial):
    options = {"val_check_interval": 2} if on == "validation_end" else {}
    expected = fit(module=make_module(with_schedulers), batch_size=3, **options)
    trainer, events = stop_at_every_report(trial, lambda: [Report(on=on)], batch_size=3, **options)
    assert events == expected.lightning_module.events
    assert trainer.lr_scheduler_configs[1].scheduler.last_epoch == 3


@pytest.mark.parametrize("on", ["validation_end", "train_epoch_end"])
@pytest.mark.parametrize(("size", "batches"), [(2, 6), (5, 3), (6, 2), (12, 1)])
def test_a_changed_batch_size_does_not_enter_the_finished_epoch(size, batches, on, trial):
    with trial.attempt(stop_after=1):
        fit(Report("at", on=on))
    with trial.attempt():
        events = fit(Report("at", on=on), batch_size=size).lightning_module.events
    trained = [event[1:] for event in events if event[0] == "train"]
    assert trained == [(epoch, index) for epoch in (1, 2) for index in range(batches)]
    assert [report["at"] for report in trial.reports] == [0, 1, 2]


@pytest.mark.parametrize(
    ("on", "monitor", "at_epoch_end"),
    [
        ("validation_end", "val_loss", True),
        ("validation_end", "val_loss", False),
        ("validation_end", "mean_loss", True),
        ("train_epoch_end", "val_loss", True),
    ],
)
def test_early_stopping_stops_at_the_same_epoch(on, monitor, at_epoch_end, trial):
    def stopper():
        return pl.callbacks.EarlyStopping(monitor, 100, 2, check_on_train_epoch_end=at_epoch_end)

    expected = fit(stopper(), module=make_module(with_schedulers), max_epochs=9)
    trainer, events = stop_at_every_report(trial, lambda: [Report(on=on), stopper()], max_epochs=9)
    assert events[-1][1] == expected.lightning_module.events[-1][1] == 2
    assert_identical(outcome(trainer)["weights"], outcome(expected)["weights"])


@pytest.mark.parametrize("on", ["validation_end", "train_epoch_end", "fit_end"])
def test_a_finished_trial_resumes_to_its_metrics_and_no_complaint(on, trial, recwarn, device):
    with trial.attempt():
        expected = fit(Report("val_loss", on=on), device=device)
    count = len(trial.reports)
    with trial.attempt():
        trainer = fit(Report("val_loss", on=on), device=device)
    assert len(trial.reports) == count
    assert_identical(trainer.callback_metrics["val_loss"], expected.callback_metrics["val_loss"])
    assert not [each for each in recwarn if "report" in str(each.message)]


def test_a_remote_checkpoint_is_fetched_and_its_copy_removed(trial, temp):
    with trial.attempt(stop_after=2):
        fit(Report("at", "in/a folder.ckpt"))
    store = pyarrow.fs.SubTreeFileSystem(str(trial.folders[1].parent), pyarrow.fs.LocalFileSystem())
    trial.checkpoint = tune.Checkpoint(trial.folders[1].name, store)
    with trial.attempt():
        fit(Report("at", "in/a folder.ckpt"))
    assert [report["at"] for report in trial.reports] == [0, 1, 2]
    assert not list(temp.rglob("*.ckpt"))


def test_resume_false_starts_from_the_given_path_or_anew(trial):
    with trial.attempt():
        fit(Report("at"))
    with trial.attempt():
        fit(Report("at", resume=False), ckpt_path=trial.folders[0] / "checkpoint")
    with trial.attempt():
        fit(Report("at", resume=False))
    assert [report["at"] for report in trial.reports] == [0, 1, 2, 1, 2, 0, 1, 2]


def test_each_fit_of_a_trial_resumes_only_from_its_own_checkpoint(trial):
    def three_folds():
        for fold in "abc":
            fit(Report({fold: "at"}), max_epochs=2)

    for stop_after in 3, 1, None:
        with trial.attempt(stop_after=stop_after):
            three_folds()
    seen = " ".join(f"{fold}{at:.0f}" for report in trial.reports for fold, at in report.items())
    assert seen == "a0 a1 b0 b1 c0 c1"


def test_a_checkpoint_under_another_name_is_an_error_and_no_silent_restart(trial):
    with trial.attempt(stop_after=1):
        fit(Report(filename="old"))
    with trial.attempt(), pytest.raises(FileNotFoundError, match=r"holds \['old'\], and not 'new'"):
        fit(Report(filename="new"))
    with trial.attempt():
        fit(Report(filename="new"), ckpt_path=trial.folders[0] / "old")
    assert [report["at"] for report in trial.reports] == [0, 1, 2]


@pytest.mark.parametrize(
    ("old", "new", "folder", "warns"),
    [
        ({"lr": 0.1}, {"lr": 0.1}, "storage", False),
        ({"lr": 0.1}, {"lr": 0.2}, "storage", True),
        ({}, {}, "storage", False),
        ({}, {}, "a clone's", True),
    ],
)
def test_a_checkpoint_of_rays_callback_warns_only_of_a_changed_config(
    old, new, folder, warns, trial, recwarn
):
    from ray.train._internal.session import get_session
    from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback as Rays

    for callback, hyperparameters, stop_after in (Rays("at"), old, 1), (Report("at"), new, None):
        module = make_module()
        module.hparams.update(hyperparameters)
        with trial.attempt(stop_after=stop_after):
            get_session().storage = SimpleNamespace(trial_dir_name=folder)
            fit(callback, module=module)
    assert [report["at"] for report in trial.reports] == [0, 1, 2]
    assert any("saved without tunecb" in str(each.message) for each in recwarn) == warns


def test_a_later_releases_state_is_refused(trial):
    with trial.attempt(stop_after=1):
        fit(Report())
    saved = torch.load(path := os.path.join(trial.checkpoint.path, "checkpoint"))
    torch.save(saved | {"tunecb": {"version": 3}}, path)
    with trial.attempt(), pytest.raises(ValueError, match="A newer tunecb wrote"):
        fit(Report())


def test_a_trainer_that_resumed_with_nothing_left_can_train_on(trial):
    with trial.attempt():
        fit(Report("at", on="train_epoch_end"), max_epochs=1)
    with trial.attempt():
        trainer = fit(Report("at", on="train_epoch_end"), max_epochs=1)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(trainer.lightning_module, loader(), loader())
    assert [report["at"] for report in trial.reports] == [0, 1]


def test_a_rate_finder_before_the_fit_does_not_use_up_the_checkpoint(trial, tmp_path):
    for stop_after in 2, None:
        with trial.attempt(stop_after=stop_after):
            trainer = trainer_with(Report("at"), root=tmp_path)
            finder, module = pl.tuner.Tuner(trainer), make_module()
            finder.lr_find(module, loader(), num_training=4, update_attr=False)
            trainer.fit(module, loader(), loader())
    assert [report["at"] for report in trial.reports] == [0, 1, 2]
