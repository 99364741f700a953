"""Ray and `ddp_spawn` pickle the callbacks. The pickles name only public paths and plain data."""

import copy
import io
import pickle

import pytest

pytest.importorskip("ray")

import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from packages.tunecb.tests.small_runs import fit, trainer_with
from ray import cloudpickle

import tunecb
from testkit.stored import private_names_in
from tunecb import TuneReportCheckpointCallback as Report

pytestmark = pytest.mark.filterwarnings("ignore:TuneReportCallback is deprecated")


class Model(BoringModel):
    """Can be pickled. That is needed after a fit, when a callback holds the model's `log`."""

    def validation_step(self, batch):
        self.log("at", float(self.current_epoch))


class WithOwnSetstate(Report):
    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps], ids=["pickle", "ray"])
@pytest.mark.parametrize("name", tunecb.__all__)
def test_a_class_and_a_fresh_callback_name_nothing_private(name, dumps):
    cls = getattr(tunecb, name)
    assert not private_names_in(dumps([cls, cls()]))
    assert pickle.loads(dumps(cls)) is cls


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps], ids=["pickle", "ray"])
@pytest.mark.parametrize("cls", [Report, tunecb.TuneReportCallback])
def test_after_a_fit_a_callback_names_nothing_private_and_works_again(cls, dumps, trial):
    with trial.attempt():
        trainer_with(callback := cls({"epoch": "at"}), limit_train_batches=1).fit(Model())
        assert not private_names_in(dumps(callback))
    assert not private_names_in(pickled := dumps(callback))
    trial.checkpoint = None
    with trial.attempt():
        fit(pickle.loads(pickled))
    assert trial.reports == [{"epoch": epoch} for epoch in range(3)] * 2


@pytest.mark.parametrize("cls", [Report, WithOwnSetstate])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_its_settings(duplicate, cls, trial):
    callback = duplicate(duplicate(cls({"epoch": "at"}, checkpoint_every=2)))
    with trial.attempt():
        fit(callback)
    assert trial.reports == [{"epoch": epoch} for epoch in range(3)]
    assert [folder is not None for folder in trial.folders] == [False, True, True]


@pytest.mark.parametrize("name", tunecb.__all__)
def test_allowing_the_public_class_is_enough_for_weights_only(name):
    cls = getattr(tunecb, name)
    torch.save(cls(on="fit_end"), file := io.BytesIO())
    with torch.serialization.safe_globals([cls]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded.__reduce_ex__(2) == cls(on="fit_end").__reduce_ex__(2)
