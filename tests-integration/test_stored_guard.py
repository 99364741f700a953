"""Each stored version of a guard's and a cacher's state opens. To add one: run this file."""

import pytest
import torch

from statecache import SpikeGuard, StateCacher
from testkit.stored import STORED, releases

pytestmark = releases("guard")


def test_the_guard_goes_back_and_the_cacher_has_its_contents(stored):
    saved = torch.load(stored / "states.pt", weights_only=True)
    guard, cacher = SpikeGuard(counter := torch.zeros(()), every=10), StateCacher()
    guard.load_state_dict(saved["guard"])
    cacher.load_state_dict(saved["cacher"])
    assert (guard.observe(1.0), guard.observe(9.0), counter) == (False, True, 21)
    assert cacher.retrieve(("best", 1))["w"].tolist() == [0, 1, 2]


def scheduled():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)


def test_a_scheduler_that_was_not_listed_goes_back(stored):
    if stored.name == "guard-1":
        pytest.skip("version 1 has no schedulers")
    optimizer, scheduler = scheduled()
    guard = SpikeGuard(optimizer)
    guard.load_state_dict(torch.load(stored / "states.pt", weights_only=True)["scheduled"])
    assert (guard.observe(float("nan")), scheduler.last_epoch) == (True, 1)


if __name__ == "__main__":
    guard, cacher = SpikeGuard(counter := torch.zeros(()), every=10), StateCacher()
    for _ in range(33):
        counter += 1
        guard.observe(1.0)
    cacher.store(("best", 1), {"w": torch.arange(3)})
    optimizer, scheduler = scheduled()
    optimizer.step()
    scheduler.step()
    (second := SpikeGuard(optimizer)).observe(1.0)
    objects = {"guard": guard, "cacher": cacher, "scheduled": second}
    (folder := STORED / "guard-2").mkdir()
    torch.save({name: each.state_dict() for name, each in objects.items()}, folder / "states.pt")
