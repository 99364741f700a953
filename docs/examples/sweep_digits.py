"""What the sweep examples share: a classifier of scikit-learn's digits, and a Ray on loopback."""

import contextlib
import os
import signal
import site
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

# Left alone, Ray finds its own address by way of a public one. It reads this on import.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
if "ray" in sys.modules and not sys.modules["ray"].is_initialized():
    raise ImportError("Import sweep_digits before ray.")

import lightning
import ray
import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, lr, weight_decay=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)
        )

    def training_step(self, batch):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.network(pixels), labels)

    def validation_step(self, batch):
        pixels, labels = batch
        scores = self.network(pixels)
        self.log("val_loss", nn.functional.cross_entropy(scores, labels))
        self.log("accuracy", (scores.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **self.hparams)


class Kill(lightning.Callback):
    """Kills the process in the middle of its fourth epoch, unless the run has been resumed."""

    def on_train_batch_start(self, trainer, pl_module, batch, index):
        if (trainer.current_epoch, index) == (3, 7) and trainer.ckpt_path is None:
            os.kill(os.getpid(), signal.SIGKILL)


class Witness(tune.Callback):
    """Notes each learning rate's losses, and the process that each came from."""

    def __init__(self):
        self.losses, self.processes = defaultdict(list), defaultdict(list)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.losses[trial.config["lr"]].append(result["val_loss"])
        self.processes[trial.config["lr"]].append(result["pid"])

    def story(self, rate):
        pids = self.processes[rate]
        before = pids.count(pids[0])
        if before == len(pids):
            return f"ran to epoch {before}"
        return f"SIGKILL after epoch {before}, resumed, ran to epoch {len(pids)}"


def loaders():
    """Return the training and validation loaders."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    training = DataLoader(TensorDataset(pixels[:1500], labels[:1500]), 100, shuffle=True)
    return training, DataLoader(TensorDataset(pixels[1500:], labels[1500:]), 300)


def quiet_trainer(**options):
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


@contextlib.contextmanager
def local_ray():
    """Run a Ray with two CPUs that contacts no other machine. On a cluster, call `ray.init()`."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks three metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        os.environ |= {
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        memory = {"object_store_memory": 100 * 2**20}
        ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False, **memory)
        try:
            yield
        finally:
            ray.shutdown()


def storage_argument():
    """Return the storage path from the command line: a URL, or a folder."""
    if len(sys.argv) != 2:
        sys.exit(f"Usage: python {Path(sys.argv[0]).name} STORAGE")
    return sys.argv[1] if "://" in sys.argv[1] else os.path.abspath(sys.argv[1])
