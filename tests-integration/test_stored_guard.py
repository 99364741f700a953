"""Each stored version of a guard's and a cacher's state opens. To add one: run this file."""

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


if __name__ == "__main__":
    guard, cacher = SpikeGuard(counter := torch.zeros(()), every=10), StateCacher()
    for _ in range(33):
        counter += 1
        guard.observe(1.0)
    cacher.store(("best", 1), {"w": torch.arange(3)})
    (folder := STORED / "guard-1").mkdir()
    torch.save({"guard": guard.state_dict(), "cacher": cacher.state_dict()}, folder / "states.pt")
