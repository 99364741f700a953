"""`ScheduleCallback` under real Trainers."""

import importlib
import math
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import yaml
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from schedcb import (
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    OneCycleLR,
    ReduceLROnPlateau,
    Schedule,
    StepLR,
    from_config,
    simulate,
)
from schedcb.lightning import ScheduleCallback
from testkit.kill import run_ranks


def plateau(**options):
    return ReduceLROnPlateau(factor=0.5, patience=0, **options)


def halving(**options):
    return ExponentialLR(0.5, interval="step", **options)


class Saver(pl.Callback):
    """Saves a checkpoint in each call of one hook."""

    def __init__(self, folder, hook):
        self.files = []

        def save(trainer, *args):
            if not trainer.sanity_checking:
                self.files.append((folder / f"{hook}-{len(self.files)}.ckpt", trainer.global_step))
                trainer.save_checkpoint(self.files[-1][0])

        setattr(self, hook, save)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(3, 1))


@pytest.fixture
def fit(rig, tmp_path):
    def fit(*callbacks, on=None, **options):
        wrapped = [ScheduleCallback(c) if isinstance(c, Schedule) else c for c in callbacks]
        return (on or rig()).fit_lightning(tmp_path, *wrapped, **options)

    return fit


@pytest.fixture
def checkpoint(fit, tmp_path):
    """Train for two epochs of four, and return the checkpoint."""

    def checkpoint(*callbacks, **options):
        fit(*callbacks, saver := Saver(tmp_path, "on_train_epoch_end"), **options)
        return saver.files[1][0]

    return checkpoint


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_both_namespaces_with_a_learning_rate_monitor(namespace, fit, tmp_path):
    lib = importlib.import_module(namespace)
    monitor = lib.callbacks.LearningRateMonitor("step")
    callback = pickle.loads(pickle.dumps(ScheduleCallback(halving(warmup=2))))
    logger = lib.loggers.CSVLogger(tmp_path)
    run = fit(monitor, callback, lib=lib, logger=logger, log_every_n_steps=1)
    assert (
        monitor.lrs["lr-AdamW/pg1"] == run.column() == [0.05] + [0.1 / 2**n for n in range(1, 12)]
    )


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"accumulate_grad_batches": 2}, 8),
        ({"max_steps": 7}, 7),
        ({"max_steps": 7, "max_epochs": -1}, 7),
        ({"limit_train_batches": 2}, 8),
        ({"max_steps": 7, "data": DataLoader(Stream())}, 7),
    ],
)
def test_the_length_comes_from_the_trainer(options, total, fit, rig):
    oracle = rig()
    oracle.run_bare(lr_scheduler.CosineAnnealingLR(oracle.optimizer, total), "step")
    assert fit(CosineAnnealingLR(interval="step"), **options).used == oracle.used[:total]


@pytest.mark.parametrize("options", [{"data": DataLoader(Stream())}, {"max_epochs": -1}])
def test_a_length_that_the_trainer_does_not_know(options, fit):
    with pytest.raises(ValueError, match=r"total number of steps.*total_steps="):
        fit(OneCycleLR(1.0), **options)


def test_unsized_data_with_total_steps(fit):
    run = fit(OneCycleLR(1.0, 12, warmup="1ep"), plateau(), data=DataLoader(Stream()))
    assert run.used == fit(OneCycleLR(1.0, warmup=3), plateau()).used


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_amp_skips_does_not_count(fused, fit, rig):
    def training_step(module, batch, batch_idx):
        return module.network(batch).sum() * (math.inf if batch_idx == 1 else 1)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    amp = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    run = fit(halving(), on=rig(fused=fused), plugins=[amp], hooks={"training_step": training_step})
    assert run.values()[0]["lr"] == 0.1 / 2**8


def test_manual_optimization_with_two_optimizers(fit, checkpoint, rig):
    def setting():
        first, second = rig(), rig()

        def training_step(module, batch, batch_idx):
            for optimizer in module.optimizers()[: 1 + (batch_idx == 0)]:
                optimizer.step()

        hooks = {
            "automatic_optimization": False,
            "configure_optimizers": lambda _: [first.optimizer, second.optimizer],
            "training_step": training_step,
        }
        callbacks = [ScheduleCallback(halving(), optimizer=number) for number in (0, 1)]
        return (first, second), callbacks, {"on": first, "hooks": hooks}

    _, callbacks, options = setting()
    file = checkpoint(*callbacks, **options)
    runs, callbacks, options = setting()
    fit(*callbacks, resume=file, **options)
    assert [run.values()[0]["lr"] for run in runs] == [0.1 / 2**12, 0.1 / 2**4]
    with pytest.raises(ValueError, match="total number of steps"):
        fit(ScheduleCallback(OneCycleLR(1.0), optimizer=0), max_steps=8, **setting()[2])


