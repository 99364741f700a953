"""Trials and Ray Train workers on a real Ray."""

import importlib
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import ray
import ray.train
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from packages.tunecb.tests.small_runs import fit, make_module, trainer_with
from ray import tune
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment
from ray.train.torch import TorchTrainer

from testkit.cluster import two_nodes
from testkit.compare import assert_identical
from testkit.waiting import wait_until
from tunecb import TuneReportCheckpointCallback as Report

pytestmark = pytest.mark.xdist_group("ray")
HAS_ASYNC_UPLOAD = hasattr(ray.train, "CheckpointUploadMode")


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with two CPUs each. The value is their workers' temp folder."""
    with two_nodes(cpus=2) as folder:
        yield folder


class KillOnce(pl.Callback):
    """SIGKILLs the last rank in the middle of epoch 2, the first time that it gets there."""

    def __init__(self, marker, before=lambda: None):
        self.marker, self.before = marker, before

    def on_train_batch_start(self, trainer, pl_module, batch, index):
        is_last = trainer.global_rank == trainer.world_size - 1
        if (trainer.current_epoch, index) == (2, 1) and is_last and not self.marker.exists():
            self.marker.touch()
            self.before()
            os.kill(os.getpid(), signal.SIGKILL)


class History(tune.Callback):
    """Keeps every result. Tune's own files can lose rows when a trial starts again."""

    def __init__(self, folder):
        self.path = folder / "history"  # A file, since a restored sweep has a copy of this object.

    def on_trial_result(self, iteration, trials, trial, result, **info):
        result = result | {"temp": list(Path(os.environ["TMPDIR"]).glob("tunecb*"))}
        with self.path.open("a") as file:
            print(json.dumps(result, default=str), file=file)

    def read(self):
        return list(map(json.loads, self.path.read_text().splitlines()))


def sweep(trainable, space, storage, **options):
    history = History(storage)
    run = tune.RunConfig(storage_path=str(storage), callbacks=[history], verbose=0, **options)
    return tune.Tuner(trainable, param_space=space, run_config=run).fit(), history.read()


def weights_in(folder):
    return torch.load(Path(folder, "checkpoint"), weights_only=True)["state_dict"]


@pytest.mark.slow
def test_a_restored_sweep_on_two_nodes_continues_its_killed_trial(cluster, tmp_path):
    (nodes := tmp_path / "nodes").mkdir()

    def train(config):
        (nodes / ray.get_runtime_context().get_node_id()).touch()
        wait_until(lambda: len(os.listdir(nodes)) == 2, seconds=300)
        kill = [KillOnce(tmp_path / "killed")] if config["killed"] else []
        fit(Report(["at", "val_loss"]), *kill, max_epochs=9)

    trainable = tune.with_resources(train, {"cpu": 2})
    # The stop arrives as SystemExit inside the report, and then the process ends.
    grid, _ = sweep(
        trainable, {"killed": tune.grid_search([False, True])}, tmp_path, stop={"at": 3}
    )
    assert grid.num_errors == 1
    grid = tune.Tuner.restore(grid.experiment_path, trainable, resume_errored=True).fit()
    results = History(tmp_path).read()
    assert not grid.errors
    expected = fit(max_epochs=4).lightning_module.state_dict()
    for trial in grid:
        own = [result for result in results if result["config"] == trial.config]
        assert [result["at"] for result in own] == [0, 1, 2, 3]
        assert len({result["pid"] for result in own}) == 1 + trial.config["killed"]
        assert_identical(weights_in(trial.checkpoint.path), expected)
    assert results[-1]["temp"] == []  # It is gone before Tune can stop the trial.
    assert not list(cluster.glob("tunecb*"))


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_lightnings_own_processes_in_a_trial_are_refused(tmp_path):
    def train(config):
        for strategy, devices in ("ddp_fork", 2), ("ddp_spawn", 1):
            trainer = trainer_with(Report(), strategy=strategy, devices=devices)
            with pytest.raises(Exception, match=r"can't report to Ray.*Ray Train"):
                trainer.fit(BoringModel())
            tune.report({"refused": strategy})

    grid, results = sweep(train, {}, tmp_path)
    assert not grid.errors
    assert [result["refused"] for result in results] == ["ddp_fork", "ddp_spawn"]


