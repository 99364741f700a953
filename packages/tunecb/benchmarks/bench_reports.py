"""How long a report with a 100 MB checkpoint pauses training, beside Ray's callback.

Each race runs inside a real trial or worker, on a Ray that stays on loopback. Files go to /tmp.
"""

import os
from functools import partial

import lightning.pytorch as pl
import ray.train
import torch
from ray import tune
from ray.train.lightning import RayTrainReportCallback
from ray.train.torch import TorchTrainer
from ray.tune.integration import pytorch_lightning as rays

import tunecb
from ckptio.lightning import CheckpointIO
from testkit.bench import Report, race, race_after_gaps
from testkit.cluster import local_ray
from testkit.trainers import make_trainer

RAY, OURS, WITH_CKPTIO = "Ray's callback", "tunecb", "tunecb, CheckpointIO()"


class Model(pl.LightningModule):
    """With AdamW's two moments, its checkpoint has 100 MB."""

    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(*(torch.nn.Linear(1020, 1020) for _ in range(8)))

    def training_step(self, batch):
        self.log("loss", loss := self.network(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Racing(pl.Callback):
    """Races the contenders at the end of the first batch, where each has a live Trainer."""

    def __init__(self, theirs, settle):
        self.ours = tunecb.TuneReportCheckpointCallback(on="train_batch_end")
        self.theirs, self.settle = theirs, settle

    def on_train_batch_end(self, trainer, module, *rest):
        def report(hook, plugin):
            trainer.strategy.checkpoint_io = plugin
            hook(trainer, module)

        def before():
            self.settle()
            os.sync()

        plain, ours = trainer.strategy.checkpoint_io, self.ours.on_train_batch_end
        contenders = {
            RAY: partial(report, self.theirs, plain),
            OURS: partial(report, ours, plain),
            WITH_CKPTIO: partial(report, ours, CheckpointIO()),
        }
        real = race_after_gaps(contenders, before=before, rounds=3)
        self.times = (
            {name: list(each) for name, each in real.items()},
            race(contenders, before=before),
        )


def measure(theirs, settle=lambda: None):
    racing = Racing(theirs, settle)
    trainer = make_trainer(pl, "cpu", None, [racing, racing.ours], max_steps=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(1, 1020)))
    return racing.times


def in_trial(config):
    tune.report({"times": measure(rays.TuneReportCheckpointCallback().on_validation_end)})


def in_worker(config):
    # Waiting for the uploads before each run keeps one contender's work out of another's time.
    times = measure(
        RayTrainReportCallback().on_train_epoch_end, ray.train.get_all_reported_checkpoints
    )
    torch.save(times, config["path"])


def show(report, title, real, repeated):
    report.columns(title, real, repeated)
    return {name: wall for name, (wall, *_) in real.items()}


def main():
    report = Report()
    os.environ["TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S"] = "0"
    with local_ray(cpus=2, quiet=True) as folder:
        keep = tune.CheckpointConfig(num_to_keep=2)
        run = tune.RunConfig(storage_path=str(folder), checkpoint_config=keep, verbose=0)
        trial = tune.Tuner(in_trial, run_config=run).fit()[0].metrics["times"]
        keep = ray.train.CheckpointConfig(num_to_keep=2)
        run = ray.train.RunConfig(storage_path=str(folder), checkpoint_config=keep)
        TorchTrainer(in_worker, train_loop_config={"path": folder / "times"}, run_config=run).fit()
        worker = torch.load(folder / "times")
    trial = show(report, "A Tune trial: the pause for a report with 100 MB", *trial)
    report.at_least("alone, times faster than Ray", trial[RAY] / trial[OURS], 1)
    report.at_least("with ckptio, times faster than Ray", trial[RAY] / trial[WITH_CKPTIO], 1.5)
    worker = show(report, "A Ray Train worker: the same, beside RayTrainReportCallback", *worker)
    report.at_least("alone, times faster than Ray", worker[RAY] / worker[OURS], 1)


if __name__ == "__main__":
    main()