def test_bad_arguments(fit):
    with pytest.raises(TypeError, match="schedule from schedcb"):
        ScheduleCallback(lr_scheduler.StepLR)
    with pytest.raises(ValueError, match="optimizer=1, and the Trainer has 1"):
        fit(ScheduleCallback(halving(), optimizer=1))
    with pytest.raises(KeyError, match=r"'accuracy'.*\['val_loss'\]"):
        fit(plateau(monitor="accuracy"))


def rising(name, *, in_validation=True, **how):
    """Hooks that log a metric which gets worse at each step, so that a plateau always reduces."""

    def log(module):
        module.log(name, float(module.global_step), **how)

    def training_step(module, batch):
        log(module)
        return module.network(batch).sum()

    if in_validation:
        return {"validation_step": lambda module, batch: None, "on_validation_epoch_end": log}
    return {"training_step": training_step}


TRAINING_STEP = rising("val_loss", in_validation=False) | {"validation_step": lambda *_: None}
AVERAGE = TRAINING_STEP | rising("val_loss", in_validation=False, on_step=False, on_epoch=True)
PLATEAUS = {
    "each epoch": ({"hooks": rising("val_loss")}, 4),
    "every other epoch": ({"hooks": rising("val_loss"), "check_val_every_n_epoch": 2}, 2),
    "across epochs": (
        {"hooks": rising("val_loss"), "val_check_interval": 2, "check_val_every_n_epoch": None},
        6,
    ),
    "a training metric": ({"hooks": TRAINING_STEP}, 4),
    "no validation": ({"hooks": TRAINING_STEP, "limit_val_batches": 0}, 4),
    "an average": ({"hooks": AVERAGE}, 4),
    "an average, no validation": ({"hooks": AVERAGE, "limit_val_batches": 0}, 4),
}


@pytest.mark.parametrize("name", PLATEAUS)
def test_plateau_steps_once_per_validation_and_resumes_from_any_hook(name, fit, tmp_path):
    options, count = PLATEAUS[name]
    hooks = (
        "on_train_batch_end",
        "on_validation_epoch_end",
        "on_validation_end",
        "on_train_epoch_end",
    )
    savers = [Saver(tmp_path, hook) for hook in hooks]
    whole = fit(*savers, schedule := plateau(), **options)  # They save before the schedule steps.
    assert schedule.scheduler.last_epoch == count
    assert whole.values()[0]["lr"] == 0.1 / 2 ** (count - 1)
    steps = [6] if "average" in name else [4, 6]
    for file, step in (each for saver in savers for each in saver.files if each[1] in steps):
        resumed = fit(schedule := plateau(), resume=file, **options)
        assert resumed.used == whole.used[step:], file.name
        assert schedule.scheduler.last_epoch == count, file.name


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_an_average_that_lightning_loses_is_restored(reduction, fit, tmp_path):
    def training_step(module, batch):
        loss = [9.0, 9.0, 9.0, 0.7, 0.3, 0.1][module.global_step]
        module.log("loss", loss, on_step=False, on_epoch=True, reduce_fx=reduction)
        return module.network(batch).sum()

    options = {"hooks": {"training_step": training_step}, "max_epochs": 2}
    saver = Saver(tmp_path, "on_train_batch_end")
    fit(whole := plateau(monitor="loss"), saver, **options)
    fit(resumed := plateau(monitor="loss"), resume=saver.files[4][0], **options)
    assert resumed.scheduler.best == whole.scheduler.best


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_train_end"])
def test_an_epoch_that_max_steps_cuts_counts_once(hook, fit, tmp_path):
    whole = fit(StepLR(1), max_steps=12, max_epochs=-1)
    file, start = None, 0
    for stop in 4, 8, 12:
        saver = Saver(tmp_path, hook)
        run = fit(saver, StepLR(1), max_steps=stop, max_epochs=-1, resume=file)
        assert run.used == whole.used[start:stop]
        file, start = saver.files[-1]


def test_another_rate_in_configure_optimizers_takes_effect(fit, checkpoint, rig):
    def make(**options):
        return CosineAnnealingLR(warmup=8, **options), halving(param="weight_decay")

    file, new = checkpoint(*make()), {"lr": 0.4, "weight_decay": 0.3}
    assert fit(*make(), on=rig(**new), resume=file).used == fit(*make(), on=rig(**new)).used[6:]
    with pytest.raises(ValueError, match=r"lr was 0\.1, now 0\.4"):
        fit(*make(on_change="error"), on=rig(**new), resume=file)


