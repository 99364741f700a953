"""When a save is due, which steps are milestones, and what a save costs as they pile up."""

import datetime
import shutil
import signal
import types

import pytest
import torch

from ckptio import CheckpointManager
from ckptio._manager import manager as manager_module


@pytest.fixture
def clock(monkeypatch):
    """The manager's time, which moves only when the test says so."""
    clock = types.SimpleNamespace(now=1000.0)
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(manager_module, "time", clock)
    return clock


def train(folder, steps, clock=None, state=None, **options):
    """Take a minute for each step, and return the steps that were saved."""
    saved = []
    with CheckpointManager(folder, **options) as manager:
        manager.restore({})
        for step in steps:
            if clock:
                clock.now += 60
            if manager.should_save(step):
                assert manager.should_save(step)
                manager.save(step, state or {})
                manager.wait()
                assert not manager.should_save(step)
                saved.append(step)
    return saved


def kept(folder):
    return CheckpointManager(folder).steps()


@pytest.mark.parametrize("every", [4, "4"])
def test_steps_are_counted_from_zero_across_a_restart(every, folder):
    assert train(folder, range(1, 11), save_every=every, keep_every=7) == [4, 7, 8]
    assert train(folder, range(9, 17), save_every=every, keep_every=7) == [12, 14, 16]
    assert kept(folder) == [7, 12, 14, 16]


def test_a_count_that_jumps_past_the_multiples_still_saves_and_keeps(folder):
    options = {"save_every": 100, "keep_every": 250, "keep_last": 1}
    assert train(folder, range(48, 700, 48), **options) == [144, 240, 288, 336, 432, 528, 624]
    assert kept(folder) == [288, 528, 624]


@pytest.mark.parametrize(
    "every",
    ["3min", "3 minutes", "180s", "0.05h", "2m60s", " 2 Min 60 sec", datetime.timedelta(minutes=3)],
)
def test_a_duration_counts_from_the_last_save(every, folder, clock):
    assert train(folder, range(1, 11), clock, save_every=every) == [3, 6, 9]


def test_a_share_keeps_the_cost_within_it(folder, clock):
    class Slow:
        def state_dict(self):
            clock.now += 6
            return {}

        load_state_dict = None

    assert train(folder, range(1, 20), clock, {"x": Slow()}, save_every="2%") == [1, 6, 11, 16]


def test_a_share_is_not_due_while_the_last_save_is_being_written(folder, clock, disk):
    with CheckpointManager(folder, save_every="50%") as manager:
        disk.hold()
        manager.save(1, {})
        clock.now += 60
        assert not manager.should_save(2)
        disk.is_free.set()
        manager.wait()
        assert manager.should_save(3)


def test_a_stop_signal_makes_a_save_due(folder):
    with CheckpointManager(folder, save_every="1d", stop_signals=signal.SIGUSR1) as manager:
        assert not manager.should_save(1)
        signal.raise_signal(signal.SIGUSR1)
        assert manager.should_save(2)


def test_milestones_by_time_survive_restarts_that_come_sooner(folder, clock):
    for first in range(1, 30, 3):
        train(folder, range(first, first + 3), clock, save_every=1, keep_every="10min", keep_last=1)
    assert kept(folder) == [11, 21, 30]
    train(folder, range(31, 33), save_every=1, keep_last=1)  # Even without the setting.
    assert kept(folder) == [11, 21, 32]


def test_a_milestone_stays_one_when_it_is_saved_again(folder):
    with CheckpointManager(folder, keep_every=10, keep_last=1) as manager:
        for step in 9, 12, 12, 15, 18:
            manager.save(step, {})
        assert manager.steps() == [12, 18]


def test_a_late_score_can_make_an_old_milestone_the_best(folder):
    options = {"keep_every": 4, "keep_last": 1, "keep_best": 1, "monitor": "loss"}
    with CheckpointManager(folder, **options) as manager:
        for step in 4, 5, 6:
            manager.save(step, {}, {"loss": abs(step - 5)})
        assert manager.steps() == [4, 5, 6]
        manager.add_metrics(4, {"loss": -1})
        manager.save(7, {})
        assert manager.steps() == [4, 7]


def test_steps_from_before_the_setting_count_as_milestones(folder):
    train(folder, range(1, 6), save_every=1, keep_last=None)
    train(folder, [6], keep_every=2, keep_last=1)
    assert kept(folder) == [2, 4, 6]


@pytest.mark.parametrize(
    "every",
    [
        0,
        -1,
        True,
        0.02,
        600.0,
        "",
        "soon",
        "10 parsecs",
        "10M",
        "0s",
        "0%",
        "100%",
        "-5min",
        "1h 5",
    ],
)
@pytest.mark.parametrize("name", ["save_every", "keep_every"])
def test_a_bad_interval_is_refused_at_construction(name, every, folder):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        CheckpointManager(folder, **{name: every})


def test_other_misuse_is_explained(folder):
    with pytest.raises(ValueError, match="steps or a duration"):
        CheckpointManager(folder, keep_every="2%")
    with pytest.raises(ValueError, match="needs save_every"):
        CheckpointManager(folder).should_save(1)


def test_a_save_neither_lists_nor_reads_the_steps_that_are_kept(remote):
    options = {"keep_every": 2, "keep_last": 1, "keep_best": 1, "monitor": "loss"}
    with CheckpointManager(remote, **options) as manager:
        costs = []
        for step in range(1, 41):
            remote.requests.clear()
            manager.save(step, {"w": torch.ones(1)}, {"loss": -step})
            manager.wait()
            costs.append(list(remote.requests))
        assert len(costs[39]) == len(costs[3])
        assert not [each for each in costs[39] if each[1] == "." or each[0] == "open"]
        assert manager.best_step() == 40
        assert "open" not in dict(remote.requests)


def test_a_reader_rereads_only_what_has_changed(remote):
    reader = CheckpointManager(remote, monitor="loss")
    with CheckpointManager(remote) as manager:
        for step in 1, 2:
            manager.save(step, {}, {"loss": step})
        assert reader.best_step() == 1
        manager.save(2, {}, {"loss": 0})
        manager.wait()
        remote.requests.clear()
        assert reader.best_step() == 2
    assert [path for method, path in remote.requests if method == "open"] == ["step-000002.pt"]


def test_a_run_goes_on_after_its_folder_was_deleted(folder):
    with CheckpointManager(folder, keep_last=2) as manager:
        manager.save(1, {})
        manager.wait()
        shutil.rmtree(folder)
        manager.save(2, {})
        manager.save(3, {})
        assert manager.steps() == [2, 3]
