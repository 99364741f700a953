"""After an exploit, the optimizer runs as in a run that began with the new config."""

import functools

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import torch
from packages.tunecb.tests.small_runs import fit, make_module
from torch.optim import lr_scheduler as schedulers

from testkit.compare import assert_identical
from tunecb import TuneReportCheckpointCallback as Report

OLD = {"lr": 0.01, "decay": 0.1, "gamma": 0.9, "beta": 0.9}
CHANGES = {"lr": {"lr": 0.02}, "gamma": {"gamma": 0.5}, "rest": {"decay": 0.3, "beta": 0.8}}


def power(step, base):
    return base**step


def warmup(optimizer):
    return schedulers.LinearLR(optimizer, 0.1, total_iters=2)


SCHEDULERS = {
    "none": lambda o, c: [],
    "step": lambda o, c: [schedulers.StepLR(o, 2, c["gamma"])],
    "multistep": lambda o, c: [schedulers.MultiStepLR(o, [1, 3], c["gamma"])],
    "cosine": lambda o, c: [schedulers.CosineAnnealingLR(o, 15, eta_min=c["gamma"] / 200)],
    "restarts": lambda o, c: [schedulers.CosineAnnealingWarmRestarts(o, 2, 2, c["gamma"] / 200)],
    "onecycle": lambda o, c: [schedulers.OneCycleLR(o, c["lr"], 16, pct_start=c["gamma"])],
    "cyclic": lambda o, c: [
        schedulers.CyclicLR(o, 1e-3, c["lr"], 2, mode="exp_range", gamma=c["gamma"])
    ],
    "closure": lambda o, c: [schedulers.LambdaLR(o, lambda step: c["gamma"] ** step)],
    "partial": lambda o, c: [schedulers.LambdaLR(o, functools.partial(power, base=c["gamma"]))],
    "sequential": lambda o, c: [
        schedulers.SequentialLR(o, [warmup(o), schedulers.ExponentialLR(o, c["gamma"])], [3])
    ],
    "chained": lambda o, c: [
        schedulers.ChainedScheduler([warmup(o), schedulers.ExponentialLR(o, c["gamma"])])
    ],
}


def module_for(config, build, interval="step", rate=float):
    def configure(module):
        groups = [{"params": [module.layer.weight]}, {"params": [module.layer.bias]}]
        groups[0]["weight_decay"], groups[1]["lr"] = config["decay"], rate(config["lr"] / 2)
        optimizer = torch.optim.AdamW(groups, rate(config["lr"]), (config["beta"], 0.99))
        made = [s if isinstance(s, dict) else {"scheduler": s} for s in build(optimizer, config)]
        return [optimizer], [{"interval": interval, "monitor": "at"} | each for each in made]

    return make_module(configure)


def groups_from(epoch, trainer):
    """Return the param groups that each batch ran with, from this epoch on."""
    return [groups for at, groups in trainer.lightning_module.groups if at >= epoch]


def exploit(trial, make, new, *others, on="validation_end", **options):
    """Run two epochs of the old config, and the rest of five with the new one."""
    with trial.attempt(stop_after=2):
        fit(Report(on=on), *others, module=make(OLD), max_epochs=5)
    with trial.attempt():
        return fit(Report(on=on), *others, module=make(new), max_epochs=5, **options)


def rates(groups):
    return [float(group["lr"]) for each in groups for group in each]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.slow
@pytest.mark.compat
def test_the_values_are_those_of_a_run_begun_with_the_new_config(name, change, trial):
    interval = "epoch" if change == "gamma" else "step"
    make = functools.partial(module_for, build=SCHEDULERS[name], interval=interval)
    trainer = exploit(trial, make, new := OLD | CHANGES[change])
    expected = fit(module=make(new), max_epochs=5)
    assert len(groups_from(0, trainer)) == 9
    assert groups_from(0, trainer) == groups_from(2, expected)
    states = [
        [c.scheduler.state_dict() for c in t.lr_scheduler_configs] for t in (trainer, expected)
    ]
    assert states[0] == states[1]
    assert [state["step"] for state in trainer.optimizers[0].state.values()] == [15, 15]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_an_unchanged_config_changes_no_bit(name, trial):
    make = functools.partial(module_for, build=SCHEDULERS[name])
    trainer, expected = exploit(trial, make, dict(OLD)), fit(module=make(OLD), max_epochs=5)
    assert_identical(trainer.optimizers[0].state_dict(), expected.optimizers[0].state_dict())
    assert_identical(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict())