def test_a_resume_with_larger_steps_keeps_its_tokens_and_ends_with_the_run(fit, checkpoint, rig):
    def make(tokens):
        text = f"{{name: CosineAnnealingLR, warmup: 1K tokens, tokens_per_step: {tokens}}}"
        return from_config(yaml.safe_load(text))

    file = checkpoint(make("1e2"), max_steps=10)
    planned = fit(CosineAnnealingLR(warmup=5, interval="step"), max_steps=5)
    assert fit(make("2e2"), max_steps=8, resume=file).used == planned.used[3:]


def test_manual_steps_that_the_lengths_do_not_count_are_refused(fit, rig):
    def train(schedule, steps_in, **options):
        def training_step(module, batch, batch_idx):
            for _ in range(steps_in[batch_idx]):
                module.optimizers().step()

        hooks = {"automatic_optimization": False, "training_step": training_step}
        return fit(schedule, hooks=hooks, **options).column()

    def cosine(**options):
        return CosineAnnealingLR(interval="step", **options)

    for steps_in, word in ([0, 0, 1], "fewer"), ([2, 2, 2], "more"):
        with pytest.raises(ValueError, match=f"takes {word}.*total_steps="):
            train(cosine(), steps_in)
    expected = simulate(cosine(), initial=0.1, total_steps=4)
    assert train(cosine(total_steps=4), [0, 0, 1]) == expected
    assert train(cosine(), [0, 0, 1], max_steps=4, max_epochs=-1) == expected
    assert train(CosineAnnealingLR(), [0, 0, 1]) == expected
    unbounded = Schedule(lambda o, _: lr_scheduler.StepLR(o, 2, 0.5), interval="step")
    assert train(unbounded, [0, 0, 1]) == [0.1, 0.1, 0.05, 0.05]
    assert len(train(cosine(), [1, 1, 1])) == 12


def test_validating_outside_fit_changes_nothing(fit, checkpoint):
    file = checkpoint(plateau())
    run = fit(callback := ScheduleCallback(plateau()))
    before = callback.state_dict()
    run.trainer.validate(run.module, run.loaders[1], file, verbose=False)
    assert callback.state_dict() == before
    assert fit(callback).used == run.used  # A new Trainer starts the schedule anew.


def test_a_second_fit_of_one_trainer_continues(fit):
    run = fit(plateau(), StepLR(2, interval="step"), max_epochs=2)
    run.trainer.fit_loop.max_epochs = 4
    run.trainer.fit(run.module, *run.loaders)
    assert run.used == fit(plateau(), StepLR(2, interval="step")).used


@pytest.mark.parametrize("order", [1, -1])
def test_several_schedules_resume_together(order, fit, tmp_path):
    def make():
        rate = CosineAnnealingLR(eta_min=0.01), plateau(warmup=8)  # Their order of steps shows.
        return *rate[::order], halving(param="weight_decay")

    savers = [Saver(tmp_path, hook) for hook in ("on_train_batch_end", "on_validation_end")]
    whole = fit(*savers, *make())
    for file, step in savers[0].files[5], savers[1].files[1]:
        assert fit(*make(), resume=file).used == whole.used[step:]


def test_a_state_that_was_loaded_early(fit, rig):
    first, schedule = rig(), ExponentialLR(0.5)
    schedule.load_state_dict(
        first.loop(old := first.attach(ExponentialLR(0.5))).save(old)["schedule"]
    )
    assert fit(schedule, max_epochs=2).column()[::3] == [0.1 / 16, 0.1 / 32]


def test_a_checkpoint_of_another_class_or_version_is_refused(fit, checkpoint):
    file = checkpoint(StepLR(1))
    with pytest.raises(ValueError, match="of StepLR, and this schedule is ExponentialLR"):
        fit(halving(), resume=file)
    with pytest.raises(ValueError, match="Upgrade schedcb"):
        ScheduleCallback(halving()).load_state_dict({"version": 99})


def test_a_checkpoint_from_lightnings_own_scheduler_is_caught_up(fit, checkpoint, rig):
    old = rig()
    config = {"scheduler": lr_scheduler.ExponentialLR(old.optimizer, 0.5), "interval": "step"}
    file = checkpoint(on=old, hooks={"configure_optimizers": lambda _: ([old.optimizer], [config])})
    with pytest.warns(UserWarning, match="as if it had followed 6 steps"):
        assert fit(halving(), resume=file).used == old.used[6:]


