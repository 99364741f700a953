"""tunecb beside ckptio's plugins and schedcb's schedules."""

import argparse
import functools
import importlib
import time

import lightning.pytorch as pl
import pytest
import torch

pytest.importorskip("ray")

import ckptio
import schedcb
from ckptio.lightning import CheckpointIO, ExactResume
from schedcb.lightning import ScheduleCallback
from testkit.cluster import StubTrial
from testkit.compare import assert_identical
from testkit.disk import Disk
from testkit.trainers import make_loader, make_model, make_trainer, outcome
from tunecb import TuneReportCheckpointCallback as Report


@pytest.fixture
def trial(tmp_path):
    return StubTrial(tmp_path / "storage")


def fit(callbacks, *, lib=pl, model=None, stateful=False, device="cpu", **options):
    torch.manual_seed(0)
    model = model or make_model(lib)
    trainer = make_trainer(lib, device, None, callbacks, **options)
    trainer.fit(model, make_loader(stateful=stateful), make_loader(shuffle=False))
    return trainer


def stopping_at_every_report(trial, run):
    for _ in range(20):
        with trial.attempt(stop_after=1):
            return run()
    pytest.fail("The trial makes no progress.")


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("on", ["validation_end", "train_epoch_end", "train_batch_end"])
@pytest.mark.slow
@pytest.mark.compat
def test_with_exact_resume_a_stopped_trial_ends_bit_identical(on, order, namespace, trial, device):
    lib = importlib.import_module(namespace)
    options = {"lib": lib, "stateful": on == "train_batch_end", "device": device}
    trainer = stopping_at_every_report(
        trial, lambda: fit([Report(on=on), ExactResume()][::order], **options)
    )
    assert len(trial.reports) == (12 if on == "train_batch_end" else 3)
    assert_identical(outcome(trainer)["weights"], outcome(fit([], **options))["weights"])


def test_ckptios_plugin_reads_the_classes_of_the_hyperparameters(trial):
    def run():
        model = make_model(pl, extra=argparse.Namespace(width=3))
        return fit([Report()], model=model, plugins=[CheckpointIO(durable=False)])

    assert stopping_at_every_report(trial, run).global_step == 12


@pytest.mark.parametrize("on", ["validation_end", "train_epoch_start"])
def test_with_exact_resume_a_new_batch_size_skips_and_repeats_no_epoch(on, trial):
    for batch_size, stop_after in (4, 1), (2, None):
        with trial.attempt(stop_after=stop_after):
            data = torch.utils.data.DataLoader(torch.ones(8, 4), batch_size)
            trainer = make_trainer(pl, "cpu", None, [Report(on=on), ExactResume()])
            trainer.fit(make_model(pl), data, data)
    assert trainer.global_step == 2 + 4 + 4


def test_a_background_write_lands_before_its_report(trial, monkeypatch):
    Disk(monkeypatch.setattr).before_write = lambda: time.sleep(0.2)
    with trial.attempt():
        fit([Report()], plugins=[CheckpointIO(background=True, durable=False)])
    assert [ckptio.load(folder / "checkpoint")["epoch"] for folder in trial.folders] == [0, 1, 2]


OLD = {"lr": 0.01, "weight_decay": 0.1, "gamma": 0.9}
SCHEDULES = {
    "step": lambda c: schedcb.StepLR(1, c["gamma"]),
    "cosine": lambda c: schedcb.CosineAnnealingLR(
        eta_min=c["gamma"] / 200, interval="step", warmup=2
    ),
    "onecycle": lambda c: schedcb.OneCycleLR(c["lr"], pct_start=c["gamma"] / 2),
    "plateau": lambda c: schedcb.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.999),
}


class Noting(pl.Callback):
    def __init__(self):
        self.values = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        group = optimizer.param_groups[0]
        self.values += [group["lr"], group["weight_decay"], *group["betas"]]


def values_under(name, config, reports, order=1):
    """Fit for five epochs, and return what the optimizer ran with at each step."""
    model, noting = make_model(pl), Noting()
    settings = {key: config[key] for key in ("lr", "weight_decay")}
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), **settings)
    callbacks = [*reports, ScheduleCallback(SCHEDULES[name](config))][::order]
    fit([*callbacks, noting], model=model, max_epochs=5)
    return noting.values


