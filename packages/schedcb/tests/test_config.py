"""Values work as people type them and as loaders hand them over, and schedules come from data."""

import io
import json

import pytest
import torch

import schedcb
from schedcb import (
    ChainedScheduler,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CyclicLR,
    ExponentialLR,
    InverseSqrt,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    Schedule,
    SequentialLR,
    StepLR,
    WarmupStableDecay,
    from_config,
    simulate,
)

np = pytest.importorskip("numpy")
yaml = pytest.importorskip("yaml")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf

RUN = {"initial": 0.1, "epochs": 6, "steps_per_epoch": 10, "metrics": [1.0] * 6}
SPELLINGS = {
    "a rate": (
        lambda: ReduceLROnPlateau(factor="5e-1", patience="0", min_lr="2e-2", cooldown=1.0),
        lambda: ReduceLROnPlateau(factor=0.5, patience=0, min_lr=0.02, cooldown=1),
    ),
    "a count": (
        lambda: CosineAnnealingWarmRestarts("1e1", 2.0, interval="step", total_steps=6e1),
        lambda: CosineAnnealingWarmRestarts(10, 2, interval="step", total_steps=60),
    ),
    "units": (
        lambda: StepLR("2 Epochs", warmup="15 steps", total_steps="60 steps"),
        lambda: StepLR("2ep", warmup=15, total_steps=60),
    ),
    "steps by epochs": (lambda: StepLR("20 steps"), lambda: StepLR(2)),
    "a cycle": (
        lambda: OneCycleLR("1e-1", "4e1 steps", three_phase="false", warmup="10%"),
        lambda: OneCycleLR(0.1, 40, warmup=4),
    ),
    "a cycle by epochs": (
        lambda: OneCycleLR(0.1, epochs="4", steps_per_epoch=1e1),
        lambda: OneCycleLR(0.1, epochs=4, steps_per_epoch=10),
    ),
    "NumPy": (
        lambda: MultiStepLR(np.array([2, 4]), np.float32(0.5), warmup=np.float64(3)),
        lambda: MultiStepLR([2, 4], 0.5, warmup=3),
    ),
    "OmegaConf": (
        lambda: ReduceLROnPlateau(
            patience=0, **OmegaConf.create({"min_lr": ["1e-2"], "param": ["betas", 0]})
        ),
        lambda: ReduceLROnPlateau(patience=0, min_lr=[0.01], param=("betas", 0)),
    ),
    "a factor": (
        lambda: WarmupStableDecay("1 epoch", final_factor="1e-1"),
        lambda: WarmupStableDecay(10, final_factor=0.1),
    ),
}


def attached(schedule):
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=0.1)
    return schedule.attach(optimizer, epochs=6, steps_per_epoch=10)


@pytest.mark.parametrize(("typed", "plain"), SPELLINGS.values(), ids=SPELLINGS)
def test_two_spellings_are_one_schedule_also_on_resuming(typed, plain):
    assert simulate(typed(), **RUN) == simulate(plain(), **RUN)
    for first, second in (typed, plain), (plain, typed):
        attached(first()).save_state(file := io.BytesIO())
        attached(second()).load_state(io.BytesIO(file.getvalue()))  # A change would warn.
    config = typed().config()
    assert json.loads(json.dumps(config)) == config


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReduceLROnPlateau(min_lr="tiny"), "min_lr must be a number"),
        (lambda: ReduceLROnPlateau(min_lr={"a": 1}), "min_lr must be a number"),
        (lambda: CosineAnnealingLR(eta_min=None), "eta_min must be a number"),
        (lambda: ExponentialLR([0.9]), "gamma must be a number"),
        (lambda: OneCycleLR(0.1, three_phase="maybe"), "three_phase must be True or False"),
        (lambda: MultiStepLR("3ep"), "milestones must be a list"),
        (lambda: MultiStepLR(3), "milestones must be a list"),
        (lambda: StepLR("2.5 steps"), "step_size must be a whole number"),
        (lambda: attached(StepLR("15 steps")), "step_size='15 steps' ends inside an epoch"),
        (lambda: from_config({"name": "StepLr"}), "Did you mean 'StepLR'"),
        (lambda: from_config({"name": "os.system"}), "no schedule called 'os.system'"),
        (lambda: from_config({"step_size": 3}), "a mapping with a name"),
        (lambda: from_config({"name": "StepLR", "step_size": 3, "gama": 1}), "'gamma'"),
        (lambda: LambdaLR(abs).config(), "lr_lambda is a function"),
        (lambda: Schedule(max, interval="step").config(), "has no config"),
        (lambda: type("Own", (StepLR,), {})(3).config(), "Own is made of code"),
    ],
)
def test_what_cannot_be_converted_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_each_schedule_is_rebuilt_from_its_config_through_yaml():
    warm = LinearLR(total_iters="10%")
    schedules = [
        schedcb.ConstantLR(),
        schedcb.PolynomialLR(None, 2, param="weight_decay", on_change="adopt"),
        CosineAnnealingWarmRestarts(2),
        CyclicLR(0.01, torch.tensor(0.5), "1ep"),
        InverseSqrt(warmup="1ep"),
        MultiStepLR(range(1, 5, 2), param=("betas", 1)),
        OneCycleLR([0.3]),
        ReduceLROnPlateau(patience=1, monitor="error"),
        WarmupStableDecay(shape="sqrt"),
        ChainedScheduler(
            [
                SequentialLR([warm, StepLR(7), CosineAnnealingLR()], ["10%", "3ep"]),
                ExponentialLR(0.9),
            ],
            interval="step",
        ),
    ]
    for schedule in schedules:
        data = yaml.safe_load(yaml.safe_dump(schedule.config()))
        for twin in from_config(data), from_config(OmegaConf.create(data)):
            assert (type(twin), twin.config()) == (type(schedule), schedule.config())
            assert simulate(twin, **RUN) == pytest.approx(simulate(schedule, **RUN))