def test_one_exploit_follows_another(trial):
    make = functools.partial(module_for, build=SCHEDULERS["cosine"])
    for epoch, lr in enumerate([0.01, 0.03, 0.03, 0.01]):
        with trial.attempt(stop_after=1):
            fit(Report(), module=(module := make(OLD | {"lr": lr})), max_epochs=4)
        expected = fit(module=make(OLD | {"lr": lr}), max_epochs=epoch + 1)
        assert [groups for _, groups in module.groups] == groups_from(epoch, expected)


@pytest.mark.parametrize("on", ["validation_end", "train_epoch_end"])
@pytest.mark.parametrize("beside", ["none", "cosine"])
@pytest.mark.parametrize("new", [{"lr": 0.02}, {"factor": 0.25}, {"floor": 0.009}], ids=str)
def test_a_plateau_keeps_its_reductions(new, beside, on, trial):
    def build(optimizer, config):
        factor, floor = config.get("factor", 0.5), config.get("floor", 0)
        plateau = schedulers.ReduceLROnPlateau(optimizer, "min", factor, 0, min_lr=floor)
        decay = [] if beside == "none" or "floor" in new else [schedulers.StepLR(optimizer, 2, 0.9)]
        return [*decay, {"scheduler": plateau, "interval": "epoch"}]

    make = functools.partial(module_for, build=build)
    trainer = exploit(trial, make, OLD | new, on=on)
    expected = rates(groups_from(2, fit(module=make(OLD | new), max_epochs=5)))
    assert expected[0] < (OLD | new)["lr"]
    assert rates(groups_from(0, trainer)) == pytest.approx(expected, rel=1e-12)


def test_a_plateaus_earlier_reductions_take_the_new_factor_and_floor(trial):
    def make(factor, floor):
        def build(optimizer, config):
            return [schedulers.ReduceLROnPlateau(optimizer, "min", factor, 0, min_lr=floor)]

        return module_for(OLD, build, "epoch")

    with trial.attempt(stop_after=4):
        fit(Report(), module=make(0.5, 0), max_epochs=5)
    with trial.attempt():
        trainer = fit(Report(), module=make(0.2, 5e-5), max_epochs=5)
    assert rates(groups_from(0, trainer))[:2] == pytest.approx([0.01 * 0.2**3, 5e-5])


