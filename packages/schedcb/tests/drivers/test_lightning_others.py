"""A schedule beside Lightning's other callbacks, its native schedulers and its config tools."""

import importlib
import sys

import lightning.pytorch as pl
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from schedcb import CosineAnnealingLR, ReduceLROnPlateau, StepLR, from_config, simulate
from schedcb.lightning import ScheduleCallback
from testkit.trainers import make_trainer

DATA = DataLoader(torch.arange(24.0).view(24, 1), batch_size=2)


class Module(pl.LightningModule):
    def __init__(self, native=None, norm=False):
        super().__init__()
        self.native, self.rates = native, []
        layers = [torch.nn.Linear(1, 1), *[torch.nn.BatchNorm1d(1)] * norm]
        self.network = torch.nn.Sequential(*layers)

    def training_step(self, batch):
        return self.network(batch).mean()

    def validation_step(self, batch):
        self.log("val_loss", 1.0)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return ([optimizer], [self.native(optimizer)]) if self.native else optimizer


def rates(root, *callbacks, resume=None, module=None, epochs=6, data=DATA, **options):
    # The state of torch 2.6's SWALR holds a method, which `weights_only` refuses.
    trainer = make_trainer(pl, "cpu", root, callbacks, max_epochs=epochs, limit_val_batches=1)
    trainer.fit(
        module := module or Module(**options), data, data, ckpt_path=resume, weights_only=False
    )
    return module.rates


PAIRS = {
    "epochs": (CosineAnnealingLR, lambda o: lr_scheduler.CosineAnnealingLR(o, 6)),
    "steps": (
        lambda: CosineAnnealingLR(interval="step"),
        lambda o: {"scheduler": lr_scheduler.CosineAnnealingLR(o, 18), "interval": "step"},
    ),
    "plateau": (
        lambda: ReduceLROnPlateau(patience=0),
        lambda o: {
            "scheduler": lr_scheduler.ReduceLROnPlateau(o, patience=0),
            "monitor": "val_loss",
        },
    ),
}


@pytest.mark.slow
@pytest.mark.compat
@pytest.mark.parametrize(("order", "norm"), [(1, False), (-1, True)])
@pytest.mark.parametrize("at_epoch_end", [True, False])
@pytest.mark.parametrize(("ours", "native"), PAIRS.values(), ids=PAIRS)
def test_weight_averaging_takes_over_as_from_a_native_scheduler(
    ours, native, at_epoch_end, order, norm, tmp_path
):
    data = DataLoader(DATA.dataset, batch_size=8)

    def run(name, epoch=None):
        saving = {"save_top_k": -1, "save_on_train_epoch_end": at_epoch_end}
        saver = pl.callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", **saving)
        callbacks = [pl.callbacks.StochasticWeightAveraging(0.005, 4, annealing_epochs=20)]
        callbacks += [ScheduleCallback(ours())] * (name == "ours")
        resume = None if epoch is None else tmp_path / name / f"epoch={epoch}.ckpt"
        options = {"native": native if name == "native" else None, "norm": norm, "resume": resume}
        return rates(tmp_path, *callbacks[::order], saver, data=data, **options)

    assert run("ours") == (whole := run("native"))
    for epoch in 1, 2:  # Lightning loses a native plateau's step when it resumes.
        assert run("ours", epoch) == whole[3 * (epoch + 1) :]
    assert run("ours", 3) == run("native", 3)


def test_lengths_count_the_steps_that_varying_accumulation_leaves(tmp_path):
    accumulation = pl.callbacks.GradientAccumulationScheduler({1: 2, 3: 5})
    schedule = CosineAnnealingLR(interval="step", warmup="2ep")
    seen = rates(tmp_path, accumulation, ScheduleCallback(schedule))
    assert len(seen) == 12 + 2 * 6 + 3 * 3
    assert seen == simulate(
        CosineAnnealingLR(interval="step", warmup=18), initial=0.1, total_steps=33
    )


def test_a_native_scheduler_on_the_same_rate_is_refused(tmp_path):
    options = {"native": lambda optimizer: lr_scheduler.StepLR(optimizer, 1), "epochs": 1}
    with pytest.raises(ValueError, match=r"the StepLR from configure_optimizers.*Return only"):
        rates(tmp_path, ScheduleCallback(CosineAnnealingLR()), **options)
    rates(tmp_path, ScheduleCallback(CosineAnnealingLR(param="weight_decay")), **options)


