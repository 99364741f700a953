"""What each release of schedcb stored still opens whole. To add this release's: run this file.

Each state and each pickled schedule is stored with the values that its run used next.
"""

import json
import pickle
import pkgutil

import lightning.pytorch as pl
import pytest
import torch

import schedcb
from schedcb.lightning import ScheduleCallback
from testkit.stored import new_folder, private_names_in, releases
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = [
    releases("schedcb"),
    # The SequentialLR of torch 2.6 warns about its own call at each milestone.
    pytest.mark.filterwarnings("error:.*schedule", "ignore:The epoch parameter in"),
]

SCHEDULES = {
    "cyclic": lambda: schedcb.CyclicLR(0.01, 0.1, step_size_up=3, mode="triangular2"),
    "decay": lambda: schedcb.ExponentialLR(0.9, param="weight_decay", warmup=10),
    "factory": lambda: schedcb.Schedule(
        torch.optim.lr_scheduler.CosineAnnealingLR, interval="step"
    ),
    "one-cycle": lambda: schedcb.OneCycleLR(1.0),
    "plateau": lambda: schedcb.ReduceLROnPlateau(patience=2, warmup="1ep"),
    "sequential": lambda: schedcb.SequentialLR(
        [schedcb.LinearLR(total_iters=4), schedcb.MultiStepLR([5, 9])], [4], interval="step"
    ),
    "stable": lambda: schedcb.WarmupStableDecay("50%", warmup="10%"),
}
PICKLED = SCHEDULES | {
    "chained": lambda: schedcb.ChainedScheduler(
        [schedcb.InverseSqrt(3), SCHEDULES["factory"]()], warmup=8
    ),
}


def attached(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9, weight_decay=0.5)
    return optimizer, schedule.attach(optimizer, epochs=10, steps_per_epoch=2)


def train(optimizer, schedule, epochs):
    values = []
    for _ in range(epochs):
        for _ in range(2):
            values += [optimizer.param_groups[0][k] for k in ("lr", "momentum", "weight_decay")]
            optimizer.step()
        schedule.end_epoch({"val_loss": 1.0})
    return values


def make_callbacks():
    return [
        ScheduleCallback(schedcb.OneCycleLR(0.05)),
        ScheduleCallback(schedcb.ReduceLROnPlateau(patience=0, threshold=2, param="weight_decay")),
    ]


def fit(folder, *callbacks, extra=None, **options):
    """Return the rate and the weight decay of each batch."""
    values, model = [], make_model(pl, extra=extra)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.configure_optimizers = lambda: optimizer
    callbacks = [
        pl.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: values.extend(
                optimizer.param_groups[0][key] for key in ("lr", "weight_decay")
            )
        ),
        *callbacks,
    ]
    trainer = make_trainer(pl, "cpu", folder, callbacks)
    trainer.fit(model, make_loader(), make_loader(shuffle=False), **options)
    return values


def fit_poutyne(schedule, **options):
    """Return the rate of each batch."""
    poutyne = pytest.importorskip("poutyne")
    values, network = [], torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: values.append(optimizer.param_groups[0]["lr"]))
    data = [(torch.ones(1, 1), torch.ones(1, 1))] * 2
    model = poutyne.Model(network, optimizer, "mse")
    model.fit_generator(data, callbacks=[schedule], verbose=False, **options)
    return values


def what_followed(stored, name, file="values.json"):
    return pytest.approx(json.loads((stored / file).read_text())[name], rel=1e-12, abs=0)


