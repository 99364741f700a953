"""After an exploit, a buffer follows the config if that sets it, and else keeps its saved value."""

import pytest

pytest.importorskip("ray")

import lightning.pytorch as pl
import numpy as np
import torch
from packages.tunecb.tests.small_runs import fit, make_module
from ray.train._internal.session import get_session

from testkit.compare import assert_identical
from tunecb import TuneReportCheckpointCallback as Report

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tunecb")
BUFFERS = {
    "direct": lambda weight: torch.tensor([weight]),
    "derived": lambda weight: torch.tensor([0.5, 0.1, 0.9]) ** weight,
    "random": lambda weight: torch.randn(2),
    "scaled": lambda weight: torch.randn(2) * weight,
    "unseedable": lambda weight: torch.tensor(np.random.default_rng().random(2)),
}


class Model(pl.LightningModule):
    def __init__(self, weight, kinds):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)
        self.register_buffer("count", torch.tensor(weight))
        for kind in kinds:
            self.register_buffer(kind, BUFFERS[kind](weight))

    def training_step(self, batch):
        self.count += 1
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("at", 0.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def opaque(weight, kinds, **methods):
    """A module that saves no hyperparameters, and can't be built from them."""
    module = make_module(**methods)
    for kind in kinds:
        module.register_buffer(kind, BUFFERS[kind](weight))
    return module


def attempts(trial, make, kinds, weights, seeds, ids="abc"):
    """Run an epoch with each weight, by default as a new trial that clones the one before."""
    modules = []
    for weight, seed, trial_id in zip(weights, seeds, ids, strict=False):
        torch.manual_seed(seed)
        modules.append(make(weight, kinds))
        with trial.attempt(stop_after=1):
            get_session().trial_id = trial_id
            fit(Report(), module=modules[-1])
    return modules


def test_without_a_fixed_seed_the_config_sets_its_buffers_and_a_random_one_stays(trial):
    kinds = ["direct", "derived", "random"]
    first, *clones = attempts(trial, Model, kinds, [2.0, 4.0, 3.0], [0, 1, 1])
    for clone, weight, count in zip(clones, [4.0, 3.0], [8, 11], strict=True):
        assert_identical(clone.direct, BUFFERS["direct"](weight))
        assert_identical(clone.derived, BUFFERS["derived"](weight))
        assert_identical(clone.random, first.random)
        assert clone.count == count


@pytest.mark.parametrize("make", [Model, opaque])
def test_with_a_fixed_seed_each_buffer_is_as_the_new_config_builds_it(make, trial):
    kinds = ["direct", "derived", "random", "scaled"]
    _, clone = attempts(trial, make, kinds, [2.0, 4.0], [0, 0])
    torch.manual_seed(0)
    expected = make(4.0, kinds)
    for kind in kinds:
        assert_identical(clone.get_buffer(kind), expected.get_buffer(kind))


def test_a_retry_keeps_every_buffer(trial):
    first, retry = attempts(trial, opaque, list(BUFFERS), [2.0, 2.0], [0, 1], ids="aa")
    assert_identical(dict(retry.named_buffers()), dict(first.named_buffers()))


@pytest.mark.parametrize(
    ("make", "kind", "seed"),
    [(Model, "scaled", 1), (Model, "unseedable", 0), (opaque, "random", 1)],
)
def test_a_buffer_that_the_facts_do_not_decide_is_refused(make, kind, seed, trial):
    with pytest.raises(RuntimeError, match=f"buffer {kind} was built.*fixed seed"):
        attempts(trial, make, [kind], [2.0, 4.0], [0, seed])
    assert len(trial.reports) == 1


def test_a_buffer_that_the_module_sets_again_is_left_to_it(trial):
    def make(weight, kinds):
        return opaque(weight, kinds, on_fit_start=lambda module: module.direct.fill_(-weight))

    _, clone = attempts(trial, make, ["direct"], [2.0, 4.0], [0, 1])
    assert clone.direct == -4