def test_a_group_that_a_finetuning_callback_adds_resumes(fit, checkpoint, rig):
    class Thaw(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            module.extra = torch.nn.Linear(1, 1).requires_grad_(False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(
                    module.extra, optimizer, lr=0.4, initial_denom_lr=1
                )

    whole = fit(Thaw(), OneCycleLR(1.0))
    assert whole.used[5][2] == whole.used[5][0]
    file = checkpoint(Thaw(), OneCycleLR(1.0))
    assert fit(Thaw(), OneCycleLR(1.0), resume=file).used == whole.used[6:]


def test_a_fit_that_raises_detaches(fit, rig):
    run = rig()
    with pytest.raises(ZeroDivisionError):
        fit(halving(), on=run, hooks={"training_step": lambda *_: 1 / 0})
    run.optimizer.step()
    assert run.values()[0]["lr"] == 0.1


class Tuner(pl.Callback):
    """Acts as a tuner does: after the restore, it sets the values that no schedule sets."""

    def on_fit_start(self, trainer, module):
        schedules = [each for each in trainer.callbacks if hasattr(each, "adopt_config")]
        self.claimed = [pair for each in schedules for pair in each.adopt_config(trainer)]
        self.fresh = [dict(group) for group in trainer.optimizers[0].param_groups]

    def on_train_start(self, trainer, module):
        keys = {"lr", "betas", "weight_decay"} - {key for _, key in self.claimed}
        for group, fresh in zip(trainer.optimizers[0].param_groups, self.fresh, strict=True):
            group.update({key: fresh[key] for key in keys})


NEW_CONFIG = {"lr": 0.4, "weight_decay": 0.3, "betas": (0.8, 0.5)}


def test_adopt_config_gives_the_values_of_a_run_begun_with_the_new_one(case, fit, checkpoint, rig):
    file = checkpoint(case.ours(warmup=8))
    expected = fit(case.ours(warmup=10), on=rig(**NEW_CONFIG))
    for order in 1, -1:
        run, tuner = rig(**NEW_CONFIG), Tuner()
        fit(*[tuner, case.ours(warmup=10)][::order], on=run, resume=file)
        assert run.used == expected.used[6:]
        assert run.optimizer.param_groups[0]["betas"][1] == 0.5
        keys = ["lr", "betas"] if "Cycl" in case.name else ["lr"]
        assert tuner.claimed == [(run.optimizer, key) for key in keys]


def test_adopt_config_with_several_schedules_and_then_a_plain_resume(
    fit, checkpoint, rig, tmp_path
):
    def make():
        return OneCycleLR(1.0), halving(param="weight_decay"), halving(param=("betas", 1))

    file, expected = checkpoint(*make()), fit(*make(), on=rig(**NEW_CONFIG))
    for order in 1, -1:
        saver = Saver(tmp_path, "on_train_batch_end")
        run = fit(*[Tuner(), *make()][::order], saver, on=rig(**NEW_CONFIG), resume=file)
        assert run.used == expected.used[6:]
        assert run.optimizer.param_groups[0]["betas"][1] == 0.5 / 2**12
    assert fit(*make(), on=rig(**NEW_CONFIG), resume=saver.files[1][0]).used == expected.used[8:]


@pytest.mark.parametrize(("order", "number"), [(1, float), (-1, float), (1, torch.tensor)])
def test_adopt_config_with_two_schedules_for_the_rate(order, number, fit, checkpoint, rig):
    def make(factor=0.25):
        return [LinearLR(factor), plateau()][::order]

    file, expected = (
        checkpoint(*make(), on=rig(lr=number(0.1))),
        fit(*make(), on=rig(lr=number(0.4))),
    )
    assert fit(Tuner(), *make(), on=rig(lr=number(0.4)), resume=file).used == expected.used[6:]
    with pytest.raises(ValueError, match="can't be replayed without the other"):
        fit(Tuner(), *make(0.5), on=rig(lr=number(0.1)), resume=file)


def test_adopt_config_is_exact_when_nothing_changed_and_may_still_raise(fit, checkpoint):
    def make(gamma=0.9, **options):
        return ExponentialLR(gamma, **options), plateau()  # A replay would lose the reductions.

    file = checkpoint(*make())
    assert fit(Tuner(), *make(), resume=file).used == fit(*make()).used[6:]
    with pytest.raises(ValueError, match=r"gamma was 0\.9"):
        fit(Tuner(), *make(0.5, on_change="error"), resume=file)


@pytest.mark.slow
@pytest.mark.compat
def test_under_ddp_the_ranks_agree(tmp_path):
    for output in run_ranks(2, Path(__file__).with_name("two_ranks.py"), tmp_path):
        assert "last rates: 0.025 0.025 0.025" in output
