"""schedcb beside ckptio and statecache."""

import lightning.pytorch as pl
import pytest
import torch

import ckptio
from ckptio.lightning import ExactResume
from schedcb import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau
from schedcb.lightning import ScheduleCallback
from statecache import rollback
from testkit.compare import assert_identical
from testkit.trainers import make_loader, make_model, make_trainer, outcome

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore:.*LeafSpec", "error:The (resume from|schedule|run is)"
)
orders = pytest.mark.parametrize("order", [1, -1], ids=["ExactResume first", "ExactResume last"])


@pytest.fixture
def fit(device, tmp_path):
    pytest.importorskip("torchdata")

    def fit(order, *savers, resume=None, monitor="val_loss", **options):
        pl.seed_everything(0 if resume is None else 9, verbose=False)
        schedules = [
            CosineAnnealingLR(3, eta_min=0.01, warmup=6),
            ReduceLROnPlateau(factor=0.9, patience=0, threshold=0.99, monitor=monitor),
            OneCycleLR(0.5, 12, param="weight_decay"),
        ]
        callbacks = [ExactResume(), *map(ScheduleCallback, schedules)][::order]
        model = make_model(pl)
        model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), lr=0.05)
        trainer = make_trainer(pl, device, tmp_path, [*callbacks, *savers], **options)
        trainer.fit(model, make_loader(stateful=True), make_loader(shuffle=False), ckpt_path=resume)
        return trainer, outcome(trainer) | {"schedules": [s.state_dict() for s in schedules]}

    return fit


EACH_STEP = {"every_n_train_steps": 1}
CASES = {
    "epoch end": ({}, {}),
    "validation end": ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
    "each step": (EACH_STEP, {}),
    "each step, accumulating": (EACH_STEP, {"accumulate_grad_batches": 3}),
    "each step, no validation": (EACH_STEP, {"limit_val_batches": 0, "monitor": "loss"}),
    "last batch, an average": ({"every_n_train_steps": 4}, {"monitor": "mean_loss"}),
    "last batch, rare validation": ({"every_n_train_steps": 4}, {"check_val_every_n_epoch": 2}),
}


@orders
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
@pytest.mark.compat
def test_schedules_resume_bit_for_bit_beside_exact_resume(case, order, fit, tmp_path):
    saving, options = CASES[case]
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "run", "{step:02}", save_top_k=-1, **saving)
    _, expected = fit(order, saver, **options)
    files = sorted((tmp_path / "run").glob("*.ckpt"))[:-1][-5:]
    assert len(files) >= 2
    for file in files:
        assert_identical(fit(order, resume=file, **options)[1], expected)


@orders
def test_a_run_that_max_steps_stopped_inside_an_epoch_goes_on(order, fit, tmp_path):
    fit(order, max_steps=6)[0].save_checkpoint(tmp_path / "stopped.ckpt")
    assert_identical(fit(order, resume=tmp_path / "stopped.ckpt")[1], fit(order)[1])


def start():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9)
    return optimizer, OneCycleLR(1.0, warmup=5).attach(optimizer, total_steps=20)


def rates(optimizer, steps):
    return [optimizer.step() or optimizer.param_groups[0]["lr"] for _ in range(steps)]


def test_a_manager_restores_a_schedule(tmp_path):
    first, second = (dict(zip(["optimizer", "schedule"], start(), strict=True)) for _ in range(2))
    rates(first["optimizer"], 3)
    with ckptio.CheckpointManager(tmp_path) as manager:
        manager.save(3, first)
        manager.wait()
        assert manager.restore(second) == 3
    assert rates(second["optimizer"], 9) == rates(first["optimizer"], 9)


@pytest.mark.parametrize("order", [1, -1])
def test_a_rollback_takes_a_schedule_back(order):
    optimizer, schedule = start()
    rates(optimizer, 3)
    with rollback(*[optimizer, schedule][::order]):
        expected = rates(optimizer, 9)
    assert rates(optimizer, 9) == expected
