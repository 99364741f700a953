"""Pickles name only public paths and plain data, and copies behave as their originals."""

import copy
import inspect
import io
import pickle
import typing

import lightning.pytorch as pl
import pytest
import torch
from torch.optim import lr_scheduler

import schedcb
import schedcb.lightning
from schedcb import ExponentialLR, OneCycleLR, ReduceLROnPlateau
from schedcb.lightning import ScheduleCallback
from testkit.stored import private_names_in

PUBLIC = {name: module for module in (schedcb, schedcb.lightning) for name in module.__all__}
NOT_IN_TORCH = {
    "InverseSqrt": lambda: schedcb.InverseSqrt(warmup=2),
    "Schedule": lambda: schedcb.Schedule(lr_scheduler.CosineAnnealingLR, interval="step"),
    "WarmupStableDecay": lambda: schedcb.WarmupStableDecay("50%", param=("betas", 0)),
}


def repickled(value):
    pickled = pickle.dumps(value)
    assert not private_names_in(pickled)
    return pickle.loads(pickled)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_class_or_function_pickles_under_its_public_name(name):
    value = getattr(PUBLIC[name], name)
    assert value.__module__ == PUBLIC[name].__name__
    assert repickled(value) is value
    if inspect.isclass(value):  # Command-line parsers such as LightningCLI's read these.
        typing.get_type_hints(value)
        assert "def __init__" in inspect.getsource(value.__init__)


@pytest.mark.parametrize(
    "name", sorted(PUBLIC.keys() - {"ScheduleCallback", "from_config", "plot", "simulate"})
)
def test_a_schedule_pickles_before_during_and_after_a_run(name, cases, rig):
    unused = NOT_IN_TORCH[name]() if name in NOT_IN_TORCH else cases[name].ours(warmup=6)
    first, second, schedule = rig(), rig(), repickled(unused)
    first.loop(first.attach(schedule), stop=4)
    twin = repickled(repickled(schedule))
    assert twin.state_dict() == schedule.state_dict()
    assert second.loop(second.attach(twin), 4).used == first.loop(schedule, 4).used[4:]
    schedule.detach()
    assert repickled(schedule).state_dict() == schedule.state_dict()


def test_a_schedule_pickles_after_a_poutyne_fit_without_the_model(rig):
    rig().fit_poutyne(schedule := OneCycleLR(1.0))
    assert schedule.model is not None
    for twin in repickled(schedule), copy.copy(schedule), copy.deepcopy(schedule):
        assert (twin.model, twin.params) == (None, schedule.params)
        assert twin.state_dict() == schedule.state_dict()


def test_a_shallow_copy_stays_attached_and_a_deep_one_does_not(rig):
    run = rig()
    schedule = run.attach(ExponentialLR(0.5))
    shallow, deep = copy.copy(schedule), copy.deepcopy(schedule)
    assert (shallow.scheduler, deep.scheduler) == (schedule.scheduler, None)
    shallow.end_epoch()
    assert run.values()[0]["lr"] == 0.05


class WithSetstate(ExponentialLR):
    def __setstate__(self, state):
        vars(self).update(state, is_copy=True)


class WithBoth(WithSetstate):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("kind", [WithSetstate, WithBoth])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_subclass_may_define_its_own_pickling(kind, clone, rig):
    run = rig()
    run.loop(schedule := run.attach(kind(0.5)), stop=4)
    twin = clone(schedule)
    assert twin.is_copy
    assert twin.state_dict() == schedule.state_dict()


def test_weights_only_loads_a_schedule_once_its_class_is_allowed(rig):
    run = rig()
    run.loop(schedule := run.attach(OneCycleLR(1.0)), stop=4)
    torch.save(schedule, file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match=r"schedcb\.OneCycleLR"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with torch.serialization.safe_globals([OneCycleLR]):
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert twin.state_dict() == schedule.state_dict()


@pytest.mark.parametrize("clone", [repickled, copy.copy, copy.deepcopy])
def test_a_copied_callback_saves_the_same_checkpoint_at_any_time(clone, rig, tmp_path):
    callback, pending = clone(ScheduleCallback(ReduceLROnPlateau(patience=0))), []

    def saved_by(callback, trainer):
        checkpoint = {"callbacks": {callback.state_key: callback.state_dict()}}
        callback.on_save_checkpoint(trainer, None, checkpoint)
        return checkpoint["callbacks"][callback.state_key]

    def compare(trainer, *args):
        callback.log = callback.log_dict = None  # Lightning's methods would pull in the module.
        assert saved_by(clone(callback), trainer) == (state := saved_by(callback, trainer))
        pending.append(state["measurements"]["debt"] is not None)

    checker = pl.callbacks.LambdaCallback(on_train_batch_end=compare)
    compare(rig().fit_lightning(tmp_path, callback, checker, max_epochs=2).trainer)
    assert pending == [False, False, True] * 2 + [False]
