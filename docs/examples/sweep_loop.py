"""Sweep a plain loop on Ray Tune, kill one trial, and load the winner.

Usage: python sweep_loop.py STORAGE
"""

import os
import signal
import tempfile

import sweep_digits
import torch
from ray import tune

import ckptio
import schedcb

EPOCHS = 6


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


@torch.no_grad()
def evaluate(model):
    pixels, labels = next(iter(sweep_digits.loaders()[1]))
    scores = model(pixels)
    loss = torch.nn.functional.cross_entropy(scores, labels)
    return {"val_loss": loss.item(), "accuracy": (scores.argmax(1) == labels).float().mean().item()}


def train(config):
    torch.manual_seed(0)
    model, loader = make_model(), ckptio.ResumableLoader(sweep_digits.loaders()[0])
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    schedule = schedcb.CosineAnnealingLR(interval="step")
    schedule.attach(optimizer, epochs=EPOCHS, steps_per_epoch=len(loader))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder, ckptio.CheckpointManager(folder) as manager:
            manager.restore(state)

    while loader.epoch < EPOCHS:
        if config["is_killed"] and loader.epoch == 3 and not checkpoint:
            os.kill(os.getpid(), signal.SIGKILL)
        for pixels, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(pixels), labels).backward()
            optimizer.step()
        schedule.end_epoch()
        metrics = evaluate(model)
        with tempfile.TemporaryDirectory() as folder:
            with ckptio.CheckpointManager(folder) as manager:  # Leaving it waits for the write.
                manager.save(loader.epoch, state)
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def main():
    trials = [{"lr": 1e-3, "is_killed": False}]
    trials += [{"lr": 2e-2, "is_killed": is_killed} for is_killed in (False, True)]
    retry = tune.FailureConfig(max_failures=1)
    settings = tune.RunConfig(storage_path=sweep_digits.storage_argument(), failure_config=retry)
    with sweep_digits.local_ray():
        results = tune.Tuner(
            lambda config: train(config["trial"]),
            param_space={"trial": tune.grid_search(trials)},
            tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
            run_config=settings,
        ).fit()
    for result in results:
        print(f"{result.config['trial']} ends with {result.metrics['val_loss']!r}")

    best, model = results.get_best_result("val_loss", "min"), make_model()
    with best.checkpoint.as_directory() as folder:
        ckptio.CheckpointManager(folder).restore({"model": model})
    print(f"The winner has held-out accuracy {evaluate(model)['accuracy']:.1%}")


if __name__ == "__main__":
    main()
