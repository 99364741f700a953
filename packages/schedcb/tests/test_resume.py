"""Stored state: its traps, changed arguments, and files."""

import contextlib
import copy
import io
import itertools
import os
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch.optim import lr_scheduler

from schedcb import (
    ChainedScheduler,
    CosineAnnealingLR,
    CyclicLR,
    ExponentialLR,
    InverseSqrt,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    Schedule,
    SequentialLR,
    StepLR,
    WarmupStableDecay,
)
from testkit.compare import assert_identical

ORDERS = list(itertools.permutations(["attach", "optimizer", "schedule"]))


def assert_resumes(make_rig, make, stops=(0, 7)):
    """Check the values and final states of runs that were stopped, in each order of loading."""
    whole = make_rig()
    schedule = whole.attach(make())
    saved = {0: whole.save(schedule)}
    whole.loop(schedule, after_step=lambda step: saved.update({step: whole.save(schedule)}))
    for stop, order in itertools.product(stops, ORDERS):
        resumed, untouched = make_rig(), copy.deepcopy(saved[stop])
        schedule = resumed.restore(make(), saved[stop], order)
        assert resumed.loop(schedule, stop).used == whole.used[stop:], (stop, order)
        assert_identical(resumed.save(schedule), saved[12])
        assert_identical(saved[stop], untouched)
    return whole


def stopped(rig, schedule, step=7):
    run = rig()
    return run.loop(run.attach(schedule), stop=step).save(schedule)


def whole_run(run, schedule):
    return run.loop(run.attach(schedule)).used


@pytest.mark.parametrize("options", [{"warmup": 9}, {"param": ("betas", 0), "warmup": 4}], ids=str)
def test_the_options_resume_exactly(case, options, rig):
    assert_resumes(rig, lambda: case.ours(**options), [2])


def test_tensor_rates_resume_exactly_and_stay_the_same_tensors(case, rig, device):
    def make_rig():
        return rig(lr=torch.tensor(0.1, device=device), device=device, foreach=False)

    whole, resumed = make_rig(), make_rig()
    rates = [run.optimizer.param_groups[1]["lr"] for run in (whole, resumed)]
    schedule = whole.attach(case.ours(warmup=6))
    saved = whole.loop(schedule, stop=4).save(schedule)
    resumed.loop(resumed.restore(case.ours(warmup=6), saved, ["attach", "schedule"]), 4)
    assert resumed.used == whole.loop(schedule, 4).used[4:]
    assert whole.optimizer.param_groups[1]["lr"] is rates[0]
    assert resumed.optimizer.param_groups[1]["lr"] is rates[1]
    floats = rig()
    floats.loop(floats.attach(case.ours(warmup=6)))
    assert whole.column() == pytest.approx(floats.column(), rel=1e-4, abs=1e-8)


class Decaying(lr_scheduler.LRScheduler):
    """Sets the weight decay too, and keeps a function and another scheduler in its state."""

    def __init__(self, optimizer, length):
        self.decays = [group["weight_decay"] for group in optimizer.param_groups]
        self.curve, self.inner = lambda n: 1 - n / length, lr_scheduler.StepLR(optimizer, 2)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch:
            self.inner.step()
        for group, decay in zip(self.optimizer.param_groups, self.decays, strict=True):
            group["weight_decay"] = decay * self.curve(self.last_epoch)


def cosine(optimizer, length):
    return lr_scheduler.CosineAnnealingLR(optimizer, length)


