"""Code that reads a checkpoint as soon as it is saved gets a complete file from the plugin."""

import importlib
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from ckptio.lightning import CheckpointIO
from testkit.kill import run_python, run_ranks
from testkit.marks import needs_fsdp
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")
SHARDS = Path(__file__).with_name("lightning_shards.py")


@pytest.fixture
def fit(device, tmp_path, disk):
    def fit(*callbacks, lib=pl, plugins=(), **options):
        plugins = [CheckpointIO(background=True), *plugins]
        trainer = make_trainer(lib, device, tmp_path, callbacks, plugins=plugins, **options)
        trainer.fit(make_model(lib), make_loader(), make_loader(shuffle=False))
        return trainer

    disk.hold()  # A background write would never land.
    return fit


def test_slurm_requeues_only_once_its_checkpoint_is_there(fit, tmp_path, monkeypatch):
    (scontrol := tmp_path / "scontrol").write_text(
        f"#!/bin/sh\ncp {tmp_path}/hpc_* {tmp_path}/seen\n"
    )
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # Lightning leaves another handler alone.

    class Preempt(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            signal.raise_signal(signal.SIGUSR1)

    fit(Preempt(), plugins=[SLURMEnvironment(auto_requeue=True)], max_epochs=1)
    assert torch.load(tmp_path / "seen")["global_step"] == 4


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_a_logger_that_uploads_models_finds_each_one(namespace, fit, path):
    lib, found = importlib.import_module(namespace), []
    scan = importlib.import_module(f"{namespace}.loggers.utilities")._scan_checkpoints

    class Uploading(lib.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            found.append([torch.load(file)["epoch"] for _, file, *_ in scan(callback, {})])

    fit(lib.callbacks.ModelCheckpoint(path.parent), lib=lib, logger=Uploading(path.parent / "logs"))
    assert found == [[0], [1], [2]]


def test_a_subclass_of_model_checkpoint_finds_its_file(fit, path):
    epochs = []

    class Uploading(pl.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            epochs.append(torch.load(filepath)["epoch"])

    fit(Uploading(path.parent))
    assert epochs == [0, 1, 2]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_logger_that_uploads_nothing_leaves_saves_in_the_background(
    weights_only, fit, path, disk
):
    class Idle(pl.loggers.CSVLogger):
        _log_model = False  # As in Lightning's loggers for W&B and MLflow.

        def after_save_checkpoint(self, callback):
            pass

    threads = []
    disk.before_write = lambda: threads.append(threading.current_thread())
    options = {"monitor": "val_loss", "save_top_k": 3, "save_last": True}
    saver = pl.callbacks.ModelCheckpoint(path.parent, save_weights_only=weights_only, **options)
    fit(saver, logger=[Idle(path.parent / "a"), pl.loggers.CSVLogger(path.parent / "b")])
    assert len(threads) == 6
    assert threading.main_thread() not in threads


def test_rays_report_callback_reports_a_complete_file(fit, monkeypatch, tmp_path):
    pytest.importorskip("ray")
    import ray.train
    from ray.train.lightning import RayTrainReportCallback

    epochs = []

    def report(metrics, checkpoint, **options):
        epochs.append(torch.load(Path(checkpoint.path, "checkpoint.ckpt"))["epoch"])

    monkeypatch.setattr(ray.train, "report", report)
    context = mock.Mock(get_local_rank=lambda: 0, get_world_rank=lambda: 0)
    context.get_experiment_name = context.get_trial_name = lambda: "run"
    monkeypatch.setattr(ray.train, "get_context", lambda: context)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: mock.Mock(get_job_id=lambda: "1"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fit(RayTrainReportCallback())
    assert epochs == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.compat
def test_under_ddp_each_rank_finds_the_best_model_and_a_resumable_loader_is_exact(tmp_path):
    outputs = run_ranks(2, Path(__file__).with_name("lightning_ranks.py"), tmp_path)
    assert all("checked" in output for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param("model parallel", marks=needs_fsdp), "fsdp"])
def test_a_sharded_strategys_folders_are_checked_and_open_without_ckptio(kind, tmp_path):
    outputs = run_ranks(2, SHARDS, "folders", tmp_path, kind)
    assert all("checked" in output for output in outputs)


@pytest.mark.slow
@needs_fsdp
def test_a_model_parallel_fit_that_is_killed_again_and_again_ends_bit_identical(tmp_path):
    assert "bit-identical" in run_python(SHARDS, "killed", tmp_path)
