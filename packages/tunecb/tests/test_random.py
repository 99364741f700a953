"""A paused trial draws what the unbroken one does. The oracle is plain Lightning, never stopped."""

import random

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import numpy as np
import torch
from packages.tunecb.tests.small_runs import DATA, make_module, trainer_with
from torch.utils.data import DataLoader, IterableDataset

from testkit.compare import assert_identical
from tunecb import TuneReportCheckpointCallback as Report


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[torch.randperm(len(DATA))])


LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 3, shuffle=True),
    "generator": lambda: DataLoader(DATA, 3, True, generator=torch.Generator().manual_seed(1)),
    "stream": lambda: DataLoader(Stream(), 3),
    "workers": lambda: DataLoader(DATA, 3, True, num_workers=1, persistent_workers=True),
}


def noisy_loss(module, batch):
    noise = torch.rand((), device=batch.device) + random.random() + np.random.rand()
    return (module.layer(batch) - noise).square().mean()


def train(kind, *callbacks, seed=0, ckpt_path=None, **options):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    module = make_module(
        loss=noisy_loss,
        train_dataloader=lambda module: LOADERS[kind](),
        val_dataloader=lambda module: LOADERS[kind](),
    )
    trainer = trainer_with(*callbacks, **options)
    try:
        trainer.fit(module, ckpt_path=ckpt_path)
    finally:  # Left to the garbage collector, each persistent worker takes five seconds to stop.
        for loader in trainer.train_dataloader, trainer.val_dataloaders:
            if getattr(loader, "_iterator", None):
                loader._iterator._shutdown_workers()
    return module.state_dict()


@pytest.mark.parametrize(
    ("kind", "on", "options"),
    [
        ("shuffled", "validation_end", {}),
        ("shuffled", "train_epoch_end", {"reload_dataloaders_every_n_epochs": 2}),
        ("shuffled", "train_batch_end", {"max_epochs": 2}),
        ("generator", "validation_end", {"val_check_interval": 2}),
        ("stream", "validation_end", {"val_check_interval": 2}),
        pytest.param("workers", "validation_end", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_trial_that_is_paused_at_each_report_ends_as_the_unbroken(
    kind, on, options, trial, device
):
    for _ in range(10):
        with trial.attempt(stop_after=1):
            weights = train(kind, Report(on=on), device=device, **options)
            break
    assert_identical(weights, train(kind, device=device, **options))


def test_trials_that_start_from_one_path_keep_their_own_seeds(trial):
    with trial.attempt(stop_after=1):
        train("shuffled", Report())
    draws = []
    note = pl.callbacks.LambdaCallback(on_train_end=lambda *_: draws.append(random.random()))
    for seed in 1, 2:
        trial.checkpoint = None
        with trial.attempt():
            train("shuffled", Report(), note, seed=seed, ckpt_path=trial.folders[0] / "checkpoint")
    assert draws[0] != draws[1]


def test_what_follows_a_finished_fit_draws_as_in_the_unbroken_trial(trial):
    draws = []
    for _ in range(2):
        with trial.attempt():
            train("shuffled", Report(on="train_epoch_end"), max_epochs=1)
        draws.append(torch.rand(3))
    assert_identical(*draws)
