"""What comes along with an optimizer or a loader, and the user's changes between two runs."""

import gc
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

import ckptio
from ckptio._base.memory import collector_paused
from testkit.compare import assert_identical
from testkit.heap import frozen_by_the_user

STEPS = 12


class Script:
    """A training script whose state lists only the model and the optimizer."""

    kind = torch.optim.AdamW

    def __init__(self, device="cpu", schedule=None, **options):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.optimizer = self.kind(self.model.parameters(), **{"lr": 0.1} | options)
        self.scheduler = schedule and schedule(self.optimizer)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.rates = []

    def loss(self):
        inputs = torch.randn(5, 4, device=self.device) + random.random() + np.random.rand()
        return self.model(inputs).square().mean()

    def step(self, step):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
        self.step_scheduler()

    def step_scheduler(self):
        if self.scheduler:
            self.scheduler.step(*[1.0][: isinstance(self.scheduler, lr.ReduceLROnPlateau)])

    def after_restore(self, done):
        pass

    def train(self, first=1, last=STEPS):
        for step in range(first, last + 1):
            self.rates.append(float(self.optimizer.param_groups[0]["lr"]))
            self.step(step)
        return self

    def stop_at(self, step, run):
        run.begin(self.state)
        self.after_restore(0)
        run.save(self.train(last=step).state)
        return step

    def resume(self, run, done, **options):
        run.restore(self.state, **options)
        self.after_restore(done)
        return self.train(done + 1)

    def straight(self):
        self.after_restore(0)
        return self.train()


def assert_resumes(make, run, stop=5):
    """The oracle is the same script without ckptio."""
    done = make().stop_at(stop, run)
    resumed = make().resume(run, done)
    expected = make().straight()
    assert_identical(resumed.model.state_dict(), expected.model.state_dict())
    return resumed, expected


SCHEDULES = {
    "lambda": lambda o, n=20: lr.LambdaLR(o, lambda step: 1 - step / n),
    "cosine": lambda o, n=20: lr.CosineAnnealingLR(o, n),
    "milestones": lambda o, n=20: lr.MultiStepLR(o, [n // 10, 8]),
    "one cycle": lambda o, n=20: lr.OneCycleLR(o, 5 * o.defaults["lr"], total_steps=n),
    "plateau": lambda o, n=20: lr.ReduceLROnPlateau(o, patience=2, factor=0.5),
    "sequence": lambda o, n=20: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, total_iters=3), lr.CosineAnnealingLR(o, n)], [3]
    ),
    "chain": lambda o, n=20: lr.ChainedScheduler(
        [lr.ConstantLR(o, 0.5, 7), lr.ExponentialLR(o, 1 - 1 / n)]
    ),
}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
cosine = SCHEDULES["cosine"]


def test_the_random_state_comes_along(run, device):
    assert_resumes(lambda: Script(device), run)


def test_a_loader_alone_makes_a_run_and_a_model_alone_does_not(run):
    def state():
        return {"model": nn.Linear(1, 1), "loader": ckptio.ResumableLoader(DataLoader(range(4)))}

    run.save(state())
    expected = random.random()
    evaluator = {"model": nn.Linear(1, 1).eval()}
    before = torch.get_rng_state()
    run.restore(evaluator)
    assert torch.equal(torch.get_rng_state(), before)
    assert (random.random() != expected, evaluator["model"].training) == (True, False)
    run.restore(state())
    assert random.random() == expected


@pytest.mark.parametrize("lister", ["saved", "resumed"])
def test_a_script_may_start_or_stop_listing_them(lister, run):
    class Listing(Script):
        def __init__(self, lists):
            super().__init__(schedule=cosine)
            self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            if lists:
                self.state |= {"scheduler": self.scheduler, "scaler": self.scaler}
                self.state["rng"] = ckptio.RNGState()

        step = Scaled.step

    expected = Listing(False).straight()
    scale, expected = expected.scaler.get_scale(), expected.model.state_dict()
    done = Listing(lister == "saved").stop_at(5, run)
    resumed = Listing(lister == "resumed").resume(run, done)
    assert_identical([resumed.model.state_dict(), resumed.scaler.get_scale()], [expected, scale])
    run.save(resumed.state)  # No entry counts as dropped.


