"""tunecb beside ckptio's plugins and schedcb's schedules."""

import importlib
import time
import warnings

import lightning.pytorch as pl
import pytest
import torch

pytest.importorskip("ray")

import ckptio
import schedcb
from ckptio.lightning import CheckpointIO, ExactResume
from schedcb.lightning import ScheduleCallback
from testkit.cluster import StubTrial
from testkit.compare import assert_identical, differences
from testkit.disk import Disk
from testkit.trainers import make_loader, make_model, make_trainer, outcome
from tunecb import TuneReportCheckpointCallback as Report

pytestmark = pytest.mark.filterwarnings("error:The resumed run may not be")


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


def test_without_exact_resume_the_random_state_is_lost(trial):
    trainer = stopping_at_every_report(trial, lambda: fit([Report()]))
    assert trainer.global_step == 12
    assert differences(outcome(trainer)["weights"], outcome(fit([]))["weights"])


@pytest.mark.parametrize("on", ["validation_end", "train_epoch_start"])
def test_with_exact_resume_a_new_batch_size_skips_and_repeats_no_epoch(on, trial):
    warnings.filterwarnings("ignore", "The resumed run may not be")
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
@pytest.mark.compat
def test_a_mutation_holds_under_a_schedule(name, change, exact, on, order, trial):
    for config, stop_after in (OLD, 3), (OLD | change, None):
        with trial.attempt(stop_after=stop_after):
            reports = [Report(on=on), *(make() for make in exact)]
            values = values_under(name, config, reports, order)
    expected = values_under(name, OLD | change, [])[3 * 16 :]
    assert len(values) == 2 * 16
    assert values == (pytest.approx(expected, rel=1e-12) if change else expected)
