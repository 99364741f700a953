"""ckptio, schedcb and tunecb each repair Lightning's restart: alone, and together in any order."""

import itertools

import lightning.pytorch as pl
import pytest
import torch

pytest.importorskip("ray")

import schedcb
from ckptio.lightning import ExactResume
from schedcb.lightning import ScheduleCallback
from testkit.cluster import StubTrial
from testkit.compare import assert_identical
from testkit.trainers import make_loader, make_model, make_trainer
from tunecb import TuneReportCheckpointCallback

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore::UserWarning", "ignore:.*LeafSpec", "error:The (resume from|schedule|run is)"
    ),
    pytest.mark.compat,
]
CALLBACKS = {
    "ckptio": lambda on: ExactResume(),
    "schedcb": lambda on: ScheduleCallback(
        schedcb.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.999)
    ),
    "tunecb": lambda on: TuneReportCheckpointCallback(on=on),
}
ORDERS = [each for size in (1, 2, 3) for each in itertools.permutations(CALLBACKS, size)]


class Observer(pl.Callback):
    """Notes each step's rate. It also patches the loop, as a third library might."""

    def __init__(self):
        self.rates, self.epochs_begun = [], 0

    def on_fit_start(self, trainer, module):
        begin = trainer.fit_loop.on_advance_start

        def counted():
            self.epochs_begun += 1
            begin()

        trainer.fit_loop.on_advance_start = self.patch = counted

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


def fit(order, on, *others, resume=None):
    torch.manual_seed(0)
    model, observer = make_model(pl), Observer()
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), lr=0.05)
    callbacks = [observer, *(CALLBACKS[name](on) for name in order), *others]
    trainer = make_trainer(pl, "cpu", None, callbacks, max_epochs=4)
    trainer.fit(model, make_loader(resumable="noisy"), make_loader(shuffle=False), ckpt_path=resume)
    return trainer, observer


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize(
    ("on", "saving", "reports", "step"),
    [
        ("validation_end", {"save_on_train_epoch_end": False}, 2, 8),
        ("train_epoch_end", {}, 2, 8),
        ("train_batch_end", {"every_n_train_steps": 2}, 6, 6),
        ("train_batch_end", {"every_n_train_steps": 2}, 8, 8),
    ],
    ids=["validation", "epoch", "mid-epoch", "last batch"],
)
@pytest.mark.slow
def test_every_subset_and_order_resumes(order, on, saving, reports, step, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    straight, expected = fit([name for name in order if name != "tunecb"], on, saver)
    if "tunecb" in order:
        trial = StubTrial(tmp_path / "storage")
        for stop_after in reports, None:
            with trial.attempt(stop_after=stop_after):
                resumed, observer = fit(order, on)
    else:
        resumed, observer = fit(order, on, resume=tmp_path / f"step={step}.ckpt")
    assert observer.rates == expected.rates[step:]
    assert (resumed.global_step, resumed.current_epoch) == (16, 4)
    if "ckptio" in order:
        assert_identical(resumed.model.state_dict(), straight.model.state_dict())
    # The third library's patch ran for each epoch, and is the only one left.
    assert observer.epochs_begun >= 4 - step // 4
    loops = resumed.fit_loop, resumed.fit_loop.epoch_loop
    patches = [
        v for loop in loops for k, v in vars(loop).items() if callable(getattr(type(loop), k, 0))
    ]
    assert patches == [observer.patch]


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_private_name_that_lightning_lacks_is_named_at_once(name, monkeypatch, tmp_path):
    monkeypatch.delattr(pl.loops._TrainingEpochLoop, "_num_ready_batches_reached")
    message = f"_num_ready_batches_reached, which Lightning {pl.__version__} lacks. Upgrade {name}"
    with pytest.raises(RuntimeError, match=message), StubTrial(tmp_path).attempt():
        fit([name], "validation_end")


def test_a_plateau_on_a_training_average_resumes_inside_an_epoch(tmp_path, monkeypatch):
    plateau = {"monitor": "mean_loss", "factor": 0.5, "patience": 0, "threshold": 0.999}
    monkeypatch.setitem(
        CALLBACKS, "schedcb", lambda on: ScheduleCallback(schedcb.ReduceLROnPlateau(**plateau))
    )
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    straight, _ = fit(["schedcb", "ckptio"], None, saver)
    resumed, _ = fit(["schedcb", "ckptio"], None, resume=tmp_path / "step=2.ckpt")
    assert_identical(*(each.callbacks[1].state_dict() for each in (resumed, straight)))
