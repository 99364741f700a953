"""Run a sweep twice, SIGKILL one trial of the second, and show that both end with the same bits.

Usage: python sweep_killed.py STORAGE

STORAGE is a folder, or a URL such as s3://bucket/sweeps with its keys in the environment.
"""

import sys

import lightning
import sweep_digits
from ray import tune

import ckptio
import schedcb
from ckptio.lightning import CheckpointIO, ExactResume
from schedcb.lightning import ScheduleCallback
from testkit.compare import differences
from tunecb import TuneReportCheckpointCallback

EPOCHS, RATES = 6, [3e-3, 2e-2]


def train(config):
    lightning.seed_everything(0, verbose=False)
    callbacks = [
        TuneReportCheckpointCallback(["val_loss", "accuracy"]),
        ScheduleCallback(schedcb.CosineAnnealingLR(interval="step", warmup=10)),
        ExactResume(),
    ]
    if config["lr"] == config["victim"]:
        callbacks.append(sweep_digits.Kill())
    plugins = [CheckpointIO(durable=False)]  # Ray copies each file to the storage anyway.
    trainer = sweep_digits.quiet_trainer(max_epochs=EPOCHS, callbacks=callbacks, plugins=plugins)
    trainer.fit(sweep_digits.Classifier(config["lr"]), *sweep_digits.loaders())


def sweep(storage, victim):
    """Return, for each rate, the losses and the state in the last checkpoint."""
    witness, retry = sweep_digits.Witness(), tune.FailureConfig(max_failures=1)
    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search(RATES), "victim": victim},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=storage, failure_config=retry, callbacks=[witness], verbose=0
        ),
    ).fit()
    if results.errors:
        raise results.errors[0]
    outcome = {}
    for result in sorted(results, key=lambda result: result.config["lr"]):
        rate = result.config["lr"]
        accuracy = result.metrics["accuracy"]
        print(f"  lr {rate:g}: {witness.story(rate)}; held-out accuracy {accuracy:.1%}")
        with result.checkpoint.as_directory() as folder:
            state = ckptio.load(f"{folder}/checkpoint")
        outcome[rate] = witness.losses[rate], state["state_dict"], state["optimizer_states"]
    return outcome


def main():
    storage = sweep_digits.storage_argument()
    with sweep_digits.local_ray():
        print("An undisturbed sweep:")
        calm = sweep(storage, victim=None)
        print("The same sweep, with one trial killed:")
        killed = sweep(storage, victim=RATES[-1])
    if found := differences(killed, calm):
        sys.exit("\n".join(["The sweeps differ:", *found]))
    print("Both sweeps have the same losses, weights and optimizer states, bit for bit.")


if __name__ == "__main__":
    main()
