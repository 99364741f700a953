"""One small run, which tests drive with a plain loop, Poutyne, Lightning or bare torch."""

import io
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import schedcb
from testkit.trainers import make_trainer

EPOCHS, STEPS = 4, 3
LOSSES = [1.0, 2.0, 3.0, 0.5, 2.0, 2.0, 2.0, 2.0]


def halving(position):
    return 0.5**position


@dataclass
class Case:
    """A scheduler's arguments, from which both a schedule and a bare scheduler are built."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    members: list["Case"] = field(default_factory=list)

    def ours(self, **options):
        members = {"schedulers": [each.ours() for each in self.members]} if self.members else {}
        return getattr(schedcb, self.name)(**members, **self.arguments, **options)

    def bare(self, optimizer):
        members = [each.bare(optimizer) for each in self.members]
        arguments = self.arguments | ({"schedulers": members} if members else {})
        return getattr(lr_scheduler, self.name)(optimizer=optimizer, **arguments)


LINEAR = Case("LinearLR", {"start_factor": 0.2, "total_iters": 2})
EXPONENTIAL = Case("ExponentialLR", {"gamma": 0.9})
COSINE = Case("CosineAnnealingLR", {"T_max": 7, "eta_min": 0.001})
CASES = [
    LINEAR,
    EXPONENTIAL,
    COSINE,
    Case("LambdaLR", {"lr_lambda": halving}),
    Case("MultiplicativeLR", {"lr_lambda": halving}),
    Case("StepLR", {"step_size": 2, "gamma": 0.3}),
    Case("MultiStepLR", {"milestones": [1, 3, 3, 8]}),
    Case("ConstantLR", {"total_iters": 2}),
    Case("PolynomialLR", {"total_iters": 9, "power": 2.0}),
    Case("CosineAnnealingWarmRestarts", {"T_0": 2, "T_mult": 2}),
    Case("CyclicLR", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2, "mode": "triangular2"}),
    Case("OneCycleLR", {"max_lr": 0.3, "total_steps": EPOCHS * STEPS}),
    Case("ReduceLROnPlateau", {"factor": 0.3, "patience": 0}),
    Case("SequentialLR", {"milestones": [2]}, [LINEAR, COSINE]),
    Case("ChainedScheduler", {}, [LINEAR, EXPONENTIAL]),
]


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture
def cases():
    return {case.name: case for case in CASES}


class Rig:
    """A network and its optimizer. `used` has the hyperparameters of each step that it took."""

    epochs, steps, losses = EPOCHS, STEPS, LOSSES

    def __init__(self, kind=torch.optim.AdamW, lr=0.1, device="cpu", **settings):
        self.network = torch.nn.Linear(1, 1, device=device)
        groups = [{"params": [self.network.weight]}, {"params": [self.network.bias], "lr": lr / 2}]
        self.optimizer = kind(groups, lr=lr, **settings)
        self.used = []
        self._recorder = None

    def record(self):
        """Record each step's values from now on, after the optimizer's existing hooks have run."""
        if self._recorder:
            self._recorder.remove()
        self._recorder = self.optimizer.register_step_pre_hook(
            lambda *_: self.used.append(self.values())
        )

    def values(self):
        return [
            {
                "lr": float(group["lr"]),
                "momentum": float(group["betas"][0] if "betas" in group else group["momentum"]),
                "weight_decay": float(group["weight_decay"]),
            }
            for group in self.optimizer.param_groups
        ]

    def column(self, key="lr", group=0):
        return [step[group][key] for step in self.used]

    def run_bare(self, scheduler, interval, *, epochs=EPOCHS, after_step=lambda step: None):
        """The oracle: a torch scheduler that is stepped by hand."""
        self.record()
        for step in range(epochs * STEPS):
            self.optimizer.step()
            if interval == "step":
                scheduler.step()
            elif (step + 1) % STEPS == 0:
                is_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
                scheduler.step(*[LOSSES[step // STEPS]] * is_plateau)
            after_step(step + 1)
        return self

    def attach(self, schedule, epochs=EPOCHS):
        return schedule.attach(self.optimizer, epochs=epochs, steps_per_epoch=STEPS)

    def loop(self, schedule, start=0, stop=EPOCHS * STEPS, *, after_step=lambda step: None):
        self.record()
        for step in range(start, stop):
            self.optimizer.step()
            if (step + 1) % STEPS == 0:
                schedule.end_epoch({"val_loss": LOSSES[step // STEPS]})
            after_step(step + 1)
        return self

    def save(self, schedule):
        """Return a checkpoint that has been through a file and `weights_only`."""
        state = {"optimizer": self.optimizer.state_dict(), "schedule": schedule.state_dict()}
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)

    def restore(self, schedule, saved, order=("attach", "optimizer", "schedule"), epochs=EPOCHS):
        actions = {
            "attach": lambda: self.attach(schedule, epochs),
            "optimizer": lambda: self.optimizer.load_state_dict(saved["optimizer"]),
            "schedule": lambda: schedule.load_state_dict(saved["schedule"]),
        }
        for name in order:
            actions[name]()
        return schedule

    def fit_poutyne(self, *callbacks, epochs=EPOCHS, data=None, **options):
        poutyne = pytest.importorskip("poutyne")
        self.record()
        script = poutyne.LambdaCallback(
            on_epoch_end=lambda number, logs: logs.update(val_loss=LOSSES[number - 1])
        )
        model = poutyne.Model(self.network, self.optimizer, "mse")
        data = data or [(torch.ones(1, 1), torch.ones(1, 1))] * STEPS
        callbacks = [script, *callbacks]
        model.fit_generator(data, epochs=epochs, callbacks=callbacks, verbose=False, **options)
        return self

    def fit_lightning(
        self, root, *callbacks, lib=None, resume=None, hooks=None, data=None, **options
    ):
        import lightning.pytorch

        lib = lib or lightning.pytorch
        self.record()
        methods = {
            "configure_optimizers": lambda _: self.optimizer,
            "training_step": lambda _, batch: self.network(batch).sum(),
            "validation_step": lambda m, batch: m.log("val_loss", LOSSES[m.current_epoch]),
        }
        self.module = type("Module", (lib.LightningModule,), methods | (hooks or {}))()
        self.module.network = self.network
        self.trainer = make_trainer(lib, "cpu", root, callbacks, **{"max_epochs": EPOCHS} | options)
        data = DataLoader(torch.ones(STEPS, 1)) if data is None else data
        self.loaders = data, DataLoader(torch.ones(1, 1))
        self.trainer.fit(self.module, *self.loaders, ckpt_path=resume)
        return self


@pytest.fixture
def rig():
    return Rig


def pytest_itemcollected(item):
    """A warning from a schedule or from torch's schedulers fails a test that doesn't expect it."""
    for rule in (
        "ignore::UserWarning",
        "ignore:.*LeafSpec",
        "error::UserWarning:schedcb",
        "error:Detected call of",
    ):
        item.add_marker(pytest.mark.filterwarnings(rule))
