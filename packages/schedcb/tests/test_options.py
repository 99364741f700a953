"""Steps that really happen, lengths, warm-up, `param=`, the added schedules and `simulate`."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.optim import lr_scheduler

import schedcb
from schedcb import (
    CosineAnnealingLR,
    ExponentialLR,
    InverseSqrt,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
    WarmupStableDecay,
    plot,
    simulate,
)
from testkit.heap import frozen_by_the_user


def ramped(values, warmup):
    return [value * min(1, (step + 1) / warmup) for step, value in enumerate(values)]


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_step_that_amp_skips_does_not_count(interval, fused, as_tensor, rig, device):
    def start():
        lr = torch.tensor(0.5, device=device) if as_tensor else 0.5
        run = rig(lr=lr, device=device, fused=fused, foreach=False)
        return run, ExponentialLR(0.5, interval=interval, warmup=4)

    run, schedule = start()
    run.attach(schedule)
    rate = run.optimizer.param_groups[0]["lr"]
    scaler, used = torch.amp.GradScaler(device, init_scale=2.0), []
    for overflows in False, True, True, False, False, True, False, True, False:
        lr, weight = run.values()[0]["lr"], run.network.weight.item()
        run.optimizer.zero_grad()
        with torch.autocast(device):
            loss = run.network(torch.ones(1, 1, device=device)).sum()
        scaler.scale(loss * (math.inf if overflows else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        used += [lr] * (run.network.weight.item() != weight)
    assert used == ramped([0.5 * 0.5 ** (n * (interval == "step")) for n in range(5)], 4)

    resumed, other = start()
    resumed_rate = resumed.optimizer.param_groups[0]["lr"]
    resumed.restore(other, saved := run.save(schedule), ["attach", "schedule"])
    assert saved["schedule"]["steps"] == 5
    assert resumed.loop(other, 5).used == run.loop(schedule, 5).used
    if as_tensor:
        assert run.optimizer.param_groups[0]["lr"] is rate
        assert resumed.optimizer.param_groups[0]["lr"] is resumed_rate


def test_a_step_that_calls_its_parents_counts_once(rig):
    class Derived(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    rig(torch.optim.SGD)  # torch gives a class its hooks when the first instance is made.
    run = rig(Derived)
    schedule = run.attach(ExponentialLR(0.5, interval="step"))
    assert run.loop(schedule, stop=2).values()[0]["lr"] == 0.025


def test_a_wrapper_around_the_optimizer_is_looked_through(rig):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    run = rig()
    schedule = ExponentialLR(0.5, interval="step").attach(Wrapper(run.optimizer))
    assert run.loop(schedule, stop=2).column() == [0.1, 0.05]


@pytest.mark.parametrize(
    ("milestone", "interval", "run", "step"),
    [
        (3, "step", {"total_steps": 40}, 3),
        ("25%", "step", {"total_steps": 40}, 10),
        ("1%", "step", {"total_steps": 40}, 1),
        ("2ep", "step", {"total_steps": 40, "epochs": 5}, 16),
        ("1.5ep", "step", {"epochs": 5, "steps_per_epoch": 8}, 12),
        ("50%", "step", {"total_steps": 20, "epochs": 5, "steps_per_epoch": 8}, 10),
        ("2ep", "epoch", {"epochs": 5, "steps_per_epoch": 8}, 16),
        ("60%", "epoch", {"total_steps": 40, "steps_per_epoch": 8}, 24),
        ("60%", "epoch", {"epochs": 5}, 3),
    ],
)
def test_a_length_is_a_count_epochs_or_a_share(milestone, interval, run, step):
    values = simulate(MultiStepLR([milestone], 0.5, interval=interval), initial=1, **run)
    assert values.index(0.5) == step


@pytest.mark.parametrize(
    ("schedule", "known", "message"),
    [
        (OneCycleLR(1), {"epochs": 3}, "default total_steps needs the run's total number of steps"),
        (CosineAnnealingLR(), {"total_steps": 9}, "T_max needs the run's total number of epochs"),
        (StepLR(1, warmup="10%"), {}, "warmup='10%' needs"),
        (StepLR(1, warmup="1ep"), {"total_steps": 9}, "steps in an epoch"),
        (WarmupStableDecay(3), {}, "WarmupStableDecay needs"),
        (WarmupStableDecay(30), {"total_steps": 9}, "length, 9, not 30"),
        (SequentialLR([StepLR(1)] * 3, [5, "10%"]), {"epochs": 9}, r"in order.*\[5, 1\]"),
        (StepLR(1), {"epochs": 0}, "epochs must be at least 1"),
        (StepLR(1, param="betas"), {}, r"no number at betas.*\('betas', 0\)"),
        (StepLR(1, param="momentum"), {}, "AdamW has no number at momentum"),
    ],
)
def test_what_does_not_fit_the_run_fails_at_attach(schedule, known, message, rig):
    with pytest.raises(ValueError, match=message):
        schedule.attach(rig().optimizer, **known)


@pytest.mark.parametrize(
    ("given", "total"),
    [
        ({}, 12),
        ({"total_steps": 20}, 20),
        ({"total_steps": "2ep"}, 6),
        ({"epochs": 3}, 9),
        ({"steps_per_epoch": 5}, 20),
        ({"epochs": 2, "steps_per_epoch": 5}, 10),
        ({"interval": "epoch"}, 4),
    ],
)
def test_one_cycle_fills_in_what_it_is_not_given(given, total, rig):
    assert rig().attach(OneCycleLR(1, **given)).scheduler.total_steps == total


@pytest.mark.parametrize("strategy", ["cos", "linear"])
def test_one_cycle_keeps_a_small_rate_past_its_end(strategy, rig):
    run = rig()
    run.loop(run.attach(OneCycleLR(1.0, 9, anneal_strategy=strategy)), stop=15)
    assert len(set(run.column()[9:])) == 1
    assert 0 < run.column()[-1] < 0.1


def test_a_member_lasts_for_its_phase(rig):
    ours, oracle = rig(), rig()
    members = [LinearLR(total_iters="25%"), CosineAnnealingLR()]
    ours.loop(ours.attach(SequentialLR(members, ["1ep"], interval="step")))
    optimizer = oracle.optimizer
    bare = (
        lr_scheduler.LinearLR(optimizer, 1 / 3, 1, 3),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
    )
    assert (
        ours.used == oracle.run_bare(lr_scheduler.SequentialLR(optimizer, bare, [3]), "step").used
    )


def test_warmup_multiplies_what_the_scheduler_would_have_set(case, rig):
    for interval in {"epoch", "step" if case.ours().monitor is None else "epoch"}:
        ours, oracle = rig(), rig()
        ours.loop(ours.attach(case.ours(interval=interval, warmup=8)))
        oracle.run_bare(case.bare(oracle.optimizer), interval)
        for group in 0, 1:
            assert ours.column(group=group) == ramped(oracle.column(group=group), 8)
        assert ours.column("momentum") == oracle.column("momentum")


@pytest.mark.parametrize("ramp_first", [False, True])
def test_a_second_schedule_does_not_see_the_ramp_either(ramp_first, rig):
    def start(run):
        schedules = [ExponentialLR(0.5, interval="step"), StepLR(99, warmup=8)]
        return [run.attach(each) for each in (schedules[::-1] if ramp_first else schedules)]

    run, resumed = rig(), rig()
    schedules = start(run)
    run.loop(schedules[0], stop=2)
    for new, old in zip(others := start(resumed), schedules, strict=True):
        new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="only one of them"):
        run.attach(StepLR(1, warmup=3))
    expected = ramped([0.1 * 0.5**n for n in range(12)], 8)
    assert run.loop(schedules[0], 2).column() == expected
    assert resumed.loop(others[0], 2).column() == expected[2:]


def test_a_rate_from_someone_else_is_treated_as_in_bare_torch(case, rig):
    def meddle(run):
        return lambda step: step == 4 and run.optimizer.param_groups[0].update(lr=0.7)

    ours, oracle = rig(), rig()
    schedule = ours.attach(case.ours())
    ours.loop(schedule, after_step=meddle(ours))
    oracle.run_bare(case.bare(oracle.optimizer), schedule.interval, after_step=meddle(oracle))
    assert ours.used == oracle.used


def test_a_native_scheduler_is_refused_in_the_warmup_after_a_freeze_of_the_heap(rig):
    run = rig()
    run.attach(ExponentialLR(0.9, interval="step", warmup=4))
    native = lr_scheduler.StepLR(run.optimizer, 2)
    with frozen_by_the_user(), pytest.raises(ValueError, match="StepLR from torch"):
        run.run_bare(native, "step")


def rate_after(steps, schedules, lr=0.1, native=None, states=()):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    for schedule in schedules:
        schedule.attach(optimizer, total_steps=20)
    natives = [native(optimizer)] if native else []
    for schedule, state in zip(schedules, states, strict=False):
        schedule.load_state_dict(state)
    for _ in range(steps):
        optimizer.step()
        for each in natives:
            each.step()
    return optimizer.param_groups[0]["lr"]


def test_a_changed_schedule_keeps_the_factor_of_a_native_scheduler_or_is_refused():
    def make(gamma=0.5, last=12):
        return [schedcb.MultiStepLR([2, last], gamma, interval="step")]

    native = functools.partial(lr_scheduler.ExponentialLR, gamma=0.9)
    rate_after(5, saved := make(), native=native)
    states = [saved[0].state_dict()]
    resumed = rate_after(5, make(last=8), native=native, states=states)
    assert resumed == pytest.approx(rate_after(10, make(last=8), native=native))
    with pytest.raises(ValueError, match="can't be replayed without the other"):
        rate_after(5, make(0.1), native=native, states=states)


def test_a_native_scheduler_that_changes_nothing_does_not_hinder_a_change():
    native = functools.partial(lr_scheduler.StepLR, step_size=100)
    rate_after(5, [saved := ExponentialLR(0.9, interval="step")], native=native)
    changed = [ExponentialLR(0.5, interval="step")]
    resumed = rate_after(5, changed, native=native, states=[saved.state_dict()])
    assert resumed == pytest.approx(0.1 * 0.5**10)


def test_a_new_base_rate_under_two_schedules_is_exact_or_refused():
    def make(eta_min):
        cosine = schedcb.CosineAnnealingLR(eta_min=eta_min, interval="step")
        return [cosine, ExponentialLR(0.9, interval="step")]

    def resume(eta_min):
        rate_after(5, saved := make(eta_min))
        return rate_after(5, make(eta_min), lr=0.4, states=[each.state_dict() for each in saved])

    assert resume(0) == pytest.approx(rate_after(10, make(0), lr=0.4))
    with pytest.raises(ValueError, match="can't be replayed without the other"):
        resume(0.01)


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_native_scheduler_works_as_in_bare_torch_or_is_refused_in_the_warmup(number, rig):
    def rates(start, step_size):
        run = rig(lr=number(0.1), foreach=False)
        schedulers = [*start(run), lr_scheduler.StepLR(run.optimizer, step_size)]
        both = SimpleNamespace(step=lambda: [each.step() for each in schedulers])
        return run.run_bare(both, "step").column()

    def ours(run):
        run.attach(ExponentialLR(0.9, interval="step", warmup=4))
        return []

    def torchs(run):
        warmup = lr_scheduler.LinearLR(run.optimizer, 1 / 4, total_iters=3)
        return warmup, lr_scheduler.ExponentialLR(run.optimizer, 0.9)

    assert rates(ours, 3) == pytest.approx(rates(torchs, 3), rel=1e-5)
    with pytest.raises(ValueError, match=r"StepLR from torch.*warm-up.*Attach it as a schedule"):
        rates(ours, 2)


def test_a_rate_from_someone_else_during_warmup_is_used_and_then_ramped(rig):
    run, resumed = rig(), rig()
    schedule = run.attach(ExponentialLR(0.5, interval="step", warmup=4))
    run.loop(schedule, stop=1).optimizer.param_groups[0]["lr"] = 8.0
    other = resumed.restore(ExponentialLR(0.5, interval="step", warmup=4), run.save(schedule))
    assert run.loop(schedule, 1, 4).column() == [0.025, 8.0, 4.0 * 0.75, 2.0]
    assert resumed.loop(other, 1, 4).used == run.used[1:]


@pytest.mark.parametrize(
    ("kind", "settings", "param", "column"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.1}, "weight_decay", "weight_decay"),
        (torch.optim.AdamW, {"betas": (0.1, 0.99)}, ("betas", 0), "momentum"),
        (torch.optim.SGD, {"momentum": 0.1}, "momentum", "momentum"),
    ],
)
def test_another_value_follows_the_curve_of_the_rate(case, kind, settings, param, column, rig):
    ours, oracle, untouched = rig(kind, **settings), rig(), rig(kind, **settings).values()[0]
    schedule = ours.attach(case.ours(param=param))
    ours.loop(schedule)
    oracle.run_bare(case.bare(oracle.optimizer), schedule.interval)
    assert [step[0] for step in ours.used] == [untouched | {column: v} for v in oracle.column()]
    assert ours.optimizer.param_groups[0].get("betas", (0, 0.99))[1] in (0.99, 0.999)


@pytest.mark.parametrize("shape", ["linear", "cosine", "sqrt"])
def test_warmup_stable_decay_agrees_with_transformers(shape, rig):
    oracle = rig()
    kind = shape.replace("sqrt", "1-sqrt")
    bare = transformers.get_wsd_schedule(
        oracle.optimizer, 0, 6, num_stable_steps=6, min_lr_ratio=0.1, decay_type=kind
    )
    ours = rig()
    schedule = ours.attach(WarmupStableDecay("50%", final_factor=0.1, shape=shape, warmup=2))
    expected = ramped(oracle.run_bare(bare, "step", epochs=5).column(), 2)
    assert ours.loop(schedule, stop=15).column() == pytest.approx(expected, rel=1e-12)


def test_inverse_sqrt_is_the_transformers_schedule():
    expected = [4**0.5 * min(n**-0.5, n * 4**-1.5) for n in range(1, 41)]
    assert simulate(InverseSqrt(warmup="10%"), initial=1, total_steps=40) == pytest.approx(expected)
    assert simulate(InverseSqrt(9), initial=1, total_steps=36)[8::27] == [1.0, 0.5]
    assert simulate(InverseSqrt(), initial=1, total_steps=4)[::3] == [1.0, 0.5]


def test_simulate_gives_a_real_runs_values_and_leaves_the_schedule_alone(case, rig):
    run = rig()
    schedule = run.attach(case.ours(warmup=5))
    run.loop(schedule, stop=4)
    values = simulate(schedule, initial=0.1, steps_per_epoch=3, metrics=rig.losses[:4])
    assert values == run.loop(schedule, 4).column()


def test_simulate_names_what_it_lacks():
    with pytest.raises(ValueError, match="Pass metrics="):
        simulate(ReduceLROnPlateau(), initial=1, epochs=3, metrics=[{"val_loss": 1}])
    with pytest.raises(ValueError, match="total number of steps"):
        simulate(StepLR(1, warmup=3), initial=1, epochs=3)
    with pytest.raises(ValueError, match="steps in an epoch"):
        simulate(StepLR(1), initial=1, total_steps=3)


def test_plot_draws_the_simulated_values():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    axes = plot(StepLR(1, 0.5, param=("betas", 1)), initial=0.8, epochs=3)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("epoch", "betas[1]")
    assert plot(StepLR(1, 0.25), initial=1, epochs=2, ax=axes) is axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0.8, 0.4, 0.2], [1, 0.25]]
    pyplot.close(axes.figure)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "tensor on the GPU"), ({"interval": "step"}, "advance"), ({"warmup": 5}, "advance")],
)
def test_a_capture_that_would_freeze_the_rate_is_refused(options, message, rig, monkeypatch):
    (run := rig()).attach(ExponentialLR(0.5, **options))
    capturing = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: 1)
    monkeypatch.setattr("schedcb._refusals.cuda", capturing)
    with pytest.raises(RuntimeError, match=message):
        run.optimizer.step()


@pytest.mark.parametrize("param", ["lr", "weight_decay"])
def test_a_second_schedule_does_not_go_on_from_zero(param, rig):
    def second(schedule):
        run = rig(weight_decay=0.1)
        run.loop(first := run.attach(CosineAnnealingLR(param=param)))
        first.detach()
        run.used.clear()
        return run, run.attach(schedule), first.state_dict()

    run, schedule, state = second(CosineAnnealingLR(8, param=param))
    with pytest.raises(ValueError, match=f"{param} to 0.*Set {param} in each param group"):
        run.optimizer.step()
    schedule.load_state_dict(state)
    run.used.clear()
    assert run.loop(schedule, stop=1).column(param) == pytest.approx([0.05])
    run, schedule, _ = second(LambdaLR(lambda n: n / 2, interval="step", param=param))
    assert run.loop(schedule, stop=3).column(param) == [0.0, 0.05, 0.1]
