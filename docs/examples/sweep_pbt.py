"""Population based training: weak trials clone strong ones, and go on with changed settings.

Usage: python sweep_pbt.py STORAGE
"""

import math
import sys

import lightning
import sweep_digits
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from tunecb import TuneReportCheckpointCallback

EPOCHS, FLOOR = 8, 1e-5


class Annealed(sweep_digits.Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS, FLOOR)]

    def on_train_epoch_start(self):
        group = self.optimizers().param_groups[0]
        used = {"at": self.current_epoch, "lr": group["lr"], "decay": group["weight_decay"]}
        self.trainer.callback_metrics.update(used)


def train(config):
    lightning.seed_everything(0, verbose=False)
    trainer = sweep_digits.quiet_trainer(
        max_epochs=EPOCHS, callbacks=[TuneReportCheckpointCallback()]
    )
    trainer.fit(Annealed(**config), *sweep_digits.loaders())


class Audit(tune.Callback):
    """Compares the values that each epoch ran with to those that its config asks for."""

    def __init__(self):
        self.configs, self.exploits, self.wrong = {}, 0, 0

    def on_trial_result(self, iteration, trials, trial, result, **info):
        config = result["config"]
        cosine = (1 + math.cos(math.pi * result["at"] / EPOCHS)) / 2
        is_right = math.isclose(result["lr"], FLOOR + (config["lr"] - FLOOR) * cosine)
        self.wrong += not (is_right and result["decay"] == config["weight_decay"])
        if self.configs.setdefault(trial, config) != config:
            self.configs[trial] = config
            self.exploits += 1
            print(
                f"exploit before epoch {result['at']}: config lr {config['lr']:.5f}, weight decay "
                f"{config['weight_decay']:.4f}; annealed lr {result['lr']:.5f}, "
                f"weight decay {result['decay']:.4f}"
            )


def sweep(storage, audit):
    mutations = {"lr": tune.loguniform(5e-3, 2e-2), "weight_decay": tune.loguniform(1e-3, 1e-1)}
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations=mutations
    )
    return tune.Tuner(
        tune.with_resources(train, {"cpu": 2}),  # So the trials take turns in one process.
        param_space={"lr": tune.grid_search([1e-2, 1e-3, 1e-4, 1e-5]), "weight_decay": 0.01},
        tune_config=tune.TuneConfig(
            metric="val_loss", mode="min", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=storage, callbacks=[audit], verbose=0),
    ).fit()


def main():
    storage, audit = sweep_digits.storage_argument(), Audit()
    with sweep_digits.local_ray():
        results = sweep(storage, audit)
    print(f"held-out accuracy {results.get_best_result().metrics['accuracy']:.1%}")
    if audit.wrong or results.errors:
        sys.exit(f"{audit.wrong} epochs did not follow their config; {results.num_errors} errors.")
    print(f"After {audit.exploits} exploits, every epoch ran with its config's values.")


if __name__ == "__main__":
    main()