def by_step(factory, **options):
    return Schedule(factory, interval="step", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: WarmupStableDecay("50%", warmup=3),
        lambda: InverseSqrt(warmup=3),
        lambda: OneCycleLR([0.1, 0.2], 5),
        lambda: by_step(Decaying),
        lambda: by_step(lambda o, n: torch.optim.swa_utils.SWALR(o, 0.01, n)),
        lambda: by_step(lambda o, n: transformers.get_linear_schedule_with_warmup(o, 3, n)),
        lambda: SequentialLR([ChainedScheduler([LinearLR(), StepLR(1)]), by_step(cosine)], [4]),
        lambda: ExponentialLR(np.float32(0.9), interval="step"),
        lambda: MultiStepLR(np.arange(1, 3), np.float64(0.9)),
        lambda: LambdaLR(lambda n: np.exp(-n), interval="step"),
        lambda: MultiplicativeLR(lambda n: np.float32(0.9), interval="step", warmup=3),
        lambda: by_step(lambda o, n: lr_scheduler.ExponentialLR(o, np.float32(0.9))),
        lambda: by_step(lambda o, n: lr_scheduler.MultiStepLR(o, np.array([3, 8]))),
    ],
)
def test_unusual_schedules_resume_exactly(make, rig):
    assert len(set(assert_resumes(rig, make).column())) > 1


def test_a_numpy_rate_in_the_optimizer_does_not_reach_the_state(rig):
    assert_resumes(lambda: rig(lr=np.float64(0.1)), lambda: CosineAnnealingLR(warmup=3))


def test_a_state_takes_the_same_schedule_back(case, rig):
    run, schedule = rig(), case.ours(warmup=6)
    unstarted = schedule.state_dict()
    middle = run.loop(run.attach(schedule), stop=4).save(schedule)["schedule"]
    expected = list(run.loop(schedule, 4).used)
    for state, step in (middle, 4), (unstarted, 0):
        run.used.clear()
        schedule.load_state_dict(state)
        assert run.loop(schedule, step).used == expected[step:]


def test_another_classs_state_is_refused_and_nothing_changes(case, cases, rig):
    run = rig()
    schedule = run.attach(case.ours(warmup=9))
    before = run.loop(schedule, stop=4).save(schedule)
    for other in cases.values():
        states = [stopped(rig, other.ours())["schedule"], other.bare(rig().optimizer).state_dict()]
        if {case.name, other.name} == {"LambdaLR", "MultiplicativeLR"}:
            states.pop()  # Their bare states have the same keys.
        for state in states * (other is not case):
            with pytest.raises(ValueError, match=f"The state is of .* is {case.name}"):
                schedule.load_state_dict(state)
    assert_identical(run.save(schedule), before)
    assert run.loop(schedule, 4).used == whole_run(rig(), case.ours(warmup=9))


def test_other_states_that_are_refused(rig):
    state = stopped(rig, StepLR(2))["schedule"]
    for wrong, message in [
        (state | {"version": 99}, "Upgrade schedcb"),
        (rig().optimizer.state_dict(), r"not the state.*'param_groups'"),
        ({"version": 1, "kind": "StepLR"}, "not the state"),
        (None, "not the state"),
        (stopped(rig, StepLR(2, param="eps"))["schedule"], "for eps, and this one is for lr"),
    ]:
        with pytest.raises(ValueError, match=message):
            rig().attach(StepLR(2)).load_state_dict(wrong)
    with pytest.raises(ValueError, match="of StepLR"):
        ExponentialLR(0.9).load_state_dict(state)
    with pytest.raises(ValueError, match="of StepLR, and this schedule is Decaying"):
        rig().attach(by_step(Decaying)).load_state_dict(state)
    single = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    with pytest.raises(ValueError, match="for 2 param groups, and the optimizer has 1"):
        StepLR(2).attach(single).load_state_dict(state)


@pytest.mark.parametrize("order", ORDERS)
def test_a_bare_schedulers_state_loads(case, order, rig):
    oracle, resumed, schedule, saved = rig(), rig(), case.ours(), {}
    bare = case.bare(oracle.optimizer)

    def save(step):
        states = {"optimizer": oracle.optimizer.state_dict(), "schedule": bare.state_dict()}
        saved[step] = copy.deepcopy(states)

    oracle.run_bare(bare, schedule.interval, after_step=save)
    assert resumed.loop(resumed.restore(schedule, saved[6], order), 6).used == oracle.used[6:]