@each_schedule
def test_a_scheduler_comes_along(schedule, run):
    resumed, expected = assert_resumes(lambda: Script(schedule=schedule), run)
    assert resumed.rates == expected.rates[5:]
    assert type(resumed.scheduler) is type(expected.scheduler)


@each_schedule
@pytest.mark.parametrize("stop", [1, 5])
def test_a_replay_by_hand_does_not_step_it_twice(stop, schedule, run):
    class Replaying(Script):
        def after_restore(self, done):
            for _ in range(done):
                self.step_scheduler()

    resumed, expected = assert_resumes(lambda: Replaying(schedule=schedule), run, stop)
    assert resumed.rates == expected.rates[stop:]


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_loop_that_steps_its_scheduler_first_is_no_replay(run):
    class Early(Script):
        def step(self, step):
            self.step_scheduler()
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()

    assert_resumes(lambda: Early(schedule=cosine), run)


def test_nor_is_the_step_at_the_end_of_a_resumed_epoch(path):
    def train(folder, stop=None):
        script = Script(schedule=lambda o: lr.ExponentialLR(o, 0.5))
        loader = ckptio.ResumableLoader(DataLoader(range(2)))
        state = script.state | {"loader": loader}
        with ckptio.CheckpointManager(path / folder) as manager:
            step = manager.restore(state) or 0
            for _ in range(loader.epoch, 3):
                for _ in loader:
                    script.optimizer.step()
                    manager.save(step := step + 1, state)
                    if step == stop:
                        return None
                script.scheduler.step()
        return script.scheduler.get_last_lr()

    train("resumed", stop=4)
    assert train("resumed") == train("straight") == [0.0125]


@pytest.mark.parametrize(
    "build",
    [
        lambda o, done: cosine(o),
        lambda o, done: lr.LambdaLR(o, lambda n: 1 - n / 20, last_epoch=done - 1),
        lambda o, done: lr.LambdaLR(o, lambda n: 1 - (n + done) / 20),
    ],
    ids=["forgotten", "last_epoch", "offset"],
)
def test_a_scheduler_that_is_built_after_the_restore_goes_on(build, path):
    class Late(Script):
        def after_restore(self, done):
            self.scheduler = build(self.optimizer, done)

    with ckptio.CheckpointManager(path) as manager:
        manager.restore((first := Late()).state)
        first.after_restore(0)
        manager.save(5, first.train(last=5).state)
        manager.restore((resumed := Late()).state)
    resumed.after_restore(5)
    assert_identical(resumed.train(6).model.state_dict(), Late().straight().model.state_dict())


def test_a_scheduler_that_holds_the_programs_objects_is_saved_without_them(run):
    class Custom(lr.LRScheduler):
        def __init__(self, optimizer):
            self.log = (n for n in range(3))
            super().__init__(optimizer)

        def get_lr(self):
            return [np.cos(self.last_epoch / 10) * each for each in self.base_lrs]

    assert_resumes(lambda: Script(schedule=Custom), run)


@pytest.mark.parametrize(
    ("old", "new"), [(cosine, None), (None, cosine), (cosine, SCHEDULES["lambda"])]
)
def test_schedulers_that_cannot_be_paired_are_refused(old, new, run):
    Script(schedule=old).stop_at(5, run)
    script = Script(schedule=new)
    with pytest.raises(ValueError, match=r"state\['optimizer'\] ha[sd] a .*before the restore"):
        run.restore(script.state)
    assert not script.optimizer.state


def test_searching_a_frozen_heap_freezes_no_garbage(path):
    script = Script(schedule=cosine)
    with frozen_by_the_user(), collector_paused(), ckptio.CheckpointManager(path) as manager:
        cycle = torch.ones(1)
        cycle.itself = cycle
        garbage = weakref.ref(cycle)
        del cycle
        manager.save(1, script.train(1, 1).state)
        gc.collect()
        assert garbage() is None


