"""Schedules in a real Poutyne `Model`, beside Poutyne's own."""

import pytest
import torch

from schedcb import (
    CosineAnnealingLR,
    ExponentialLR,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
    from_config,
    simulate,
)

poutyne = pytest.importorskip("poutyne")


def test_each_hook_that_poutyne_calls_is_there():
    hooks = [name for name in vars(poutyne.Callback) if name.startswith(("on_", "set_"))]
    assert [name for name in hooks if not hasattr(StepLR(1), name)] == []


@pytest.mark.parametrize(
    "name", ["StepLR", "LambdaLR", "MultiStepLR", "CyclicLR", "OneCycleLR", "ReduceLROnPlateau"]
)
def test_it_replaces_poutynes_own_and_opens_its_files(name, cases, rig, tmp_path):
    case = cases[name]
    theirs = getattr(poutyne, case.name)(**case.arguments)
    expected = rig().fit_poutyne(poutyne.LRSchedulerCheckpoint(theirs, f"{tmp_path}/{{epoch}}"))
    assert rig().fit_poutyne(case.ours(interval="epoch")).used == expected.used
    schedule = case.ours(interval="epoch")
    schedule.load_state(tmp_path / "2")
    assert rig().fit_poutyne(schedule, initial_epoch=3).used == expected.used[6:]


@pytest.mark.parametrize("options", [{"warmup": 8}, {"param": "weight_decay"}], ids=str)
def test_a_second_fit_with_initial_epoch_continues(case, options, rig):
    expected = rig().fit_poutyne(case.ours(**options)).used
    first = case.ours(**options)
    assert rig().fit_poutyne(first, epochs=2).fit_poutyne(first, initial_epoch=3).used == expected
    if first.monitor is None:  # A new object can replay the past, unless it monitors a metric.
        run = rig().fit_poutyne(case.ours(**options), epochs=2)
        assert run.fit_poutyne(case.ours(**options), initial_epoch=3).used == expected


def test_a_second_fit_from_epoch_one_starts_again_as_poutynes_does(rig):
    runs = []
    for schedule in StepLR(3), poutyne.StepLR(3):
        runs.append(rig().fit_poutyne(schedule).fit_poutyne(schedule).used)
    assert runs[0] == runs[1]


def test_a_longer_second_fit_is_a_change(rig):
    run, schedule = rig(), CosineAnnealingLR(on_change="adopt")
    run.fit_poutyne(schedule, epochs=2).fit_poutyne(schedule, initial_epoch=3)
    assert run.used[6:] == rig().fit_poutyne(CosineAnnealingLR()).used[6:]


def test_a_delayed_schedule_starts_after_the_delay(rig):
    ours, theirs = (
        rig().fit_poutyne(poutyne.DelayCallback(schedule, epoch_delay=2))
        for schedule in (ExponentialLR(0.5), poutyne.ExponentialLR(0.5))
    )
    assert ours.used == theirs.used


def test_a_fit_that_raised_leaves_no_schedule_behind(rig):
    def interrupt(number, logs):
        raise KeyboardInterrupt

    run = rig()
    with pytest.raises(KeyboardInterrupt):
        run.fit_poutyne(
            ExponentialLR(0.1, interval="step"), poutyne.LambdaCallback(on_epoch_begin=interrupt)
        )
    run.fit_poutyne(ExponentialLR(0.5, interval="step"), epochs=1).optimizer.step()
    assert run.values()[0]["lr"] == 0.1 / 8


def test_a_fit_that_raised_is_cleaned_up_after_its_schedule_was_restored(rig):
    def interrupt(number, logs):
        raise KeyboardInterrupt

    run, schedule = rig(), ExponentialLR(0.1, interval="step")
    with pytest.raises(KeyboardInterrupt):
        run.fit_poutyne(schedule, poutyne.LambdaCallback(on_epoch_begin=interrupt))
    schedule.load_state_dict(schedule.state_dict())
    assert run.fit_poutyne(StepLR(99), epochs=1).column() == [0.1] * 3