def test_a_bare_state_with_other_arguments(rig):
    oracle = rig()
    bare = lr_scheduler.ExponentialLR(oracle.optimizer, 0.5)
    saved = {"schedule": oracle.run_bare(bare, "epoch", epochs=1) and bare.state_dict()}
    kept, adopted = rig(), rig()
    with pytest.warns(UserWarning, match="gamma was 0.5, now 0.25"):
        schedule = kept.restore(
            ExponentialLR(0.25, on_change="warn"), saved, ["attach", "schedule"]
        )
    assert kept.loop(schedule, 3, 9).column()[::3] == [0.05, 0.025]
    schedule = adopted.restore(
        ExponentialLR(0.25, on_change="adopt"), saved, ["schedule", "attach"]
    )
    assert adopted.loop(schedule, 3, 9).column()[::3] == [0.025, 0.00625]


def add_group(run):
    run.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.4})


def test_a_group_that_is_added_joins_the_schedule_and_resumes(case, rig):
    whole, saved = rig(), {}
    schedule = whole.attach(case.ours(warmup=6))

    def after_step(step):
        if step == 4:
            add_group(whole)
        saved[step] = whole.save(schedule)

    whole.loop(schedule, after_step=after_step)
    assert [step[:2] for step in whole.used] == whole_run(rig(), case.ours(warmup=6))
    assert whole.used[4][2]["lr"] == 0.4 * (5 / 6)
    assert whole.used[-1][2]["lr"] != 0.4 or case.name in ("ConstantLR", "LinearLR")
    for stop, order in itertools.product([4, 7], ORDERS):
        add_group(resumed := rig())
        schedule = resumed.restore(case.ours(warmup=6), saved[stop], order)
        assert resumed.loop(schedule, stop).used == whole.used[stop:]


def test_an_added_group_decays_as_in_bare_torch_also_in_a_replay(rig):
    oracle, run, resumed = rig(), rig(), rig()
    bare = lr_scheduler.ExponentialLR(oracle.optimizer, 0.7)
    oracle.run_bare(bare, "step", after_step=lambda step: step == 4 and add_group(oracle))
    schedule = run.attach(ExponentialLR(0.9, interval="step"))
    run.loop(schedule, stop=7, after_step=lambda step: step == 4 and add_group(run))
    add_group(resumed)
    new = ExponentialLR(0.7, interval="step", on_change="adopt")
    assert resumed.loop(resumed.restore(new, run.save(schedule)), 7).used == oracle.used[7:]


@pytest.mark.parametrize("order", [1, -1])
def test_an_added_group_is_not_ramped_twice_by_two_schedules(order, rig):
    run = rig()
    for schedule in [StepLR(99, warmup=8), LambdaLR(lambda _: 1, interval="step")][::order]:
        run.attach(schedule)
    add_group(run)
    assert run.loop(schedule).column(group=2)[1::6] == [0.1, 0.4]


def test_a_list_for_each_group_cannot_take_in_another(rig):
    run = rig()
    run.attach(OneCycleLR([0.1, 0.2]))
    add_group(run)
    with pytest.raises(ValueError, match=r"new param group.*max_lr"):
        run.optimizer.step()


def from_transformers(warmup, **options):
    return by_step(
        lambda o, n: transformers.get_linear_schedule_with_warmup(o, warmup, n), **options
    )


