"""`CheckpointIO` and `ExactResume` under real Trainers."""

import argparse
import contextlib
import functools
import importlib
import os
import pickle
import warnings

import lightning.pytorch as pl
import pytest
import torch

from ckptio.lightning import CheckpointIO, ExactResume
from testkit.compare import assert_identical, differences
from testkit.kill import run_python
from testkit.trainers import make_loader, make_model, make_trainer, outcome

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|exists and is not empty|GPU available|LeafSpec|set_vital|fork)",
    "ignore:.*(Be aware that when using|shuffling enabled|NO_WEIGHTS_ONLY|is not resumable)",
)
both_namespaces = pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])


@pytest.fixture
def fit(device, tmp_path):
    def fit(*callbacks, lib=pl, seed=0, resume=None, model=None, loader=None, **options):
        lib.seed_everything(seed, verbose=False)
        trainer = make_trainer(lib, device, tmp_path, callbacks, **options)
        model = make_model(lib, **model or {})
        trainer.fit(
            model, make_loader(**loader or {}), make_loader(shuffle=False), ckpt_path=resume
        )
        return trainer

    return fit


def steps_in(folder):
    return {file.name: torch.load(file)["global_step"] for file in folder.iterdir()}


@both_namespaces
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("filename", [None, "same-name"])
@pytest.mark.slow
@pytest.mark.compat
def test_the_folder_ends_as_with_lightnings_own_plugin(
    namespace, background, filename, fit, tmp_path, disk
):
    lib = importlib.import_module(namespace)

    def run(folder, plugins):
        options = {"monitor": "val_loss", "save_top_k": 2, "save_last": True}
        callback = lib.callbacks.ModelCheckpoint(tmp_path / folder, filename, **options)
        return fit(callback, lib=lib, plugins=plugins, max_epochs=5)

    theirs = run("theirs", [])
    disk.hold(0.5)
    ours = run("ours", [CheckpointIO(background=background)])
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "theirs")
    for which in "best", "last":
        scores = [
            trainer.validate(None, make_loader(shuffle=False), which, verbose=False)
            for trainer in (ours, theirs)
        ]
        assert scores[0] == scores[1]


def test_the_second_of_two_saves_does_not_wait_and_deletions_stay_behind(path, disk):
    plugin = pickle.loads(pickle.dumps(CheckpointIO(background=True)))
    old, last = path.with_name("old"), path.with_name("last")
    old.touch()
    disk.hold()
    plugin.save_checkpoint({"n": 1}, path)
    plugin.remove_checkpoint(old)
    plugin.save_checkpoint({"n": 2}, last)
    assert old.exists()
    assert not path.exists()
    disk.hold(0.2)
    plugin.save_checkpoint({"n": 3}, last)  # A third copy would be one too many.
    assert path.exists()
    assert plugin.load_checkpoint(last) == {"n": 3}
    plugin.teardown()
    assert sorted(os.listdir(path.parent)) == ["last", "model.pt"]


