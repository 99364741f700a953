"""Every scheduler through the three drivers, interrupted and not, against bare torch."""

import itertools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from schedcb.lightning import ScheduleCallback

# Each driver yields a finished rig and the step that it started from: first the whole run, and then
# runs that resumed from its checkpoints.


def plain_loop(rig, make, folder):
    whole, saved = rig(), {}
    schedule = whole.attach(make())
    saved[0] = whole.save(schedule)
    yield whole.loop(schedule, after_step=lambda n: saved.update({n: whole.save(schedule)})), 0
    orders = list(itertools.permutations([*saved[0], "attach"]))
    for step, order in [*zip(saved, itertools.cycle(orders)), *itertools.product([4], orders)]:
        resumed = rig()
        yield resumed.loop(resumed.restore(make(), saved[step], order), step), step


def under_poutyne(rig, make, folder):
    poutyne = pytest.importorskip("poutyne")

    def checkpoint(rig, schedule):
        parts = {"optimizer": rig.optimizer, "schedule": schedule}
        return poutyne.StateCheckpoint(parts, str(folder / "{epoch}.pt"))

    whole, schedule = rig(), make()
    yield whole.fit_poutyne(schedule, checkpoint(whole, schedule)), 0
    for epoch in range(1, rig.epochs):
        resumed, schedule = rig(), make()
        with open(folder / f"{epoch}.pt", "rb") as file:
            checkpoint(resumed, schedule).restore(file)
        yield resumed.fit_poutyne(schedule, initial_epoch=epoch + 1), epoch * rig.steps


def under_lightning(rig, make, folder):
    by_step = ModelCheckpoint(folder / "steps", "{step}", save_top_k=-1, every_n_train_steps=2)
    by_epoch = ModelCheckpoint(folder / "epochs", "{step}", save_top_k=-1)
    yield rig().fit_lightning(folder, ScheduleCallback(make()), by_step, by_epoch), 0
    # Inside an epoch, on its last batch, and at its end.
    for file in "steps/step=4.ckpt", "steps/step=6.ckpt", "epochs/step=6.ckpt":
        resumed = rig().fit_lightning(folder, ScheduleCallback(make()), resume=folder / file)
        yield resumed, torch.load(folder / file, weights_only=True)["global_step"]


@pytest.mark.parametrize("driver", [plain_loop, under_poutyne, under_lightning])
@pytest.mark.slow
@pytest.mark.compat
def test_every_scheduler_gives_bare_torchs_values(case, driver, rig, tmp_path):
    for interval in ["epoch"] if case.name == "ReduceLROnPlateau" else ["step", "epoch"]:
        oracle = rig()
        oracle.run_bare(case.bare(oracle.optimizer), interval)
        assert len(set(oracle.column())) > 1
        (folder := tmp_path / interval).mkdir()
        for run, start in driver(rig, lambda i=interval: case.ours(interval=i), folder):
            assert run.used == oracle.used[start:], (interval, start)
            assert run.values() == oracle.values(), (interval, start)
