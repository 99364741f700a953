"""A guard beside a schedule and a manager."""

import runpy
import signal
import sys

import pytest
import torch

import ckptio
import schedcb
from statecache import SpikeGuard, StateCacher, rollback
from testkit.compare import assert_identical
from testkit.kill import Child
from testkit.manual import ROOT


@pytest.mark.slow
def test_a_run_that_is_killed_around_a_rollback_ends_bit_identical(tmp_path):
    pytest.importorskip("sklearn")
    for folder, moments in {"calm": [], "killed": ["before", "during", "after"]}.items():
        for moment in *moments, "never":
            with Child(__file__, tmp_path / folder, moment) as child:
                assert (child.wait() == 0) == (moment == "never"), child.output
    calm, killed = (ckptio.load(tmp_path / name / "step-000400.pt") for name in ("calm", "killed"))
    assert_identical(killed, calm)
    assert calm["guard"]["rollbacks"] == 1


def scheduled(attach=True):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    if attach:
        schedcb.CosineAnnealingLR(interval="step").attach(optimizer, total_steps=20)
    return optimizer


def rates_of(optimizer, steps):
    return [(optimizer.step(), optimizer.param_groups[0]["lr"])[1] for _ in range(steps)]


def test_a_schedule_that_is_not_listed_goes_back_with_its_optimizer():
    expected, optimizer = rates_of(scheduled(), 6), scheduled()
    with rollback(optimizer):
        rates_of(optimizer, 15)
    assert rates_of(optimizer, 1) == expected[:1]
    (guard := SpikeGuard(optimizer)).observe(1.0)
    rates_of(optimizer, 15)
    assert guard.observe(float("nan"))
    assert rates_of(optimizer, 5) == expected[1:]


def test_a_schedule_from_inside_the_block_ends_with_it():
    with rollback(optimizer := scheduled(attach=False)):
        schedcb.ExponentialLR(2.0, interval="step").attach(optimizer)
        rates_of(optimizer, 3)
    assert rates_of(optimizer, 2) == [0.1, 0.1]


def test_a_cacher_goes_into_a_managers_state(tmp_path, device):
    (cacher := StateCacher()).store("best", best := {"w": torch.randn(100_000, device=device)})
    with ckptio.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"cacher": cacher})
        manager.restore({"cacher": (resumed := StateCacher(False))})
    assert_identical(resumed.retrieve("best"), best)


def run_example(folder, moment):
    """Kill the example at a step near its bad batch, or between two objects of the rollback."""
    observe, restore = SpikeGuard.observe, SpikeGuard._restore

    def die():
        ckptio.release_buffers()
        signal.raise_signal(signal.SIGKILL)

    def observing(guard, loss):
        if guard._step == {"before": 210, "after": 230}.get(moment):
            die()
        return observe(guard, loss)

    SpikeGuard.observe = observing
    SpikeGuard._restore = lambda *args: (restore(*args), moment == "during" and die())
    runpy.run_path(str(ROOT / "docs/examples/loss_spike.py"))["main"](folder)


if __name__ == "__main__":
    run_example(*sys.argv[1:])