def test_a_failed_write_keeps_the_old_checkpoint_and_fails_the_fit(fit, path, disk):
    class FillDisk(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.strategy.checkpoint_io.wait()
            disk.failures = trainer.current_epoch

    with pytest.raises(OSError, match="No space"):
        fit(
            FillDisk(),
            pl.callbacks.ModelCheckpoint(path.parent),
            plugins=[CheckpointIO(background=True)],
            max_epochs=2,
        )
    assert os.listdir(path.parent) == ["epoch=0-step=4.ckpt"]


def test_a_link_to_the_last_checkpoint_never_waits_for_its_file(fit, path, disk):
    disk.hold()  # A background write would never land.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*link")
        fit(
            pl.callbacks.ModelCheckpoint(path.parent, save_last="link"),
            plugins=[CheckpointIO(background=True)],
        )
    assert path.with_name("last.ckpt").is_symlink()
    assert steps_in(path.parent) == {"last.ckpt": 12, "epoch=2-step=12.ckpt": 12}


@pytest.mark.parametrize("plugins", [[], [CheckpointIO(background=True)]], ids=["theirs", "ours"])
@pytest.mark.parametrize("value", [torch.nn.ReLU(), argparse.Namespace(a=1)])
def test_objects_in_hyperparameters_need_trust(value, plugins, fit, path, monkeypatch):
    callback = pl.callbacks.ModelCheckpoint(path.parent)
    trainer = fit(callback, plugins=plugins, model={"extra": value}, max_epochs=1)
    validate = functools.partial(trainer.validate, None, make_loader(), "best", verbose=False)
    with pytest.raises(pickle.UnpicklingError, match=type(value).__name__):
        validate()
    assert validate(weights_only=False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert validate()


@pytest.mark.slow
def test_without_lightning_the_extra_is_named_and_the_core_does_not_need_it():
    script = """
import sys, ckptio
assert not any("lightning" in name for name in sys.modules)
sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
import ckptio.lightning
"""
    with pytest.raises(RuntimeError, match="Install the `lightning` extra"):
        run_python("-c", script)


STATEFUL = {"stateful": True}
EACH_STEP = {"every_n_train_steps": 1}
AT_VALIDATION = {"save_on_train_epoch_end": False}
CASES = {
    "epoch end": ({}, {}),
    "epoch end, by steps": ({}, {"max_steps": 12, "max_epochs": -1}),
    "epoch end, own generator": ({}, {"loader": {"generator": True}}),
    "epoch end, workers": ({}, {"loader": {"workers": 1}}),
    "epoch end, stateful": ({}, {"loader": STATEFUL}),
    "epoch end, stateful by steps": ({}, {"loader": STATEFUL, "max_steps": 12}),
    "epoch end, fewer batches": ({}, {"loader": STATEFUL, "limit_train_batches": 3}),
    "validation end": (AT_VALIDATION, {}),
    "validation end, own generator": (AT_VALIDATION, {"loader": {"generator": True}}),
    "validation mid-epoch": (AT_VALIDATION, {"loader": STATEFUL, "val_check_interval": 2}),
    "last batch": ({"every_n_train_steps": 4}, {}),
    "each step": (EACH_STEP, {}),
    "each step, stateful": (EACH_STEP, {"loader": STATEFUL}),
    "each step, plateau on an average": (EACH_STEP, {"model": {"monitor": "mean_loss"}}),
    "each step, new loaders": (EACH_STEP, {"reload_dataloaders_every_n_epochs": 1}),
    "each step, persistent workers": (EACH_STEP, {"loader": {"workers": 1, "persistent": True}}),
    "each step, resumable": (EACH_STEP, {"loader": {"resumable": "noisy", "workers": 2}}),
    "each step, resumable stream": (EACH_STEP, {"loader": {"resumable": "stream", "workers": 1}}),
    "epoch end, resumable": ({}, {"loader": {"resumable": "noisy"}, "limit_train_batches": 3}),
    "epoch end, persistent workers": (
        {},
        {
            "loader": {"resumable": "noisy", "workers": 1, "persistent": True},
            "limit_train_batches": 2,
        },
    ),
    "epoch end, resumable stream": ({}, {"loader": {"resumable": "stream"}}),
    "validation, resumable stream": (
        AT_VALIDATION,
        {"loader": {"resumable": "stream"}, "val_check_interval": 2},
    ),
    "each step, own generator": (EACH_STEP, {"loader": STATEFUL | {"generator": True}}),
    "each step, no validation": (
        EACH_STEP,
        {"loader": STATEFUL, "limit_val_batches": 0, "model": {"monitor": "loss"}},
    ),
    "each step, step plateau": (
        EACH_STEP,
        {"loader": STATEFUL, "model": {"monitor": "loss", "interval": "step"}},
    ),
    "each step, accumulating": (EACH_STEP, {"loader": STATEFUL, "accumulate_grad_batches": 3}),
    "inside accumulation": (
        AT_VALIDATION,
        {"loader": STATEFUL, "accumulate_grad_batches": 2, "val_check_interval": 3},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
@pytest.mark.compat
def test_a_resume_from_each_checkpoint_equals_the_uninterrupted_run(case, fit, path):
    saving, options = CASES[case]
    callback = pl.callbacks.ModelCheckpoint(path.parent, "{step:02}", save_top_k=-1, **saving)
    expected = outcome(fit(ExactResume(), callback, **options))
    files = sorted(path.parent.glob("*.ckpt"))[:-1]
    assert len(files) >= 2
    for file in files:
        resumed = fit(ExactResume(), seed=1, resume=file, **options)
        assert differences(outcome(resumed), expected) == [], file.name


@both_namespaces
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 4}, {"max_steps": 6}])
def test_a_finished_fit_can_be_extended(namespace, limit, fit, path):
    fit = functools.partial(fit, lib=importlib.import_module(namespace), loader=STATEFUL)
    trainer = fit(ExactResume(), **limit)
    torch.rand(5)
    trainer.save_checkpoint(path)
    assert_identical(outcome(fit(ExactResume(), seed=1, resume=path)), outcome(fit()))


@pytest.mark.parametrize("bar", [pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar])
def test_progress_bars_and_early_stopping_cope_with_a_replayed_epoch_end(bar, fit, path):
    if bar is pl.callbacks.RichProgressBar:
        pytest.importorskip("rich")

    def run(*callbacks, **options):
        stopping = pl.callbacks.EarlyStopping(
            "val_loss", patience=99, check_on_train_epoch_end=True
        )
        return fit(bar(), stopping, ExactResume(), *callbacks, enable_progress_bar=True, **options)

    expected = outcome(
        run(
            pl.callbacks.ModelCheckpoint(path.parent, "a{step}", save_top_k=-1, **AT_VALIDATION),
            pl.callbacks.ModelCheckpoint(
                path.parent, "b{step}", save_top_k=-1, every_n_train_steps=4
            ),
        )
    )
    for name in "astep=4.ckpt", "bstep=4.ckpt":
        assert_identical(outcome(run(seed=1, resume=path.with_name(name))), expected)


def test_lightning_alone_is_not_exact(fit, path):
    expected = outcome(fit(pl.callbacks.ModelCheckpoint(path.parent, save_top_k=-1)))
    resumed = fit(ExactResume(), resume=min(path.parent.glob("*.ckpt")))
    assert differences(outcome(resumed), expected)


@pytest.mark.parametrize("stateful", [False, True])
def test_a_resume_is_compared_with_the_old_run(stateful, fit, path, caplog):
    """Torch's sampler has no state, and ExactResume leaves a loader with a state to itself."""
    loader = {"stateful": stateful, "sampler": torch.utils.data.RandomSampler}
    callback = pl.callbacks.ModelCheckpoint(path.parent, every_n_train_steps=5)
    fit(ExactResume(), callback, max_epochs=2, loader=loader)
    expected = pytest.warns(UserWarning, match="resume from step 5 is not the old run")
    with caplog.at_level("INFO", "ckptio"), expected if stateful else contextlib.nullcontext():
        fit(ExactResume(), resume=callback.best_model_path, max_epochs=2, loader=loader)
    assert ("from step 5 is identical" in caplog.text) != stateful


@pytest.mark.parametrize("options", [{}, {"workers": 1, "persistent": True}], ids=str)
@pytest.mark.parametrize("data", ["noisy", "stream"])
def test_a_resumable_loader_changes_nothing_in_a_fit(data, options, device, tmp_path):
    def fit(unwrap):
        pl.seed_everything(0, verbose=False)
        loaders = [unwrap(make_loader(resumable=data, **options)) for _ in range(2)]
        trainer = make_trainer(pl, device, tmp_path, [], val_check_interval=2)
        trainer.fit(make_model(pl), *loaders)
        return outcome(trainer)

    assert not differences(fit(lambda loader: loader), fit(lambda loader: loader._loader))


@pytest.mark.parametrize("base", [pl.Callback, pl.callbacks.Checkpoint])
@pytest.mark.parametrize(
    "hook",
    [
        *(f"on_train_{part}_{edge}" for part in ("epoch", "batch") for edge in ("start", "end")),
        *(f"on_validation{p}_{e}" for p in ("", "_epoch", "_batch") for e in ("start", "end")),
    ],
)
def test_a_save_from_any_hook_resumes_exactly_or_warns(hook, base, fit, path, monkeypatch):
    def save(self, trainer, *args):
        if trainer.current_epoch == 1 and not path.exists():
            trainer.save_checkpoint(path)

    def draw(module, *args):
        torch.rand(1, device=module.device)

    monkeypatch.setattr("testkit.trainers._Regression." + hook, draw, raising=False)
    expected = outcome(fit(ExactResume(), type("Save", (base,), {hook: save})(), loader=STATEFUL))
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*is not the old run")
        resumed = outcome(fit(ExactResume(), seed=1, resume=path, loader=STATEFUL))
    has_warned = any("is not the old run" in str(each.message) for each in caught)
    assert has_warned == bool(differences(resumed, expected))


def test_a_checkpoint_from_inside_a_batch_warns_and_still_resumes(fit, path):
    class SaveInside(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 5:
                trainer.save_checkpoint(path)

    fit(ExactResume(), SaveInside())
    with pytest.warns(UserWarning, match="is not the old run"):
        assert fit(ExactResume(), resume=path).global_step == 12


@pytest.mark.filterwarnings("ignore:.*(suggestion|configured with)")
def test_the_tuners_own_checkpoint_does_not_count_as_a_resume(device, tmp_path):
    trainer = make_trainer(pl, device, tmp_path, [ExactResume()], plugins=[CheckpointIO()])
    model, loaders = make_model(pl), (make_loader(generator=True), make_loader(shuffle=False))
    pl.tuner.Tuner(trainer).lr_find(model, *loaders, num_training=3, update_attr=False)
    trainer.fit(model, *loaders)
    assert trainer.global_step == 12


def test_a_generator_that_is_passed_in_continues(fit, path):
    class Draw(pl.Callback):
        def __init__(self, seed):
            self.generator = torch.Generator().manual_seed(seed)

        def on_train_batch_start(self, *args):
            self.last = torch.rand(1, generator=self.generator)

    straight, resumed = Draw(0), Draw(1)
    saving = pl.callbacks.ModelCheckpoint(path.parent, save_top_k=-1)
    fit(straight, ExactResume(straight.generator), saving)
    fit(resumed, ExactResume(resumed.generator), resume=min(path.parent.glob("*.ckpt")))
    assert_identical(resumed.last, straight.last)


def test_a_checkpoint_of_another_number_of_ranks_warns(fit, path):
    fit(ExactResume(), max_epochs=1).save_checkpoint(path)
    checkpoint = torch.load(path)
    checkpoint["callbacks"]["ckptio.ExactResume"]["ranks"] *= 2
    torch.save(checkpoint, path)
    with pytest.warns(UserWarning, match="saved by 2 ranks, and there are 1"):
        assert fit(ExactResume(), resume=path).global_step == 12


@pytest.mark.parametrize("durable", [True, False])
def test_the_plugin_syncs_only_if_it_is_durable(durable, path, monkeypatch):
    synced = []
    monkeypatch.setattr("ckptio._storage.atomic._sync", synced.append)
    CheckpointIO(durable=durable).save_checkpoint({}, path)
    assert bool(synced) == durable
