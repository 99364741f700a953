"""`SpikeGuard` goes back far enough, and only when it must."""

import io
import math
import random

import pytest
import torch
from torch import nn

from statecache import SpikeGuard, StateCacher
from testkit.compare import assert_identical


def feed(guard, counter, losses):
    """Count each step in `counter`, and return where each rollback has led."""
    landed = []
    for loss in losses:
        counter += 1
        if guard.observe(loss):
            landed.append(int(counter))
    return landed


@pytest.mark.parametrize("spike", [math.nan, math.inf, torch.tensor(50.0)])
def test_it_goes_back_to_a_snapshot_that_later_steps_have_shown_healthy(
    spike, cacher, device, caplog
):
    guard = SpikeGuard(counter := torch.zeros((), device=device), None, every=10, cacher=cacher)
    assert feed(guard, counter, [1.0] * 33 + [spike] + [1.0] * 19 + [spike]) == [21, 21]
    assert feed(guard, counter, [1.0] * 20 + [spike]) == [31]
    assert guard.rollbacks == len(caplog.records) == 3
    assert "at step 34. Going back to the snapshot of step 21" in caplog.records[0].message
    assert cacher.state_dict()["keys"] == []
    del guard
    assert (len(cacher), cacher.nbytes) == (0, 0)


def test_rollbacks_without_progress_raise_with_the_objects_restored():
    guard = SpikeGuard(counter := torch.zeros(()), every=5, max_rollbacks=2)
    assert len(feed(guard, counter, ([1.0] * 12 + [math.nan] * 2) * 3)) == 6
    before = int(counter)
    with pytest.raises(RuntimeError, match="after 2 rollbacks to step"):
        feed(guard, counter, [1.0, math.nan])
    assert counter == before
    with pytest.raises(RuntimeError, match="before there is any snapshot"):
        SpikeGuard(counter).observe(math.nan)


@pytest.mark.parametrize("offset", [5, 0, -5])
def test_losses_of_any_sign_are_judged(offset):
    generator, guard = random.Random(0), SpikeGuard(counter := torch.zeros(()))
    assert not feed(guard, counter, (offset + generator.gauss(0, 0.2) for _ in range(20_000)))
    assert guard.observe(offset + 4)


def train_digits(seed, *, guarded, batch_size=64, adam=False, bad_steps=(), steps=600):
    pixels, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    pixels, labels = torch.tensor(pixels).float() / 16, torch.tensor(labels)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.05 * min(1, batch_size / 16), 0.9)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3) if adam else optimizer
    guard = SpikeGuard(model, optimizer, every=20)
    for step in range(steps):
        batch = torch.randint(1500, (batch_size,))
        inputs = pixels[batch.flip(0)] * 1000 if step in bad_steps else pixels[batch]
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(inputs), labels[batch])).backward()
        optimizer.step()
        if guarded:
            guard.observe(loss)
    accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    return float(accuracy), guard.rollbacks


@pytest.mark.slow
def test_on_real_data_it_recovers_from_bad_batches_that_ruin_the_unguarded_run():
    ruined, _ = train_digits(0, guarded=False, bad_steps=(200, 400))
    accuracy, rollbacks = train_digits(0, guarded=True, bad_steps=(200, 400))
    assert (ruined < 0.5, accuracy > 0.85, rollbacks) == (True, True, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "adam"), [(1, False), (8, True), (64, False), (256, True)])
def test_it_never_fires_on_healthy_noisy_runs(batch_size, adam):
    options = {"batch_size": batch_size, "adam": adam, "steps": 2000}
    accuracy, rollbacks = train_digits(batch_size, guarded=True, **options)
    assert (accuracy > 0.8, rollbacks) == (True, 0)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_guard_from_a_saved_state_acts_as_the_original_at_every_step(device):
    losses = [1.0] * 25 + [9.0] + [1.0] * 3 + [9.0] + [1.0] * 14 + [9.0, 9.0, 9.0]
    counter = torch.zeros((), device=device)
    guard = SpikeGuard(counter, every=4, window=8)
    states = [(guard.state_dict(), counter.clone(), feed(guard, counter, [x])) for x in losses]
    for step, (state, value, _) in enumerate(states):
        resumed = SpikeGuard(value, every=4, window=8, cacher=StateCacher(False))
        resumed.load_state_dict(through_a_file(state))
        assert feed(resumed, value, losses[step:]) == [n for *_, x in states[step:] for n in x]
        assert_identical(resumed.state_dict(), guard.state_dict())
    with pytest.raises(ValueError, match="over 1 objects, and this one has 2"):
        SpikeGuard(counter, nn.ReLU()).load_state_dict(guard.state_dict())


def test_a_cachers_state_loads_with_weights_only_and_shares_what_is_equal(cacher, device):
    frozen = torch.randn(50_000, device=device)
    values = {(n, "step"): {"a": frozen, "b": frozen.clone(), "tied": frozen} for n in range(5)}
    values["bits"] = frozen.view(torch.int32)
    for key, value in values.items():
        cacher.store(key, value)
    torch.save(cacher.state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) < 3.1 * frozen.nbytes
    (other := StateCacher()).store("old", 1)
    other.load_state_dict(through_a_file(cacher.state_dict()))
    assert_identical(
        {key: other.retrieve(key) for key in other}, {k: cacher.retrieve(k) for k in cacher}
    )
    one = other.retrieve((4, "step"))
    assert one["a"].data_ptr() == one["tied"].data_ptr() != one["b"].data_ptr()
    with pytest.raises(ValueError, match="state_dict"):
        other.load_state_dict({"version": 9})


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"window": 2}, {"threshold": 0}, {"max_rollbacks": 1.5}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SpikeGuard(nn.ReLU(), **options)
