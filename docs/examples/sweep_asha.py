"""Search for a learning rate with ASHA, which stops the weak trials early. The best is killed once.

Usage: python sweep_asha.py STORAGE
"""

import lightning
import sweep_digits
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from tunecb import TuneReportCheckpointCallback

EPOCHS = 8


def train(config):
    lightning.seed_everything(0, verbose=False)
    report = TuneReportCheckpointCallback(["val_loss", "accuracy"], stop_on_nan="val_loss")
    callbacks = [report, sweep_digits.Kill()]
    trainer = sweep_digits.quiet_trainer(max_epochs=EPOCHS, callbacks=callbacks)
    trainer.fit(sweep_digits.Classifier(config["lr"]), *sweep_digits.loaders())


def sweep(storage, witness):
    retry = tune.FailureConfig(max_failures=1)
    return tune.Tuner(
        train,
        # The last one ends in NaN, which ASHA by itself would let run to the end.
        param_space={"lr": tune.grid_search([1e-2, 1e-3, 1e-4, 1e-5, 1e30])},
        tune_config=tune.TuneConfig(
            metric="val_loss",
            mode="min",
            scheduler=ASHAScheduler(max_t=EPOCHS, grace_period=2, reduction_factor=2),
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=storage, failure_config=retry, callbacks=[witness], verbose=0
        ),
    ).fit()


def main():
    storage, witness = sweep_digits.storage_argument(), sweep_digits.Witness()
    with sweep_digits.local_ray():
        results = sweep(storage, witness)
    for rate, losses in witness.losses.items():
        print(f"lr {rate:g}: {witness.story(rate)}; val_loss {losses[-1]:.3f}")
    best = results.get_best_result()
    with best.checkpoint.as_directory() as folder:
        model = sweep_digits.Classifier.load_from_checkpoint(f"{folder}/checkpoint")
    print(f"best: lr {model.hparams.lr:g}, held-out accuracy {best.metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
