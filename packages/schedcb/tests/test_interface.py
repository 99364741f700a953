"""The classes: their arguments, their errors, and how they behave as Python objects."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import transformers
from torch.optim import lr_scheduler

import schedcb
from schedcb import (
    ChainedScheduler,
    CosineAnnealingLR,
    CyclicLR,
    ExponentialLR,
    LinearLR,
    OneCycleLR,
    ReduceLROnPlateau,
    Schedule,
    SequentialLR,
    StepLR,
    WarmupStableDecay,
)
from testkit.kill import run_python

IN_TORCH = {
    name: value
    for name, value in vars(lr_scheduler).items()
    if inspect.isclass(value) and issubclass(value, lr_scheduler.LRScheduler)
    if not name.endswith("LRScheduler") and not name.startswith("_")
}


def test_each_scheduler_of_torch_has_a_class_and_a_case(cases):
    assert set(IN_TORCH) <= set(schedcb.__all__)
    assert set(IN_TORCH) == set(cases)


@pytest.mark.parametrize("name", IN_TORCH)
def test_the_arguments_are_torchs(name):
    theirs = inspect.signature(IN_TORCH[name].__init__).parameters.values()
    theirs = [each for each in theirs if each.name not in ("self", "optimizer", "verbose")]
    ours = inspect.signature(getattr(schedcb, name)).parameters.values()
    ours = [each for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert [each.name for each in ours] == [each.name for each in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert own.default == other.default or own.name == "T_max"


def test_an_optimizer_is_refused_wherever_it_stands(case, rig):
    kind, optimizer = getattr(schedcb, case.name), rig().optimizer
    for call in partial(kind, optimizer), partial(kind, optimizer=optimizer):
        with pytest.raises(ValueError, match="takes no optimizer: remove it"):
            call(**case.arguments)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: StepLR(3, gama=0.5), TypeError, "StepLR has no argument 'gama'.*'gamma'"),
        (lambda: StepLR(3, warm_up=5), TypeError, "Did you mean 'warmup'"),
        (lambda: StepLR(3, monitor="loss"), TypeError, "no argument 'monitor'"),
        (lambda: StepLR("3 days"), ValueError, "step_size='3 days' is not a length"),
        (lambda: StepLR(0), ValueError, "step_size must be at least 1"),
        (lambda: StepLR(None), TypeError, "step_size must be a whole number"),
        (lambda: CosineAnnealingLR("0%"), ValueError, "T_max must be at least 1"),
        (lambda: StepLR(3, interval="batch"), ValueError, "'step', 'epoch'"),
        (lambda: StepLR(3, on_change="ignore"), ValueError, "'warn', 'error', 'adopt'"),
        (lambda: StepLR(3, warmup=0.1), ValueError, "such as '10%'"),
        (lambda: StepLR(3, warmup=-1), ValueError, "at least 0"),
        (lambda: StepLR(3, warmup=True), TypeError, "whole number"),
        (lambda: StepLR(3, total_steps=0), ValueError, "at least 1"),
        (lambda: StepLR(3, param=0), TypeError, "key of the param groups"),
        (lambda: OneCycleLR(0.1, anneal_strategy="cosine"), ValueError, "anneal_strategy"),
        (lambda: CyclicLR(0.1, 1, scale_mode="cycles"), ValueError, "scale_mode"),
        (lambda: ReduceLROnPlateau("val_loss"), ValueError, "val_loss"),
        (lambda: ReduceLROnPlateau(patience="3ep"), TypeError, "patience must be a number"),
        (lambda: ReduceLROnPlateau(interval="step"), ValueError, "Remove interval"),
        (lambda: ReduceLROnPlateau(monitor=None), TypeError, "name of a metric"),
        (lambda: WarmupStableDecay(shape="cos"), ValueError, "'cosine'"),
        (lambda: WarmupStableDecay(final_factor=2), ValueError, "from 0 to 1"),
        (lambda: Schedule(3, interval="step"), TypeError, "takes a function"),
        (lambda: SequentialLR([StepLR(1)], [3]), ValueError, "need 0 milestones"),
        (lambda: ChainedScheduler([]), ValueError, "at least one"),
        (lambda: ChainedScheduler([lr_scheduler.StepLR]), TypeError, "schedules from schedcb"),
        (lambda: ChainedScheduler([ReduceLROnPlateau()]), ValueError, "monitors a metric"),
        (lambda: ChainedScheduler([StepLR(1, warmup=2)]), ValueError, "has warmup="),
        (lambda: ChainedScheduler([StepLR(1, total_steps=2)]), ValueError, "has total_steps="),
        (lambda: ChainedScheduler([StepLR(1), OneCycleLR(1)]), ValueError, "Give interval="),
    ],
)
def test_a_bad_argument_fails_at_construction(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_default_intervals(case):
    assert case.ours().interval == ("step" if "Cycl" in case.name else "epoch")


def test_a_whole_takes_the_interval_that_a_member_asks_for():
    assert ChainedScheduler([LinearLR(), ExponentialLR(0.9, interval="step")]).interval == "step"


def test_plateau_takes_positional_arguments_and_names_the_metrics_it_finds(rig):
    run = rig()
    schedule = run.attach(ReduceLROnPlateau("max", 0.5, 0, monitor="accuracy"))
    before = schedule.state_dict()
    with pytest.raises(KeyError, match=r"'accuracy'.*\['acc', 'loss'\]"):
        schedule.end_epoch({"loss": 1, "acc": 1})
    with pytest.raises(TypeError, match="by name"):
        schedule.end_epoch(0.3)
    assert schedule.state_dict() == before
    for accuracy in 0.9, 0.8:
        schedule.end_epoch({"accuracy": torch.tensor(accuracy, requires_grad=True)})
    assert run.values()[0]["lr"] == 0.05


class Halving(ExponentialLR):
    def __init__(self, **options):
        super().__init__(0.5, **options)
        self.ended = 0

    def end_epoch(self, metrics=None):
        super().end_epoch(metrics)
        self.ended += 1


def test_a_subclass_works_under_poutyne_and_pickles_afterwards(rig):
    schedule = Halving()
    assert rig().fit_poutyne(schedule).column()[::3] == [0.1, 0.05, 0.025, 0.0125]
    assert pickle.loads(pickle.dumps(schedule)).ended == 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_where_it_was_made(clone, rig):
    members = [LinearLR(total_iters=2), OneCycleLR(0.3)]
    schedule = clone(SequentialLR(members, [2], interval="step", warmup=6))
    first, second = rig(), rig()
    first.loop(first.attach(schedule), stop=4)
    second.loop(second.attach(clone(schedule)), 4)
    assert second.used == first.loop(schedule, 4).used[4:]


def test_the_repr_shows_the_arguments():
    expected = "StepLR(step_size='2ep', gamma=0.1, last_epoch=-1, interval='step')"
    assert repr(StepLR("2ep", interval="step")) == expected


def test_a_factory_from_transformers(rig):
    def factory(optimizer, length):
        return transformers.get_cosine_schedule_with_warmup(optimizer, 3, length)

    ours, oracle = rig(), rig()
    ours.loop(ours.attach(Schedule(factory, interval="step")))
    assert ours.used == oracle.run_bare(factory(oracle.optimizer, 12), "step").used


@pytest.mark.parametrize(
    "factory",
    [
        lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, 1, length),
        lambda optimizer, length: lr_scheduler.CosineAnnealingLR(optimizer, length),
        lambda optimizer, length: transformers.get_linear_schedule_with_warmup(
            optimizer, 9, length
        ),
    ],
)
def test_a_factory_that_needs_an_unknown_length_fails_at_once(factory, rig):
    optimizer = rig().optimizer
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match="factory needs the run's total number of steps"):
        Schedule(factory, interval="step").attach(optimizer)
    assert optimizer.state_dict() == before


def test_a_factory_may_ignore_the_length_and_must_return_a_scheduler(rig):
    schedule = Schedule(lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1), interval="step")
    assert schedule.scheduler is None
    assert isinstance(schedule.attach(rig().optimizer).scheduler, lr_scheduler.StepLR)
    with pytest.raises(TypeError, match="returned NoneType"):
        Schedule(lambda optimizer, length: None, interval="step").attach(rig().optimizer)


def test_attaching_and_detaching(rig):
    first, second, schedule = rig(), rig(), ExponentialLR(0.5, interval="step")
    with pytest.raises(RuntimeError, match="attach"):
        schedule.end_epoch()
    with pytest.raises(TypeError, match="not Linear"):
        schedule.attach(first.network)
    first.attach(first.attach(schedule))  # The second call adds no second hook.
    first.loop(schedule, stop=1)
    with pytest.raises(RuntimeError, match="another optimizer"):
        second.attach(schedule)
    schedule.detach()
    first.optimizer.step()
    assert first.loop(first.attach(schedule), stop=2).column() == [0.1, 0.05, 0.05, 0.025]
    schedule.detach()
    assert second.loop(second.attach(schedule), stop=2).column() == [0.1, 0.05]


@pytest.mark.slow
def test_the_core_imports_no_framework_and_each_extra_is_named():
    script = """
import sys, schedcb
absent = "lightning", "pytorch_lightning", "matplotlib", "poutyne"
assert not sys.modules.keys() & absent
sys.modules.update(dict.fromkeys(absent))
for code in "import schedcb.lightning", "schedcb.plot(schedcb.StepLR(1), initial=1, epochs=1)":
    try:
        exec(code)
    except ImportError as error:
        print(error)
"""
    output = run_python("-c", script)
    assert "`lightning` extra" in output
    assert "`plot` extra" in output