def test_another_optimizer_may_have_a_native_scheduler_or_none(tmp_path):
    class Three(Module):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(self.parameters(), 0.1) for _ in range(3)]
            return optimizers, [lr_scheduler.StepLR(optimizers[1], 1)]

    (module := Three()).automatic_optimization = False
    seen = rates(tmp_path, ScheduleCallback(StepLR(1, 0.5)), module=module, epochs=2)
    assert seen[-3:] == [0.05, 0.1, 0.1]


@pytest.mark.parametrize("place", ["callbacks", "configure_optimizers", "configure_callbacks"])
def test_a_schedule_in_the_wrong_place_says_what_to_do(place, tmp_path):
    module = Module(native=(lambda _: StepLR(1)) if place == "configure_optimizers" else None)
    if place == "configure_callbacks":
        module.configure_callbacks = lambda: [StepLR(1)]
    with pytest.raises(TypeError, match=r"callbacks=\[schedcb\.lightning\.ScheduleCallback"):
        rates(tmp_path, *[StepLR(1)] * (place == "callbacks"), module=module)


class Configured(Module):
    def __init__(self, schedule):
        super().__init__()
        self.save_hyperparameters()

    def configure_callbacks(self):
        given = self.hparams.schedule
        return ScheduleCallback(from_config(given) if isinstance(given, dict) else given)


@pytest.mark.parametrize("as_data", [False, True])
def test_hparams_yaml_shows_the_config(as_data, tmp_path):
    schedule = CosineAnnealingLR(interval="step", warmup="10%")
    logger = pl.loggers.CSVLogger(tmp_path, "", "")
    trainer = make_trainer(pl, "cpu", tmp_path, [], logger=logger, max_epochs=1)
    trainer.fit(Configured(schedule.config() if as_data else schedule), DATA, DATA)
    shown = importlib.import_module("yaml").safe_load((tmp_path / "hparams.yaml").read_text())
    assert shown == {"schedule": schedule.config()}
    if as_data:
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")
        assert Configured.load_from_checkpoint(path, weights_only=True).hparams == shown


def test_lightning_cli_builds_a_schedule_from_yaml(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    (tmp_path / "run.yaml").write_text(f"""
seed_everything: 0
trainer:
  max_epochs: 2
  accelerator: cpu
  default_root_dir: {tmp_path}
  enable_progress_bar: false
  callbacks:
    - class_path: schedcb.lightning.ScheduleCallback
      init_args:
        schedule:
          class_path: schedcb.CosineAnnealingLR
          init_args:
            T_max: 2e1
            eta_min: 1e-3
            interval: step
            warmup: 5K tokens
            tokens_per_step: 1e3
            total_steps: 1e4
""")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = importlib.import_module("lightning.pytorch.cli").LightningCLI

    def build(config):
        return cli(make_module, args=["--config", str(config)], run=False)

    first = build(tmp_path / "run.yaml")
    first.trainer.fit(first.model, DATA, DATA)
    expected = CosineAnnealingLR(20, 1e-3, interval="step", warmup=5)
    assert first.model.rates == simulate(expected, initial=0.1, total_steps=24)
    (saved,) = tmp_path.glob("lightning_logs/*/config.yaml")
    schedules = [
        next(c for c in each.trainer.callbacks if isinstance(c, ScheduleCallback)).schedule.config()
        for each in (first, build(saved))
    ]
    assert schedules[0] == schedules[1]


def make_module() -> Module:
    return Module()


def test_hydra_builds_a_schedule_from_yaml(tmp_path):
    hydra = pytest.importorskip("hydra")
    (tmp_path / "run.yaml").write_text("""
by_target:
  _target_: schedcb.SequentialLR
  schedulers:
    - {_target_: schedcb.LinearLR, total_iters: 10%}
    - {_target_: schedcb.MultiStepLR, milestones: [1e1, 1 epoch], gamma: 5e-1}
  milestones: [10%]
  interval: step
by_name:
  name: SequentialLR
  schedulers:
    - {name: LinearLR, total_iters: 10%}
    - {name: MultiStepLR, milestones: [10, 12], gamma: 0.5}
  milestones: ${by_target.milestones}
  interval: step
""")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        config = hydra.compose("run")
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    seen = rates(tmp_path, ScheduleCallback(hydra.utils.instantiate(config.by_target)), saver)
    assert seen[-1] == pytest.approx(0.025)
    resume = tmp_path / "epoch=0.ckpt"
    assert torch.load(resume, weights_only=True)["epoch"] == 0
    assert (
        rates(tmp_path, ScheduleCallback(from_config(config.by_name)), resume=resume) == seen[12:]
    )
