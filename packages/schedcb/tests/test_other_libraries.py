"""Optimizers and schedulers from Opacus and timm. Their own loops are the oracle."""

import importlib
import importlib.util
import io
import sys
import types

import pytest
import torch

from schedcb import ChainedScheduler, ExponentialLR, Schedule


@pytest.fixture
def timm(monkeypatch):
    """Imports a module of timm without its packages' own code, which needs torchvision."""
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.importorskip("timm")
    (root,) = spec.submodule_search_locations
    for name, path in {"timm": root, "timm.optim": f"{root}/optim"}.items():
        monkeypatch.setitem(sys.modules, name, package := types.ModuleType(name))
        package.__path__ = [path]
    return lambda name: importlib.import_module(f"timm.{name}")


def sgd():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    return torch.optim.SGD([weight], lr=1.0)


class Several(torch.optim.Optimizer):
    """Has no one inner optimizer, and never runs `Optimizer.__init__`."""

    def __init__(self):
        self.parts, self.defaults = [sgd(), sgd()], {}
        self.param_groups = [part.param_groups[0] for part in self.parts]

    def step(self):
        for part in self.parts:
            part.step()


def halvings(optimizer, step):
    schedule = ExponentialLR(0.5, interval="step").attach(optimizer)
    for _ in range(3):
        step()
    schedule.load_state_dict(schedule.state_dict())
    schedule.detach()
    step()
    return [group["lr"] for group in optimizer.param_groups]


def test_lookahead_and_a_wrapper_of_several_optimizers(timm):
    lookahead, several = timm("optim.lookahead").Lookahead(sgd(), k=2), Several()
    assert halvings(lookahead, lambda: lookahead.step()) == [0.125]
    assert halvings(several, lambda: several.step()) == [0.125] * 2


def test_opacus_counts_only_the_steps_that_it_does_not_skip():
    private = pytest.importorskip("opacus.optimizers").DPOptimizer(
        sgd(), noise_multiplier=1, max_grad_norm=1, expected_batch_size=2
    )

    def step_in_two_parts():
        for is_skipped in True, False:
            private.params[0].grad_sample = torch.ones(1, 1)
            private.signal_skip_step(is_skipped)
            private.step()
            private.zero_grad()

    assert halvings(private, step_in_two_parts) == [0.125]


def rates(optimizer, end_step, end_epoch, epochs):
    seen = []
    for epoch in epochs:
        for step in range(4):
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            end_step(epoch * 4 + step + 1)
        end_epoch(epoch + 1)
    return seen


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
@pytest.mark.parametrize("kind", ["epoch", "step", "plateau"])
def test_timms_schedulers_run_and_resume_as_in_timms_loop(kind, timm):
    module = timm("scheduler")

    def build(optimizer, length):
        if kind == "plateau":
            return module.PlateauLRScheduler(optimizer, 0.5, patience_t=2, warmup_t=1)
        options = {"warmup_t": 2, "t_in_epochs": kind == "epoch", "noise_range_t": 3}
        return module.CosineLRScheduler(optimizer, length, **options)

    def run(optimizer, epochs, saved=None):
        options = {"monitor": "score"} if kind == "plateau" else {}
        schedule = Schedule(build, interval="step" if kind == "step" else "epoch", **options)
        schedule.attach(optimizer, epochs=9, steps_per_epoch=4)
        if saved:
            schedule.load_state(saved)
        seen = rates(optimizer, id, lambda _: schedule.end_epoch({"score": 1.0}), epochs)
        return seen, schedule

    own = build(optimizer := sgd(), 36 if kind == "step" else 9)
    expected = rates(optimizer, own.step_update, lambda n: own.step(n, 1.0), range(9))
    first, schedule = run(sgd(), range(4))
    schedule.save_state(file := io.BytesIO())
    file.seek(0)
    assert first + run(sgd(), range(4, 9), file)[0] == expected
    assert len(set(expected)) > 2


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_a_timm_scheduler_that_would_never_move_is_refused(timm):
    module = timm("scheduler")
    cosine = Schedule(lambda optimizer, _: module.CosineLRScheduler(optimizer, 9), interval="step")
    plateau = Schedule(lambda optimizer, _: module.PlateauLRScheduler(optimizer), interval="epoch")
    for schedule, message in [
        (cosine, "t_in_epochs=True"),
        (plateau, "monitor="),
        (ChainedScheduler([cosine]), "Use it alone"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            schedule.attach(sgd())