def test_the_process_is_searched_only_at_the_start_even_if_it_is_frozen(path, monkeypatch):
    script = Script(schedule=cosine)
    searches = []
    monkeypatch.setattr(gc, "get_objects", lambda get=gc.get_objects: searches.append(1) or get())
    with frozen_by_the_user(), ckptio.CheckpointManager(path) as manager:
        manager.save(1, script.train(1, 1).state)
        at_the_start = len(searches)
        for step in 2, 3:
            manager.save(step, script.train(step, step).state)
    assert len(searches) == at_the_start > 0
    manager.restore((resumed := Script(schedule=cosine)).state)
    assert resumed.scheduler.last_epoch == 3


def test_an_optimizer_that_the_program_drops_is_freed(run):
    Script(schedule=cosine).stop_at(5, run)
    script = Script(schedule=cosine)
    run.restore(script.state)
    optimizer = weakref.ref(script.optimizer)
    del script
    gc.collect()
    assert optimizer() is None


class Scaled(Script):
    def __init__(self, device="cpu"):
        super().__init__(device)
        self.scaler = torch.amp.GradScaler(torch.device(device).type, growth_interval=2)

    def step(self, step):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss() * (torch.inf if step == 6 else 1)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.step_scheduler()


def test_the_scaler_that_steps_it_comes_along(run, device):
    resumed, expected = assert_resumes(lambda: Scaled(device), run)
    assert resumed.scaler.state_dict() == expected.scaler.state_dict()


def test_a_scaler_that_cannot_be_paired_is_refused(path):
    with ckptio.CheckpointManager(path) as manager:
        manager.restore((script := Scaled()).state)
        manager.save(1, script.train(last=1).state)
        script, other = Scaled(), torch.amp.GradScaler("cpu")
        with pytest.raises(ValueError, match=r"A GradScaler stepped.*add it to the state"):
            manager.restore(script.state)
        manager.restore(script.state | {"scaler": script.scaler})
    assert [each.state_dict()["_growth_tracker"] for each in (script.scaler, other)] == [1, 0]


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clears_first", [True, False])
def test_a_save_between_micro_batches_is_exact(clears_first, set_to_none, stop, run, device):
    class Accumulating(Script):
        def step(self, step):
            if clears_first and step % 3 == 1:
                self.optimizer.zero_grad(set_to_none)
            if step <= 6:
                self.loss().backward()
            else:  # The other layers are left with zeros, or with no gradient.
                self.model[3].weight.sum().backward()
            if step % 3 == 0:
                self.optimizer.step()
                if not clears_first:
                    self.optimizer.zero_grad(set_to_none)

    assert_resumes(lambda: Accumulating(device), run, stop)


def test_used_gradients_are_not_stored_and_a_restore_clears_the_live_ones(path):
    model = nn.Linear(300, 300)
    state = {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters()))}
    with ckptio.CheckpointManager(path) as manager:
        manager.restore(state)
        model.weight.sum().backward()
        optimizer.step()
        manager.save(1, state)
        model.weight.sum().backward()
        manager.restore(state)
    assert model.weight.grad is None
    assert (path / "step-000001.pt").stat().st_size < 1.1 * model.weight.nbytes


class Freezing(Script):
    def step(self, step):
        if step == 3:
            self.model[0].requires_grad_(False)
            self.model[1].eval()
        super().step(step)


def test_the_flags_that_the_loop_changed_come_along(run):
    assert_resumes(Freezing, run)


def test_those_that_the_user_changed_stay_and_going_back_undoes_the_loops(run):
    first = Freezing()
    first.model[3].requires_grad_(False)
    first.stop_at(2, run)
    second = Freezing().resume(run, 2)
    run.restore(second.state)
    assert all(each.requires_grad for each in second.model.parameters())
    assert second.model[1].training


def test_changed_options_take_effect_and_are_logged(run, caplog):
    new = {"lr": 0.001, "weight_decay": 0.2, "betas": (0.5, 0.9), "fused": True}
    done = Script().stop_at(5, run)
    group = Script(**new).resume(run, done).optimizer.param_groups[0]
    assert {key: group[key] for key in new} == new
    assert "lr from 0.1 to 0.001" in caplog.text