CHANGES = {
    "T_max was 8, now 16": (lambda x, **o: CosineAnnealingLR(x, interval="step", **o), 8, 16),
    r"milestones was \[1, 3\], now \[2\]": (lambda x, **o: MultiStepLR(x, **o), [1, 3], [2]),
    "max_lr was 0.1, now 0.5": (lambda x, **o: OneCycleLR(x, **o), 0.1, 0.5),
    "cycle_momentum was True": (lambda x, **o: OneCycleLR(1, cycle_momentum=x, **o), True, False),
    "cycle_momentum was False": (lambda x, **o: OneCycleLR(1, cycle_momentum=x, **o), False, True),
    "warmup was 9, now 11": (lambda x, **o: ExponentialLR(0.9, warmup=x, **o), 9, 11),
    "interval was 'step'": (lambda x, **o: ExponentialLR(0.9, interval=x, **o), "step", "epoch"),
    "gamma was 0.9, now 0.5": (
        lambda x, **o: ExponentialLR(x, param="weight_decay", **o),
        0.9,
        0.5,
    ),
    "num_warmup_steps was 3, now 9": (from_transformers, 3, 9),
    r"schedulers\[1\].gamma was 0.9": (
        lambda x, **o: SequentialLR([LinearLR(), ExponentialLR(x)], [1], **o),
        0.9,
        0.5,
    ),
    "scheduler.step_size was 2, now 3": (
        lambda x, **o: by_step(lambda optimizer, _: lr_scheduler.StepLR(optimizer, x), **o),
        2,
        3,
    ),
    "length was 12, now 24": (
        lambda x, **o: by_step(
            lambda optimizer, n: lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / n),
            total_steps=x,
            **o,
        ),
        12,
        24,
    ),
}


@pytest.mark.parametrize("message", CHANGES)
def test_changed_arguments_warn_raise_or_are_adopted(message, rig):
    make, old, new = CHANGES[message]
    saved = stopped(rig, make(old))
    for order in ORDERS:
        kept, adopted = rig(), rig()
        with pytest.warns(UserWarning, match=message):
            schedule = kept.restore(make(new, on_change="warn"), saved, order)
        assert kept.loop(schedule, 7).used == whole_run(rig(), make(old))[7:]
        with pytest.warns(UserWarning, match=message):  # It still differs at the next resume.
            rig().restore(make(new, on_change="warn"), kept.save(schedule), order)
        with pytest.raises(ValueError, match=message):
            rig().restore(make(new, on_change="error"), saved, order)
        schedule = adopted.restore(make(new), saved, order)
        assert adopted.loop(schedule, 7).used == whole_run(rig(), make(new))[7:]
        rig().restore(make(new, on_change="error"), adopted.save(schedule), order)


def test_a_longer_run_is_a_change_only_where_the_length_counts(rig, caplog):
    def unbounded():
        return by_step(lambda optimizer, _: lr_scheduler.StepLR(optimizer, 2), on_change="error")

    rig().restore(unbounded(), stopped(rig, unbounded()), epochs=8)
    rig().restore(CosineAnnealingLR(), stopped(rig, CosineAnnealingLR()), epochs=8)
    assert "T_max was 4, now 8" in caplog.text


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("number", [float, torch.tensor])
@pytest.mark.parametrize("name", ["CosineAnnealingLR", "ReduceLROnPlateau"])
def test_another_base_rate_is_a_change_like_any_other(name, number, order, cases, rig):
    def start(lr):
        run = rig()
        run.optimizer = torch.optim.AdamW(run.network.parameters(), number(lr), foreach=False)
        return run

    def make(**options):
        return cases[name].ours(warmup=9, **options)

    saved = stopped(lambda: start(0.125), make())
    adopted, kept = start(0.5), start(0.5)
    schedule = adopted.restore(make(), saved, order)
    assert adopted.loop(schedule, 7).used == whole_run(start(0.5), make())[7:]
    start(0.5).restore(make(on_change="error"), adopted.save(schedule), order)
    with pytest.warns(UserWarning, match=r"lr was 0\.125, now 0\.5"):
        schedule = kept.restore(make(on_change="warn"), saved, order)
    assert kept.loop(schedule, 7).used == whole_run(start(0.125), make())[7:]


