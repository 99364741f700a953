"""What each release of schedcb stored still opens whole. To add this release's: run this file.

Beside each state lie the values that its run went on with.
"""

import json

import lightning.pytorch as pl
import pytest
import torch

import schedcb
from schedcb.lightning import ScheduleCallback
from testkit.stored import new_folder, releases
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = [releases("schedcb"), pytest.mark.filterwarnings("error:.*schedule")]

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


def attached(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9, weight_decay=0.5)
    return optimizer, SCHEDULES[name]().attach(optimizer, epochs=10, steps_per_epoch=2)


def train(optimizer, schedule, epochs):
    values = []
    for _ in range(epochs):
        for _ in range(2):
            values += [optimizer.param_groups[0][k] for k in ("lr", "momentum", "weight_decay")]
            optimizer.step()
        schedule.end_epoch({"val_loss": 1.0})
    return values


def fit(folder, *callbacks, **options):
    """Return the rate and the weight decay of each batch."""
    values, model = [], make_model(pl)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.configure_optimizers = lambda: optimizer
    callbacks = [
        ScheduleCallback(schedcb.OneCycleLR(0.05)),
        ScheduleCallback(schedcb.ReduceLROnPlateau(patience=0, threshold=2, param="weight_decay")),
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


def what_followed(stored, name):
    return pytest.approx(json.loads((stored / "values.json").read_text())[name], rel=1e-12, abs=0)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedules_state(name, stored):
    optimizer, schedule = attached(name)
    schedule.load_state(stored / f"{name}.pt")
    assert train(optimizer, schedule, 7) == what_followed(stored, name)


def test_a_lightning_checkpoint(stored, tmp_path):
    assert fit(tmp_path, ckpt_path=stored / "lightning.ckpt") == what_followed(stored, "lightning")


def write(folder):
    values = {}
    for name in SCHEDULES:
        optimizer, schedule = attached(name)
        train(optimizer, schedule, 3)
        schedule.save_state(folder / f"{name}.pt")
        values[name] = train(optimizer, schedule, 7)

    class SaveOnce(pl.callbacks.Checkpoint):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(folder / "lightning.ckpt")

    values["lightning"] = fit(folder, SaveOnce())[2 * len(make_loader()) :]
    (folder / "values.json").write_text(json.dumps(values))


if __name__ == "__main__":
    write(new_folder(schedcb))
