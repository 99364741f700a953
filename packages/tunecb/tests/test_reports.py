"""What is reported, when, and what is said when nothing can be."""

import fractions
import math
import os
import re
import threading
import warnings

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import numpy as np
import torch
from packages.tunecb.tests.small_runs import fit, loader, make_module, trainer_with

from testkit.compare import assert_identical
from testkit.kill import run_python
from tunecb import TuneCallback, TuneReportCallback
from tunecb import TuneReportCheckpointCallback as Report


@pytest.fixture
def said():
    """Return a function that lists tunecb's warnings so far, repeats included."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [
            str(each.message) for each in caught if f"src{os.sep}tunecb" in each.filename
        ]


class Setting(pl.Callback):
    """Puts values straight into `callback_metrics`."""

    def __init__(self, values):
        self.values = values

    def on_validation_end(self, trainer, pl_module):
        trainer.callback_metrics.update(self.values(trainer.current_epoch))


def test_a_subclass_gets_the_real_module_at_each_of_its_hooks(lib):
    calls = []

    class Noting(TuneCallback):
        def _handle(self, trainer, pl_module):
            calls.append((trainer.global_step, pl_module))

    trainer = fit(Noting(("train_batch_start", "fit_end")), lib=lib, max_epochs=1)
    assert calls == [(step, trainer.lightning_module) for step in range(4)]


def test_the_base_class_asks_for_its_method():
    with pytest.raises(NotImplementedError, match="override _handle"):
        fit(TuneCallback())


@pytest.mark.parametrize("on", ["on_validation_end", "setup", ["train_end", "x"], [], None, [[]]])
def test_a_wrong_hook_is_refused_with_the_names_to_type(on):
    with pytest.raises(ValueError, match="not a Lightning hook") as failure:
        Report(on=on)
    listed = re.findall(r"'(\w+)'", str(failure.value).partition("Use:")[2])
    assert {f"on_{name}" for name in listed} == {n for n in vars(pl.Callback) if n[:3] == "on_"}
    TuneCallback(listed)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"metrics": 3}, TypeError),
        ({"metrics": {"loss": None}}, TypeError),
        ({"stop_on_nan": True}, TypeError),
        ({"checkpoint_every": 0}, ValueError),
        ({"checkpoint_every": 1.5}, TypeError),
        ({"filename": ""}, ValueError),
        ({"filename": "../outside"}, ValueError),
        ({"filename": "/absolute"}, ValueError),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Report(**options)


@pytest.mark.parametrize(
    "metrics", [None, "val_loss", ["val_loss", "loss"], {"score": "val_loss"}], ids=str
)
def test_the_reports_equal_those_of_rays_callback(metrics, lib, trial, tmp_path, said):
    from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback as Rays

    with trial.attempt():
        fit(Report(metrics, "my run.ckpt"), lib=lib)
    with trial.attempt():
        fit(Rays(metrics, "my run.ckpt"))
    assert len(trial.reports) == 6  # None is from the sanity check.
    assert_identical(trial.reports[:3], trial.reports[3:])
    assert {tuple(os.listdir(folder)) for folder in trial.folders} == {("my run.ckpt",)}
    ours, theirs = (torch.load(trial.folders[n] / "my run.ckpt", weights_only=True) for n in (2, 5))
    assert ours.pop("tunecb")["version"] == 2
    assert_identical(ours["state_dict"], theirs["state_dict"])
    assert ours.keys() == theirs.keys()
    assert said() == []


def test_which_metrics_are_fresh_at_which_hook(trial):
    with trial.attempt():
        fit(Report(on=["train_batch_end", "validation_end", "train_epoch_end"]), max_epochs=2)
    first_end, batch, _, last_batch, validation, end = trial.reports[4:]
    assert (batch["at"], validation["at"], end["at"]) == (0, 1, 1)
    assert (batch["ended"], validation["ended"], end["ended"]) == (0, 0, 1)
    assert first_end["mean_loss"] == validation["mean_loss"] != end["mean_loss"]
    assert batch["loss"] != last_batch["loss"] == validation["loss"] == end["loss"]


def test_a_module_with_no_optimizer_reports_and_resumes(lib, trial):
    for stop_after in 1, None:
        with trial.attempt(stop_after=stop_after):
            fit(Report("at"), module=make_module(lambda _: None, lib), lib=lib)
    assert trial.reports == [{"at": 0}, {"at": 1}, {"at": 2}]
    assert all(trial.folders)


def test_two_callbacks_share_a_trainer_and_keep_their_order(lib, trial):
    for stop_after in 2, None:
        with trial.attempt(stop_after=stop_after):
            first = Report("at", save_checkpoints=False, on="train_epoch_end")
            fit(first, Report("ended", on="train_epoch_end"), lib=lib, max_epochs=2)
    assert trial.reports == [{"at": 0}, {"ended": 0}, {"at": 1}, {"ended": 1}]


def test_the_deprecated_callback_only_reports(trial):
    with pytest.warns(DeprecationWarning, match="save_checkpoints=False") as caught:
        callback = TuneReportCallback({"epoch": "at"})
    assert [each.filename for each in caught] == [__file__]
    with trial.attempt():
        fit(callback, max_epochs=2)
    assert (trial.reports, trial.folders) == ([{"epoch": 0}, {"epoch": 1}], [None, None])


def test_numbers_of_any_kind_are_reported_plain_and_the_rest_left_out(trial, said):
    good = {
        "float": 0.5,
        "int": 3,
        "numpy": np.float32(0.5),
        "double": np.float64(0.5),
        "count": np.int64(3),
        "array": np.array([[0.5]]),
        "tensor": torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True),
        "fraction": fractions.Fraction(1, 2),
    }
    bad = {"two": torch.ones(2), "none": np.ones(0), "text": np.str_("1"), "complex": 1j, "d": {}}
    with trial.attempt():
        fit(Report(), Setting(lambda epoch: good | bad))
    for report in trial.reports:
        expected = {name: 3 if name in ("int", "count") else 0.5 for name in good}
        assert_identical({name: report[name] for name in good}, expected)
        assert not report.keys() & bad.keys()
    assert said() == []
    torch.load(trial.folders[2] / "checkpoint", weights_only=True)


def test_a_requested_metric_that_is_no_scalar_is_refused_at_once(trial):
    with trial.attempt(), pytest.raises(ValueError, match="'two' is not a real scalar"):
        fit(Report(["at", "two"]), Setting(lambda epoch: {"two": torch.ones(2)}))
    assert trial.reports == []


@pytest.mark.parametrize(
    "options", [{"metrics": "val_los"}, {"metrics": ["val_los", "at"]}, {"stop_on_nan": "val_los"}]
)
def test_a_misspelt_metric_fails_the_fit(options, trial):
    with trial.attempt(), pytest.raises(ValueError, match=r"'val_los' .* Did you mean 'val_loss'"):
        fit(Report(**options))


def test_an_average_that_does_not_exist_yet_is_no_mistake(trial, said):
    with trial.attempt():
        fit(Report(["at", "mean_loss"], stop_on_nan="mean_loss"))
    assert [len(report) for report in trial.reports] == [1, 2, 2]
    assert said() == []


def test_an_average_that_comes_after_the_only_report_names_the_hook_to_use(trial):
    with trial.attempt(), pytest.raises(ValueError, match=r"'mean_loss' came .*'train_epoch_end'"):
        fit(Report("mean_loss"), max_epochs=1)


def test_a_test_metric_is_due_only_when_the_test_ends(trial):
    with trial.attempt():
        trainer = fit(Report(["test_loss", "nothing"], on=["validation_end", "test_end"]))
        with pytest.raises(ValueError, match="ever reporting: 'nothing'"):
            trainer.test(trainer.lightning_module, loader(), verbose=False)
    assert [list(report) for report in trial.reports] == [["test_loss"]]
    assert all(trial.folders)  # The trained weights had not been saved.


@pytest.mark.parametrize(
    "options", [{"validates": False}, {"limit_val_batches": 0}, {"check_val_every_n_epoch": 4}]
)
def test_a_fit_that_never_validates_is_refused_before_it_trains(options, trial):
    module = make_module()
    with trial.attempt(), pytest.raises(ValueError, match="pass on='train_epoch_end'"):
        fit(Report("val_loss"), module=module, **options)
    assert module.events == []


def test_a_fit_that_ends_before_its_first_validation_warns(trial, said):
    with trial.attempt():
        fit(Report("val_loss"), Report(on="exception"), max_steps=2)
    (warning,) = said()
    assert "before its first validation" in warning


def test_a_fit_that_logs_nothing_fails(trial):
    with trial.attempt(), pytest.raises(ValueError, match="logged no metric"):
        fit(Report(), module=make_module(log=lambda *args, **options: None))


def test_validate_before_or_after_fit_reports_without_a_checkpoint(trial):
    with trial.attempt():
        trainer, module = trainer_with(Report("val_loss"), max_epochs=2), make_module()
        trainer.validate(module, loader(), verbose=False)
        trainer.fit(module, loader(), loader())
        trainer.validate(module, loader(), verbose=False)
    assert [folder is not None for folder in trial.folders] == [False, True, True, False]


def test_checkpoint_every_reports_each_time_and_saves_each_nth_and_the_last(trial):
    for stop_after in 4, None:
        with trial.attempt(stop_after=stop_after):
            fit(Report("at", checkpoint_every=3), max_epochs=7)
    assert [report["at"] for report in trial.reports] == [0, 1, 2, 3, 3, 4, 5, 6]
    assert [r["at"] for r, f in zip(trial.reports, trial.folders, strict=True) if f] == [2, 5, 6]


@pytest.mark.parametrize("options", [{}, {"min_epochs": 9}, {"min_steps": 27}], ids=str)
@pytest.mark.parametrize(("name", "bad"), [("score", math.nan), ("mine", math.inf)])
def test_a_nan_is_reported_and_ends_the_fit(name, bad, options, trial):
    values = Setting(lambda epoch: {"mine": bad if epoch else 1.0})
    callback = Report({"score": "mine"}, stop_on_nan=name)
    with trial.attempt():
        trainer = fit(callback, values, max_epochs=9, **options)
    assert_identical(trial.reports, [{"score": 1.0}, {"score": bad}])
    assert trial.folders[1] is None
    assert trainer.global_step == 6


def test_a_nan_in_the_middle_of_an_epoch_is_the_last_report(trial):
    module = make_module(loss=lambda self, batch: self.layer(batch).sum() * math.nan)
    with trial.attempt():
        callback = Report(on=["train_batch_end", "validation_end"], stop_on_nan="loss")
        trainer = fit(callback, module=module)
    assert (len(trial.reports), trainer.global_step) == (1, 1)


@pytest.mark.parametrize(
    ("on", "options", "reports"),
    [
        ("validation_end", {"max_epochs": 5, "check_val_every_n_epoch": 2}, 2),
        ("validation_end", {"max_epochs": -1, "max_steps": 8}, 2),
        ("validation_end", {"max_epochs": 2, "val_check_interval": 2}, 2),
        ("train_epoch_end", {"max_epochs": 2}, 2),
        ("train_batch_end", {"max_epochs": 2}, 6),
    ],
    ids=str,
)
def test_the_last_report_has_a_checkpoint(on, options, reports, trial):
    with trial.attempt():
        fit(Report(on=on, checkpoint_every=9), **options)
    assert [bool(folder) for folder in trial.folders] == [False] * (reports - 1) + [True]


@pytest.mark.parametrize(("at_epoch_end", "epochs"), [(False, [0, 1]), (True, [0, 1, 1])])
def test_early_stopping_does_not_lose_the_final_weights(at_epoch_end, epochs, trial):
    for _ in range(2):  # The second attempt has nothing left to do.
        stopper = pl.callbacks.EarlyStopping("at", 0, 1, check_on_train_epoch_end=at_epoch_end)
        with trial.attempt():
            trainer = fit(Report("at", checkpoint_every=9), stopper, max_epochs=9)
    assert [report["at"] for report in trial.reports] == epochs
    saved = torch.load(trial.folders[-1] / "checkpoint", weights_only=True)
    assert_identical(saved["state_dict"], trainer.lightning_module.state_dict())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_no_checkpoint_with_broken_weights_is_attached(bad, trial, device):
    def spoil(module):
        if module.current_epoch == 1:
            module.layer.bias.data.fill_(bad)

    module = make_module(on_validation_start=spoil)
    module.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]))  # It is meant to be so.
    module.large = torch.nn.Parameter(torch.zeros(2))
    module.on_train_start = lambda: module.large.data.fill_(3e38)  # Only its sum is infinite.
    with trial.attempt():
        fit(Report("at"), module=module, device=device)
    assert [bool(folder) for folder in trial.folders] == [True, False, False]


def test_only_a_complete_checkpoint_is_reported_with_lightnings_async_plugin(lib, trial):
    asked = threading.Semaphore(0)

    class Late(lib.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            assert asked.acquire(timeout=60)
            super().save_checkpoint(*args, **kwargs)

    class Async(lib.plugins.AsyncCheckpointIO):
        def teardown(self):
            asked.release()  # So nothing is written until someone waits.
            super().teardown()

    with trial.attempt():
        fit(Report("at"), lib=lib, plugins=[Async(Late())])
    assert [torch.load(folder / "checkpoint")["epoch"] for folder in trial.folders] == [0, 1, 2]


@pytest.mark.parametrize("error", [None, OSError("The disk is full")], ids=["silent", "failing"])
def test_a_checkpoint_that_was_not_written_is_not_reported(error, trial, temp):
    class Broken(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            if error:
                raise error

    with trial.attempt(), pytest.raises(OSError, match="is full" if error else "did not write"):
        fit(Report(), plugins=[pl.plugins.AsyncCheckpointIO(Broken())])
    assert trial.reports == []
    assert not list(temp.glob("tunecb*"))


def test_a_stop_inside_the_report_leaves_no_temp_folder_and_no_further_report(trial, temp):
    with trial.attempt(stop_after=2):
        fit(Report(on=["validation_end", "save_checkpoint", "exception"]))
    assert len(trial.reports) == 2
    assert not list(temp.glob("tunecb*"))


def test_outside_tune_the_run_is_ordinary(lib, said):
    class Refusing(lib.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            pytest.fail("A checkpoint was saved for nobody.")

    callbacks = Report("misspelt"), Report(on="train_epoch_end")
    trainer = fit(*callbacks, lib=lib, plugins=[Refusing()])
    trainer.validate(trainer.lightning_module, loader(), verbose=False)
    assert said() == []
    assert_identical(trainer.lightning_module.state_dict(), fit().lightning_module.state_dict())


@pytest.mark.slow
def test_pytorch_lightning_alone_is_enough():
    code = "import sys; sys.modules['lightning'] = None; import tunecb, pytorch_lightning as pl; "
    check = "print('accepted:', isinstance(tunecb.TuneCallback(), pl.Callback))"
    assert "accepted: True" in run_python("-c", code + check)


def test_the_trainer_keeps_its_own_plugin_for_other_checkpoints(lib, trial):
    with trial.attempt():
        trainer = fit(Report(), lib=lib, max_epochs=1)
    assert type(trainer.strategy.checkpoint_io) is lib.plugins.TorchCheckpointIO