@pytest.mark.parametrize("was_in_a_fit", [False, True])
def test_a_fit_leaves_a_schedule_that_was_attached_by_hand(was_in_a_fit, rig):
    run, schedule = rig(), ExponentialLR(0.5, interval="step")
    if was_in_a_fit:
        run.fit_poutyne(schedule, epochs=1)
    run.attach(schedule)
    first, second, third = run.fit_poutyne(StepLR(99), epochs=1).column()[-3:]
    assert (second, third) == (first / 2, first / 4)


def test_a_state_saved_before_the_schedule_had_its_turn(rig):
    def resume(make):
        schedule, other, states = make(), make(), []
        save = poutyne.LambdaCallback(on_epoch_end=lambda *_: states.append(schedule.state_dict()))
        whole = rig().fit_poutyne(save, schedule)
        other.load_state_dict(states[1])
        return rig().fit_poutyne(other, initial_epoch=3).used == whole.used[6:]

    assert resume(lambda: ExponentialLR(0.5))
    with pytest.warns(UserWarning, match="List the schedule before"):
        resume(ReduceLROnPlateau)


def test_a_plateau_that_was_saved_before_its_turn_has_its_validation(rig):
    def fit(schedule, *callbacks, **options):
        run = rig(torch.optim.SGD, momentum=0.0)
        run.record()
        model = poutyne.Model(run.network, run.optimizer, lambda y, _: y.sum() * 0 + 1)
        data = [(torch.ones(1, 1), torch.ones(1, 1))]
        callbacks = [*callbacks, schedule]
        model.fit_generator(data, data, epochs=4, callbacks=callbacks, verbose=False, **options)
        return run.column()

    first, second = (ReduceLROnPlateau(factor=0.5, patience=0) for _ in range(2))
    states = []
    fit(first, poutyne.LambdaCallback(on_epoch_end=lambda *_: states.append(first.state_dict())))
    second.load_state_dict(states[1])
    assert fit(second, initial_epoch=3) == [0.05, 0.025]


@pytest.mark.parametrize(("batches_per_step", "steps"), [(2, 4), (3, 3), (9, 1)])
def test_lengths_count_the_steps_that_batches_per_step_leaves(batches_per_step, steps, rig, caplog):
    def make():
        return OneCycleLR(1.0, warmup="50%", on_change="error")

    options = {"batches_per_step": batches_per_step, "steps_per_epoch": 7}
    schedule, states = make(), []
    save = poutyne.LambdaCallback(on_epoch_end=lambda *_: states.append(schedule.state_dict()))
    expected = simulate(make(), initial=0.1, total_steps=4 * steps)
    assert rig().fit_poutyne(schedule, save, **options).column() == expected
    (loaded := make()).load_state_dict(states[0])
    for resumed in loaded, make():
        assert rig().fit_poutyne(resumed, initial_epoch=2, **options).column() == expected[steps:]
    assert not caplog.records


def test_a_fit_with_larger_steps_keeps_its_place_in_tokens(rig):
    def make(tokens):
        config = {"name": "CosineAnnealingLR", "T_max": "1.2K tokens", "warmup": "800 tokens"}
        return from_config(config | {"tokens_per_step": tokens})

    rig().fit_poutyne(first := make(100), epochs=2)
    (second := make(300)).load_state_dict(first.state_dict())
    rates = rig().fit_poutyne(second, initial_epoch=3, batches_per_step=3).column()
    assert (
        rates
        == simulate(CosineAnnealingLR(4, warmup=3, interval="step"), initial=0.1, total_steps=4)[2:]
    )


def test_data_without_a_length(rig):
    class Stream:
        def __iter__(self):
            yield torch.ones(1, 1), torch.ones(1, 1)

    with pytest.raises(ValueError, match="total_steps="):
        rig().fit_poutyne(OneCycleLR(1.0), data=Stream())
    assert len(set(rig().fit_poutyne(CosineAnnealingLR(), data=Stream()).column())) == 4
