"""A scheduler that is not listed goes back with its optimizer."""

import gc
import math
import weakref

import pytest
import torch
from packages.statecache.tests.test_guard import through_a_file
from torch.optim import lr_scheduler as native

from statecache import SpikeGuard, rollback
from testkit.heap import frozen_by_the_user


class Halving(native.LRScheduler):
    def __init__(self, optimizer):
        self.curve = lambda step: 0.5**step  # Its state dict can't be pickled.
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.curve(self.last_epoch) for rate in self.base_lrs]


KINDS = {
    "two of a class": lambda o: [native.StepLR(o, 3, 0.5), native.StepLR(o, 4, 0.9)],
    "sequential": lambda o: [native.SequentialLR(o, [native.LinearLR(o), Halving(o)], [4])],
    "plateau": lambda o: [native.ReduceLROnPlateau(o, patience=3)],
}


def build(kind):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    schedulers = KINDS[kind](optimizer)

    def train(steps):
        rates = []
        for _ in range(steps):
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step(*[1.0] * (kind == "plateau"))
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    return optimizer, train


@pytest.mark.parametrize("kind", KINDS)
def test_in_a_block_and_in_a_guard_from_a_file(kind):
    expected = build(kind)[1](10)
    optimizer, train = build(kind)
    with rollback(optimizer):
        train(5)
    assert train(1) == expected[:1]

    guard = SpikeGuard(optimizer)
    guard.observe(1.0)
    optimizer, train = build(kind)
    train(6)
    resumed = SpikeGuard(optimizer)
    resumed.load_state_dict(through_a_file(guard.state_dict()))
    assert resumed.observe(math.nan)
    assert train(9) == expected[1:]


def test_it_is_found_after_gc_freeze_and_another_optimizers_is_not_touched():
    expected = build("plateau")[1](10)
    optimizer, train = build("plateau")
    _, train_other = build("plateau")
    with frozen_by_the_user(), rollback(optimizer):
        train(3)
        train_other(3)
    assert (train(10), train_other(7)) == (expected, expected[3:])


def test_searching_a_frozen_heap_freezes_no_garbage():
    optimizer, _ = build("plateau")
    with frozen_by_the_user():
        cycle = torch.ones(1)
        cycle.itself = cycle
        garbage = weakref.ref(cycle)
        gc.collect()  # The collector's next pass over it is far off.
        del cycle
        with rollback(optimizer):
            gc.collect()
        assert garbage() is None


def test_a_guard_finds_a_scheduler_that_is_built_later():
    optimizer, train = build("plateau")
    guard = SpikeGuard(optimizer, every=1)
    guard.observe(1.0)
    late = native.StepLR(optimizer, 100)
    for _ in range(4):
        train(1)
        late.step()
        guard.observe(1.0)
    assert (guard.observe(math.nan), late.last_epoch) == (True, 3)