@pytest.mark.parametrize(
    ("on", "order"), [("validation_end", 1), ("validation_end", -1), ("train_epoch_end", -1)]
)
@pytest.mark.parametrize("exact", [[], [ExactResume]], ids=["plain", "exact"])
@pytest.mark.parametrize(
    "change", [{}, {"lr": 0.02, "weight_decay": 0.3, "gamma": 0.5}], ids=["same", "changed"]
)
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.slow
def test_a_mutation_holds_under_a_schedule(name, change, exact, on, order, trial):
    for config, stop_after in (OLD, 3), (OLD | change, None):
        with trial.attempt(stop_after=stop_after):
            reports = [Report(on=on), *(make() for make in exact)]
            values = values_under(name, config, reports, order)
    expected = values_under(name, OLD | change, [])[3 * 16 :]
    assert len(values) == 2 * 16
    assert values == (pytest.approx(expected, rel=1e-12) if change else expected)


def rates_with(batch_size, accumulate, schedule, *others, **options):
    model, noting = make_model(pl), Noting()
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), 0.01)
    callbacks = [*others, ScheduleCallback(schedule()), noting]
    options = {
        "max_epochs": 6,
        "accumulate_grad_batches": accumulate,
        "limit_val_batches": 1,
    } | options
    data = torch.utils.data.DataLoader(torch.ones(40, 4), batch_size)
    make_trainer(pl, "cpu", None, callbacks, **options).fit(model, data, data)
    return noting.values[::4]


@pytest.mark.slow
@pytest.mark.parametrize("on", ["validation_end", "train_epoch_end"])
@pytest.mark.parametrize("new", [(8, 1), (2, 1), (4, 3)], ids=["larger", "smaller", "accumulated"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda: schedcb.CosineAnnealingLR(interval="step"),
        lambda: schedcb.ExponentialLR(0.9, interval="step"),
        lambda: schedcb.StepLR(2, warmup="5ep"),
    ],
    ids=["cosine", "no length", "a warm-up"],
)
def test_a_schedule_in_steps_follows_a_new_batch_size_and_back(schedule, new, on, trial):
    for first, sizes in (0, (4, 1)), (2, new), (4, (4, 1)):
        trial.checkpoint = trial.checkpoint and type(trial.checkpoint)(trial.folders[first - 1])
        with trial.attempt():
            seen = rates_with(*sizes, schedule, Report(on=on))
        fresh = rates_with(*sizes, schedule)
        assert seen == pytest.approx(fresh[len(fresh) * first // 6 :], rel=1e-12)
        trial.folders[first:] = trial.folders[first - 6 :]


def test_a_run_that_is_limited_by_steps_keeps_its_step_under_a_new_batch_size(trial):
    def run(batch_size, *others):
        cosine = functools.partial(schedcb.CosineAnnealingLR, interval="step")
        return rates_with(batch_size, 1, cosine, *others, max_steps=40, max_epochs=-1)

    with trial.attempt(stop_after=2):
        run(4, Report())
    with trial.attempt():
        assert run(8, Report()) == run(8)[20:]


@pytest.mark.slow
def test_a_schedule_keeps_the_rate_that_the_finder_found(trial, tmp_path):
    def run():
        torch.manual_seed(0)
        model, noting = make_model(pl), Noting()
        model.hparams.lr = 0.01
        model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), model.hparams.lr)
        callbacks = [
            pl.callbacks.LearningRateFinder(num_training_steps=30, max_lr=0.1),
            Report(),
            noting,
        ]
        trainer = make_trainer(
            pl, "cpu", tmp_path, [*callbacks, ScheduleCallback(schedcb.StepLR(1))], max_epochs=8
        )
        trainer.fit(model, make_loader(), make_loader(shuffle=False))
        return noting.values[::4]

    with trial.attempt():
        unbroken = run()
    trial.checkpoint = type(trial.checkpoint)(trial.folders[0])
    with trial.attempt():
        assert run() == unbroken[4:]
    assert unbroken[0] != 0.01