@pytest.mark.parametrize("order", ORDERS)
def test_a_groups_own_base_rate_is_adopted_or_refused_if_a_load_hid_it(order, rig):
    saved, run = stopped(rig, StepLR(1)), rig(lr=0.5)
    if order.index("optimizer") < order.index("attach"):
        with pytest.raises(ValueError, match=r"group 1 has its own.*Attach the schedule before"):
            run.restore(StepLR(1), saved, order)
    else:
        schedule = run.restore(StepLR(1), saved, order)
        assert run.loop(schedule, 7).used == whole_run(rig(lr=0.5), StepLR(1))[7:]


def test_two_schedules_for_one_rate_both_follow_a_new_base(rig):
    def start(lr):
        run = rig(lr=lr)
        return run, [run.attach(each(interval="step")) for each in (LinearLR, CosineAnnealingLR)]

    (old, first), (new, second) = start(0.1), start(0.4)
    old.loop(first[0], stop=4)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(source.state_dict())
    expected = [4 * rate for rate in old.loop(first[0], 4).column()[4:]]
    assert new.loop(second[0], 4).column() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "old", "same_past", "other_past"),
    [
        (lambda x: MultiStepLR(x, interval="step"), [2], [2, 6], [3, 4]),
        (lambda x: CosineAnnealingLR(x[0], warmup=x[1], interval="step"), (8, 3), (8, 9), (16, 3)),
        (lambda x: by_step(lambda o, _: lr_scheduler.StepLR(o, x)), 3, 4, 2),
        (lambda x: MultiplicativeLR(lambda n: 1 / (1 + (n > x)), interval="step"), 5, 7, 2),
    ],
)
def test_a_change_to_one_of_two_schedules_gives_the_planned_rates_or_raises(
    make, old, same_past, other_past, rig
):
    def start(argument, states=()):
        run = rig()
        schedules = [run.attach(ExponentialLR(0.9)), run.attach(make(argument))]
        for schedule, state in zip(schedules, states, strict=False):
            schedule.load_state_dict(state)
        return run, schedules

    def rates(argument, states=(), first=0):
        run, schedules = start(argument, states)
        return run.loop(schedules[0], first, 8).column()

    run, schedules = start(old)
    run.loop(schedules[0], stop=4)
    states = [each.state_dict() for each in schedules]
    planned = pytest.approx(rates(same_past)[4:], rel=1e-12)
    assert rates(same_past, states, 4) == planned
    assert rates(old)[4:] != planned
    with pytest.raises(ValueError, match=r"another lr by now.*ChainedScheduler"):
        start(other_past, states)


def test_a_bare_state_follows_a_new_base_rate(rig):
    oracle, run = rig(), rig(lr=0.4)
    bare = lr_scheduler.ExponentialLR(oracle.optimizer, 0.5)
    oracle.run_bare(bare, "epoch", epochs=1)
    run.attach(ExponentialLR(0.5)).load_state_dict(bare.state_dict())
    assert run.values()[0]["lr"] == 0.2


FUNCTIONS = {
    "a closure": lambda x, **o: LambdaLR(lambda n: x**n, interval="step", **o),
    "only lately": lambda x, **o: LambdaLR(lambda n: x if n > 6 else 1, interval="step", **o),
    "a constant": lambda x, **o: MultiplicativeLR(lambda _: x, interval="step", **o),
    "scale_fn": lambda x, **o: CyclicLR(0.1, 1, 2, scale_fn=lambda n: x**n, **o),
    "a member": lambda x, **o: SequentialLR(
        [MultiplicativeLR(lambda _: x), StepLR(2)], [3], interval="step", **o
    ),
}