def test_a_callbacks_own_change_of_the_rate_is_kept_in_proportion(trial):
    class Halving(pl.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            trainer.optimizers[0].param_groups[0]["lr"] /= 2

    make = functools.partial(module_for, build=SCHEDULERS["step"])
    trainer = exploit(trial, make, new := OLD | {"lr": 0.03}, Halving())
    expected = fit(Halving(), module=make(new), max_epochs=5)
    assert rates(groups_from(0, trainer)) == pytest.approx(rates(groups_from(2, expected)))


@pytest.mark.parametrize("batch_size", [2, 6, 12])
def test_a_schedule_in_steps_follows_a_changed_batch_size(batch_size, trial):
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters())
        cycle = schedulers.OneCycleLR(optimizer, 0.1, module.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    trainer = exploit(trial, lambda config: make_module(configure), OLD, batch_size=batch_size)
    expected = fit(module=make_module(configure), max_epochs=5, batch_size=batch_size)
    assert groups_from(0, trainer) == groups_from(2, expected)


def test_a_rate_that_is_a_tensor_stays_one(trial):
    make = functools.partial(module_for, build=SCHEDULERS["step"], rate=torch.tensor)
    trainer = exploit(trial, make, new := OLD | {"lr": 0.02})
    expected = fit(module=make(new), max_epochs=5)
    assert_identical(*(t.optimizers[0].state_dict()["param_groups"] for t in (trainer, expected)))


def test_a_changed_kind_of_scheduler_takes_over_at_the_same_step(trial):
    def make(config):
        return module_for(config, SCHEDULERS[config.get("kind", "step")])

    trainer = exploit(trial, make, new := OLD | {"kind": "cosine"})
    assert groups_from(0, trainer) == groups_from(2, fit(module=make(new), max_epochs=5))


def test_each_of_two_optimizers_takes_its_own_change(trial):
    def make(config):
        def configure(module):
            first = torch.optim.SGD([module.layer.weight], 0.5)
            second = torch.optim.SGD([module.layer.bias], config["lr"])
            return [first, second], [schedulers.ExponentialLR(o, 0.5) for o in (first, second)]

        def end_epoch(module):
            module.log("ended", 0.0)
            for scheduler in module.lr_schedulers():
                scheduler.step()

        module = make_module(configure, on_train_epoch_end=end_epoch)
        module.automatic_optimization = False
        return module

    trainer = exploit(trial, make, OLD | {"lr": 0.02})
    assert [o.param_groups[0]["lr"] for o in trainer.optimizers] == [0.5 / 32, 0.02 / 32]


def test_a_key_that_a_callback_claims_is_left_to_it(trial):
    class Claiming(pl.Callback):
        calls = 0

        def adopt_config(self, trainer):
            self.calls += 1
            return [(trainer.optimizers[0], "lr")]

    make = functools.partial(module_for, build=lambda o, c: [schedulers.StepLR(o, 99)])
    trainer = exploit(trial, make, OLD | {"lr": 0.02, "decay": 0.3}, claiming := Claiming())
    group = groups_from(0, trainer)[0][0]
    assert (group["lr"], group["initial_lr"], group["weight_decay"]) == (0.01, 0.01, 0.3)
    assert claiming.calls == 1


def test_a_strategy_that_loads_after_its_setup_takes_the_change_too(trial):
    class Late(pl.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

    make = functools.partial(module_for, build=SCHEDULERS["cosine"])
    trainer = exploit(trial, make, new := OLD | {"lr": 0.02}, strategy=Late())
    assert groups_from(0, trainer) == groups_from(2, fit(module=make(new), max_epochs=5))


def test_a_trial_that_passes_its_own_checkpoint_takes_the_change_too(trial, tmp_path):
    make = functools.partial(module_for, build=SCHEDULERS["none"])
    path = tmp_path / "storage" / "1" / "checkpoint"
    trainer = exploit(trial, make, OLD | {"lr": 0.02}, ckpt_path=path)
    assert rates(groups_from(0, trainer)) == [0.02, 0.01] * 9


def test_a_lambda_that_reads_the_modules_hparams_takes_the_change_at_once(trial):
    def make(config):
        def configure(module):
            optimizer = torch.optim.SGD(module.parameters(), 0.01)
            decay = schedulers.LambdaLR(optimizer, lambda epoch: module.hparams.gamma**epoch)
            return [optimizer], [decay]

        module = make_module(configure)
        module.hparams.update(config)
        return module

    trainer = exploit(trial, make, OLD | {"gamma": 0.5})
    assert rates(groups_from(0, trainer))[::3] == [0.01 / 4, 0.01 / 8, 0.01 / 16]


def test_layers_that_were_unfrozen_on_the_way_do_not_pass_for_a_change(trial):
    class Unfreezing(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.extra)

        def finetune_function(self, pl_module, epoch, optimizer):
            optimizer.param_groups[0]["lr"] /= 2
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.extra, optimizer)

    def make(config):
        module = make_module(lambda module: torch.optim.SGD(module.layer.parameters(), 0.01))
        module.extra = torch.nn.Linear(1, 1)
        return module

    with trial.attempt(stop_after=2):
        fit(Unfreezing(), Report(), module=make(OLD))
    with trial.attempt():
        trainer = fit(Unfreezing(), Report(), module=make(OLD))
    assert groups_from(0, trainer) == groups_from(2, fit(Unfreezing(), module=make(OLD)))