class Sharded(RayDDPStrategy):
    """Writes a folder with a file for each rank, at rank 0's path, as FSDP and DeepSpeed do."""

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        (folder := Path(self.broadcast(filepath))).mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint["state_dict"], folder / f"{self.global_rank}.pt")


def work(config):
    def validation_end(module):
        module.log("rank", float(module.global_rank))
        if module.global_rank == 0:
            module.log("only_first", 1.0, rank_zero_only=True)
        module.log("risky", float("nan") if module.global_rank else 0.0)

    def run(strategy, *callbacks, **options):
        module = make_module(on_validation_epoch_end=validation_end)
        plugins = [RayLightningEnvironment()]
        fit(*callbacks, module=module, strategy=strategy, plugins=plugins, batch_size=2, **options)
        return module

    run(Sharded(), Report({"sharded": "at"}), max_epochs=1)
    # An upload that the controller has not yet heard of is rightly lost with its worker.
    settle = getattr(ray.train, "get_all_reported_checkpoints", lambda: None)
    report = Report(["at", "rank", "only_first"], stop_on_nan="risky")
    module = run(
        RayDDPStrategy(), report, KillOnce(config["folder"] / "killed", settle), max_epochs=4
    )
    torch.save(module.events, config["folder"] / f"events{module.global_rank}")
    torch.save(module.state_dict(), config["folder"] / "weights")
    torch.save(run(RayDDPStrategy(), max_epochs=4).state_dict(), config["folder"] / "undisturbed")


@pytest.mark.slow
@pytest.mark.compat
def test_two_workers_that_tune_drives_report_as_one_and_survive_a_kill(cluster, tmp_path):
    def work_by_name(config):
        """Pickling `work` itself would make the trial and Train's controller import Lightning."""
        importlib.import_module(__name__).work(config)

    def make_trainer(**options):
        scaling = ray.train.ScalingConfig(num_workers=2)
        config = {"folder": tmp_path}
        return TorchTrainer(
            work_by_name, train_loop_config=config, scaling_config=scaling, **options
        )

    def drive(config):
        from ray.tune.integration.ray_train import TuneReportCallback

        retry, relay = ray.train.FailureConfig(max_failures=1), [TuneReportCallback()]
        run = ray.train.RunConfig("run", str(tmp_path), failure_config=retry, callbacks=relay)
        make_trainer(run_config=run).fit()

    if HAS_ASYNC_UPLOAD:
        grid, results = sweep(drive, {}, tmp_path)
    else:  # In the first Ray Train, the trainer itself is the trial.
        grid, results = sweep(make_trainer(), {}, tmp_path, failure_config=tune.FailureConfig(1))
    assert not grid.errors
    reports = [(each["at"], each["rank"], each["only_first"]) for each in results if "at" in each]
    assert reports == [(epoch, 0, 1) for epoch in range(4)]
    for rank in 0, 1:
        assert torch.load(tmp_path / f"events{rank}")[:2] == [("end", 1), ("start", 2)]
    assert_identical(torch.load(tmp_path / "weights"), torch.load(tmp_path / "undisturbed"))
    shards = [sorted(os.listdir(path.parent)) for path in tmp_path.rglob("checkpoint/0.pt")]
    assert shards == [["0.pt", "1.pt"]]  # The first fit ran twice, and reported once.
    assert not list(cluster.glob("tunecb*"))


@pytest.mark.skipif(not HAS_ASYNC_UPLOAD, reason="This Ray uploads only in the foreground.")
def test_a_worker_trains_on_during_an_upload_but_queues_no_more_than_two(temp):
    folders, waiting = [], []

    def report(metrics, checkpoint, checkpoint_upload_mode, delete_local_checkpoint_after_upload):
        assert checkpoint_upload_mode is ray.train.CheckpointUploadMode.ASYNC
        assert delete_local_checkpoint_after_upload
        folders.append(Path(checkpoint.path))
        waiting.append(len(list(temp.glob("tunecb*"))))

    def upload_the_oldest(seconds):
        oldest = next(folder for folder in folders if folder.exists())
        (oldest / "checkpoint").unlink()
        oldest.rmdir()

    with (
        mock.patch("ray.train._internal.session._session", SimpleNamespace(world_rank=0)),
        mock.patch.multiple(ray.train, report=report, get_checkpoint=lambda: None),
        mock.patch("tunecb._ray.time", SimpleNamespace(sleep=upload_the_oldest)),
    ):
        fit(Report(), max_epochs=4)
    assert waiting == [1, 2, 2, 2]