@each_schedule
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(("rate", "length"), [(0.01, 20), (0.1, 40)])
def test_a_scheduler_goes_on_as_in_a_run_that_began_with_the_change(
    rate, length, is_listed, schedule, path
):
    def make(rate, length):
        script = Script(schedule=lambda o: schedule(o, length), lr=rate)
        script.state |= {"scheduler": script.scheduler} if is_listed else {}
        return script

    expected = make(rate, length).straight().rates
    with ckptio.CheckpointManager(path) as manager:
        for step, script in (5, make(0.1, 20)), (8, make(rate, length)), (12, make(rate, length)):
            done = manager.restore(script.state) or 0
            manager.save(step, script.train(done + 1, step).state)
            assert not done or script.rates == pytest.approx(expected[done:step], rel=1e-12)


def test_so_it_does_if_the_first_run_never_called_restore(run):
    first = Script(schedule=cosine).train(last=5)
    run.save(first.state)

    def make():
        return Script(schedule=lambda o: cosine(o, 40), lr=0.01, weight_decay=0.3)

    resumed = make().resume(run, 5)
    assert resumed.rates == make().straight().rates[5:]
    assert resumed.optimizer.param_groups[0]["weight_decay"] == 0.3


def test_a_rate_that_is_a_tensor_is_filled(run):
    def make(rate):
        return Script(schedule=cosine, lr=torch.tensor(rate), foreach=False)

    done = make(0.1).stop_at(5, run)
    assert make(0.5).resume(run, done).rates == pytest.approx(make(0.5).straight().rates[5:])


class Halving(Script):
    def step(self, step):
        if step == 3:
            self.optimizer.param_groups[0]["lr"] /= 2
        super().step(step)


def test_what_the_loop_changed_is_restored_and_nothing_is_logged(run, caplog):
    assert_resumes(Halving, run)
    assert not caplog.text


def test_a_loop_that_sets_the_rate_at_each_step_follows_the_change(run):
    class ByHand(Script):
        def step(self, step):
            self.optimizer.param_groups[0]["lr"] = self.optimizer.defaults["lr"] / step
            super().step(step)

    done = ByHand().stop_at(5, run)
    assert ByHand(lr=0.3).resume(run, done).optimizer.param_groups[0]["lr"] == 0.3 / STEPS


def test_if_it_does_not_set_it_again_the_first_step_is_refused(run):
    done = Halving().stop_at(5, run)
    with pytest.raises(ValueError, match=r"lr from 0.1 to 0.3.*the loop had changed lr too"):
        (script := Halving(lr=0.3)).resume(run, done)
    assert {int(each["step"]) for each in script.optimizer.state.values()} == {5}


class Foreign(Script):
    """Its listed scheduler keeps the base rate in its own state, as timm's do."""

    def __init__(self, **options):
        super().__init__(**options)
        group = self.optimizer.param_groups[0]
        base = {"base": group.setdefault("initial_lr", group["lr"])}
        self.state["scheduler"] = types.SimpleNamespace(
            optimizer=self.optimizer, state_dict=base.copy, load_state_dict=base.update
        )


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (Script, lambda: Script(amsgrad=True), "amsgrad from False to True.*no running value"),
        (Foreign, lambda: Foreign(lr=0.3), "lr from 0.1 to 0.3.*none of torch's"),
        (
            lambda: Halving(schedule=cosine),
            lambda: Halving(schedule=lambda o: cosine(o, 40)),
            "T_max from 20 to 40.*the loop has changed lr too",
        ),
        (
            lambda: Script(schedule=SCHEDULES["one cycle"]),
            lambda: Script(schedule=lambda o: SCHEDULES["one cycle"](o, 3)),
            "total_steps from 20 to 3.*does not get to step 5",
        ),
    ],
)
def test_a_change_that_cannot_take_effect_is_named(old, new, reason, path):
    with ckptio.CheckpointManager(path) as manager:
        manager.restore((first := old()).state)
        manager.save(5, first.train(last=5).state)
        with pytest.raises(ValueError, match=reason):
            manager.restore((script := new()).state)
    assert not script.optimizer.state
