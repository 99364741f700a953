"""Each stored version of a schedule's state goes on where it was saved.

test_stored_schedcb.py has version 1. To add the current version's: run this file.
"""

import json
import os

import lightning.pytorch as pl
import pytest
import torch

import schedcb
from schedcb.lightning import ScheduleCallback
from testkit.stored import STORED, releases
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = [releases("schedule"), pytest.mark.filterwarnings("error::UserWarning:schedcb")]


def attached(lr=0.1, tokens=100, gamma=0.9):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    options = {"interval": "step", "warmup": "1K tokens", "tokens_per_step": tokens}
    schedule = schedcb.MultiplicativeLR(lambda _: gamma, **options)
    return optimizer, schedule.attach(optimizer)


def rates(optimizer, steps):
    return [optimizer.step() or optimizer.param_groups[0]["lr"] for _ in range(steps)]


def fit(folder, steps, resume=None):
    """Return the Trainer, and the rate of each batch."""
    values, model = [], make_model(pl)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model.configure_optimizers = lambda: optimizer
    optimizer.register_step_pre_hook(lambda *_: values.append(optimizer.param_groups[0]["lr"]))
    callbacks = [ScheduleCallback(schedcb.StepLR(1))]
    trainer = make_trainer(pl, "cpu", folder, callbacks, max_steps=steps, max_epochs=-1)
    trainer.fit(model, make_loader(), make_loader(shuffle=False), ckpt_path=resume)
    return trainer, values


def test_it_goes_on_with_the_same_values(stored):
    optimizer, schedule = attached()
    schedule.load_state(stored / "state.pt")
    assert rates(optimizer, 6) == json.loads((stored / "values.json").read_text())


@pytest.mark.parametrize(
    ("change", "place"), [({"lr": 0.4}, 6), ({"gamma": 0.5}, 6), ({"tokens": 200}, 3)]
)
def test_it_follows_a_change(change, place, stored):
    optimizer, schedule = attached(**change)
    schedule.load_state(stored / "state.pt")
    assert rates(optimizer, 6) == rates(attached(**change)[0], place + 6)[place:]


def test_a_lightning_checkpoint_from_inside_an_epoch(stored, tmp_path):
    assert fit(tmp_path, 12, stored / "lightning.ckpt")[1] == fit(tmp_path, 12)[1][6:]


if __name__ == "__main__":
    (folder := STORED / f"schedule-{schedcb.StepLR(1).state_dict()['version']}").mkdir()
    os.chdir(folder)
    optimizer, schedule = attached()
    rates(optimizer, 6)
    schedule.save_state("state.pt")
    (folder / "values.json").write_text(json.dumps(rates(optimizer, 6)))
    fit(".", 6)[0].save_checkpoint("lightning.ckpt")
