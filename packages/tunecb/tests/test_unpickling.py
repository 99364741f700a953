"""A trial's checkpoint may hold the classes of the live hyperparameters, and no others."""

import argparse
import collections
import dataclasses
import enum
import fractions
import functools
import pathlib
import pickle

import pytest

pytest.importorskip("ray")

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict
from packages.tunecb.tests.small_runs import loader, make_module, trainer_with

from tunecb import TuneReportCheckpointCallback as Report


@dataclasses.dataclass
class Settings:
    class Mode(enum.Enum):
        """A pickle reaches a nested class through `getattr`."""

        FAST = 1

    mode: Mode = Mode.FAST


class Reaching:
    """Its pickle uses `getattr`, as a nested class's does, but for a method."""

    def __reduce__(self):
        return getattr, (Settings, "__init__")


def train(hyperparameters, **options):
    module = make_module()
    module.hparams.update(extra=hyperparameters)
    trainer_with(Report("at")).fit(module, loader(), loader(), **options)


def usual_values():
    return [
        argparse.Namespace(folder=pathlib.Path("data"), tags={"a"}),
        Settings(),
        np.arange(3.0),
        AttributeDict(width=3),
        collections.defaultdict(list, a=[1]),
        functools.partial(torch.optim.Adam, lr=0.1),
        torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.GELU()),
        torch.nn.functional.gelu,
        torch.relu,
        np.sqrt,
        torch.float16,
    ]


def omegaconf_values():
    return pytest.importorskip("omegaconf").OmegaConf.create({"a": [1, {"b": "${..0}"}]})


@pytest.mark.compat
@pytest.mark.parametrize("make", [usual_values, omegaconf_values])
def test_hyperparameters_of_any_class_resume_and_stay_allowed_no_longer(make, trial):
    with torch.serialization.safe_globals([argparse.Namespace]):
        allowed = set(torch.serialization.get_safe_globals())
        for stop_after in 1, None:
            with trial.attempt(stop_after=stop_after):
                train(make())
        assert set(torch.serialization.get_safe_globals()) == allowed
    assert [report["at"] for report in trial.reports] == [0, 1, 2]


@pytest.mark.parametrize(
    "stranger", [fractions.Fraction(1, 2), Reaching()], ids=["class", "method"]
)
def test_anything_else_is_refused_with_the_way_out(stranger, trial):
    with trial.attempt(stop_after=1):
        train([Settings(), stranger])
    with trial.attempt(), pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        train([Settings()])
    with trial.attempt():
        train([Settings()], weights_only=False)
    assert [report["at"] for report in trial.reports] == [0, 1, 2]


def test_weights_only_true_allows_nothing_more(trial):
    with trial.attempt(stop_after=1):
        train(Settings())
    with trial.attempt(), pytest.raises(pickle.UnpicklingError):
        train(Settings(), weights_only=True)