def unpickled(stored, name):
    return pickle.loads((stored / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedules_state(name, stored):
    optimizer, schedule = attached(SCHEDULES[name]())
    schedule.load_state(stored / f"{name}.pt")
    assert train(optimizer, schedule, 7) == what_followed(stored, name)


def test_a_lightning_checkpoint(stored, tmp_path):
    values = fit(tmp_path, *make_callbacks(), ckpt_path=stored / "lightning.ckpt")
    assert values == what_followed(stored, "lightning")


def test_the_pickled_classes_and_functions(stored):
    names = unpickled(stored, "names")
    assert names.pop("ScheduleCallback") is ScheduleCallback
    assert names == {name: getattr(schedcb, name) for name in names}
    assert len(names) >= 20


@pytest.mark.parametrize("when", ["unused", "mid-run"])
@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_schedule(name, when, stored):
    schedule = unpickled(stored, when)[name]
    assert type(schedule) is type(PICKLED[name]())
    assert train(*attached(schedule), 7) == what_followed(stored, f"{when} {name}", "pickles.json")


@pytest.mark.parametrize("name", PICKLED)
def test_a_schedule_in_lightnings_hyperparameters(name, stored):
    checkpoint = torch.load(stored / "hyperparameters.ckpt", weights_only=False)
    schedule = checkpoint["hyper_parameters"]["extra"][name]
    assert train(*attached(schedule), 7) == what_followed(stored, f"unused {name}", "pickles.json")


def test_a_schedule_pickled_after_a_poutyne_fit(stored):
    schedule = unpickled(stored, "poutyne")
    assert (schedule.model, schedule.params["epochs"]) == (None, 2)
    values = fit_poutyne(schedule, epochs=5, initial_epoch=3)
    assert values == what_followed(stored, "poutyne", "pickles.json")


def test_unused_pickled_callbacks(stored, tmp_path):
    values = fit(tmp_path, *unpickled(stored, "unused-callbacks"))
    assert values == what_followed(stored, "unused callbacks", "pickles.json")


@pytest.mark.parametrize("name", ["names", "unused", "mid-run", "poutyne", "unused-callbacks"])
def test_an_old_pickle_is_pickled_again_under_public_names(name, stored):
    assert not private_names_in(pickle.dumps(unpickled(stored, name)))


def test_weights_only_loads_a_schedule_once_the_names_in_the_file_are_allowed(stored):
    file = stored / "hyperparameters.ckpt"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    # As torch's error advises: each class itself, and not under another name.
    with torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names]):
        schedule = torch.load(file, weights_only=True)["hyper_parameters"]["extra"]["one-cycle"]
    assert train(*attached(schedule), 7) == train(*attached(PICKLED["one-cycle"]()), 7)


class AfterFirstEpoch(pl.callbacks.Checkpoint):
    def __init__(self, action):
        self.action = action

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            self.action(trainer)


def write_states(folder):
    values = {}
    for name in SCHEDULES:
        optimizer, schedule = attached(SCHEDULES[name]())
        train(optimizer, schedule, 3)
        schedule.save_state(folder / f"{name}.pt")
        values[name] = train(optimizer, schedule, 7)

    saver = AfterFirstEpoch(lambda trainer: trainer.save_checkpoint(folder / "lightning.ckpt"))
    values["lightning"] = fit(folder, *make_callbacks(), saver)[2 * len(make_loader()) :]
    (folder / "values.json").write_text(json.dumps(values))


def write_pickles(folder):
    def dump(name, value):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))

    names = {name: getattr(schedcb, name) for name in schedcb.__all__}
    dump("names", names | {"ScheduleCallback": ScheduleCallback})

    values, schedules = {}, {name: make() for name, make in PICKLED.items()}
    dump("unused", schedules)
    saver = AfterFirstEpoch(lambda t: t.save_checkpoint(folder / "hyperparameters.ckpt"))
    fit(folder, saver, extra=schedules)
    runs = {name: attached(schedule) for name, schedule in schedules.items()}
    for name, run in runs.items():
        values[f"unused {name}"] = train(*attached(PICKLED[name]()), 7)
        train(*run, 3)
    dump("mid-run", schedules)
    values |= {f"mid-run {name}": train(*run, 7) for name, run in runs.items()}

    schedule = schedcb.CosineAnnealingLR(10, interval="step", warmup=6)
    fit_poutyne(schedule, epochs=2)
    dump("poutyne", schedule)
    values["poutyne"] = fit_poutyne(schedule, epochs=5, initial_epoch=3)

    dump("unused-callbacks", make_callbacks())
    values["unused callbacks"] = fit(folder, *make_callbacks())
    (folder / "pickles.json").write_text(json.dumps(values))


if __name__ == "__main__":
    write_states(folder := new_folder(schedcb))
    write_pickles(folder)