@pytest.mark.parametrize("make", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_change_inside_a_function_is_noticed(make, rig):
    saved, run = stopped(rig, make(0.9)), rig()
    rig().restore(make(0.9, on_change="error"), saved)
    assert run.loop(run.restore(make(0.5), saved), 7).used == whole_run(rig(), make(0.5))[7:]
    for on_change in "error", "warn":
        with pytest.raises(ValueError, match=r"(lr_lambda|scale_fn)\(.*\) was"):
            rig().restore(make(0.5, on_change=on_change), saved)


def test_a_function_with_a_state_gets_no_extra_call_and_is_no_change(rig):
    def make(calls):
        def factor(_):
            calls.append(None)
            return 1 / len(calls)

        return MultiplicativeLR(factor, interval="step", on_change="error")

    saved = stopped(rig, make(calls := []))
    assert len(calls) == 2 * 7  # For each group and step.
    rig().restore(make([]), saved)

    def follow(trainer):
        return LambdaLR(lambda _: 0.5 ** len(trainer.used), interval="step", on_change="error")

    run, resumed = rig(), rig()
    saved = run.loop(schedule := run.attach(follow(run)), stop=7).save(schedule)
    resumed.restore(follow(resumed), saved)
    assert resumed.values() == run.values()


def test_an_adopted_plateau_keeps_its_reductions_and_its_best(rig):
    saved, run = stopped(rig, ReduceLROnPlateau(factor=0.5, patience=0)), rig()
    schedule = run.restore(ReduceLROnPlateau(factor=0.25, patience=0, on_change="adopt"), saved)
    assert run.loop(schedule, 7, 10).column() == [0.05, 0.05, 0.0125]
    schedule = rig().restore(ReduceLROnPlateau("max", on_change="adopt"), saved)
    assert schedule.scheduler.best == -float("inf")


def test_a_restore_leaves_other_values_alone(rig):
    saved, run = stopped(rig, OneCycleLR(1.0)), rig(weight_decay=0.5, betas=(0.9, 0.5))
    run.restore(OneCycleLR(1.0), saved, ["attach", "schedule"])
    group = run.optimizer.param_groups[0]
    assert (group["weight_decay"], group["betas"][1]) == (0.5, 0.5)


@pytest.mark.parametrize("kind", [str, lambda path: path, open])
def test_state_goes_through_files_and_paths_also_before_training(kind, rig, tmp_path):
    def target(mode):
        path = tmp_path / "schedule.pt"
        return path.open(mode) if kind is open else contextlib.nullcontext(kind(path))

    run, schedule = rig(), CosineAnnealingLR(warmup=9)
    run.loop(run.attach(schedule), stop=7)
    relay, last = CosineAnnealingLR(warmup=9), CosineAnnealingLR(warmup=9)
    for source, destination in (schedule, relay), (relay, last):
        with target("wb") as file:
            source.save_state(file)
        with target("rb") as file:
            destination.load_state(file)
    resumed = rig()
    assert resumed.loop(resumed.attach(last), 7).used == run.loop(schedule, 7).used[7:]
    assert os.listdir(tmp_path) == ["schedule.pt"]


def test_a_failed_save_keeps_the_old_file(rig, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "schedule.pt").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*schedule\.pt"):
        rig().attach(StepLR(1)).save_state(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX modes and pipes")
def test_a_save_keeps_a_files_mode_and_a_pipe(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    StepLR(1).save_state(file)
    assert file.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        StepLR(1).save_state(pipe)
        assert reader.read() == file.read_bytes()


def test_a_file_may_hold_numpy_numbers_and_no_other_objects(rig):
    bare = lr_scheduler.ExponentialLR(rig().optimizer, np.float64(0.5))
    torch.save(bare.state_dict(), file := io.BytesIO())
    schedule = rig().attach(ExponentialLR(0.5))
    schedule.load_state(io.BytesIO(file.getvalue()))
    assert type(schedule.state_dict()["scheduler"]["gamma"]) is float
    torch.save(bare.state_dict() | {"extra": io.StringIO()}, file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match="StringIO"):
        schedule.load_state(io.BytesIO(file.getvalue()))
