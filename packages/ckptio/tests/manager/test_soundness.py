"""No sound step is traded for a bad one, and what can be healed is."""

import hashlib
import itertools
import os
import shutil
import time
import warnings

import pytest
import torch
from torch import nn

import ckptio
import ckptio.distributed
from ckptio import CheckpointManager
from ckptio._integrations.transformers.output import OutputFolder
from ckptio._run.retention import TotalLimit
from ckptio._step.manifest import Sealer
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.local import LocalStore
from ckptio._storage.locate import locate
from testkit.archives import damage_record, flip_bit, record_spans
from testkit.waiting import wait_until

BEST = {"keep_last": 1, "monitor": "loss"}


@pytest.fixture(autouse=True)
def no_false_alarm(request):
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.simplefilter("error", UserWarning)


def train(folder, losses, **options):
    state = {"w": torch.zeros(1000)}
    with CheckpointManager(folder, **BEST | options) as manager:
        for step, loss in enumerate(losses, (manager.restore(state) or 0) + 1):
            manager.save(step, state, {"loss": loss})
    return manager


def test_the_runner_up_is_not_deleted_for_a_damaged_best(folder):
    train(folder, [0.1, 0.2])
    damage_record(folder / "step-000001.pt")
    with pytest.warns(UserWarning, match="No step is deleted in favour of step 1.*damaged"):
        manager = train(folder, [0.9, 0.9])
    assert (manager.steps(), manager.best_step()) == ([1, 2, 4], 2)


@pytest.mark.parametrize("harm", [damage_record, lambda file: os.truncate(file, 100)])
def test_a_damaged_step_is_repaired_from_the_mirror(harm, folder, remote):
    train(folder, [0.1], mirror=remote)
    harm(file := folder / "step-000001.pt")
    assert CheckpointManager(folder, mirror=remote).metrics(1) == {"loss": 0.1}
    with pytest.warns(UserWarning, match="Skipping step 1"):
        train(folder, [0.9], mirror=remote)
    assert file.read_bytes() == (remote.folder / file.name).read_bytes()


def test_a_best_step_that_is_repaired_gives_no_warning(folder, remote, caplog):
    train(folder, [0.1, 0.2], mirror=remote)
    damage_record(file := folder / "step-000001.pt")
    assert train(folder, [0.9], mirror=remote).steps() == [1, 3]
    assert file.read_bytes() == (remote.folder / file.name).read_bytes()
    assert caplog.messages == []


@pytest.mark.parametrize("store", ["remote", "s3"])
def test_a_damaged_step_never_reaches_the_mirror(store, folder, request):
    mirror = request.getfixturevalue(store)
    mirror = mirror if store == "remote" else f"{mirror.new_bucket()}/run"
    train(folder, [0.5], mirror=mirror)
    train(folder, [0.1, 0.9])
    damage_record(folder / "step-000002.pt")
    with pytest.warns(UserWarning, match="tep 2"):
        train(folder, [0.9], mirror=mirror)
    assert CheckpointManager(mirror).steps() == [1, 4]


def test_nor_does_a_damaged_shard(path):
    ckptio.distributed.save({"w": torch.ones(1000)}, path)
    (shard,) = path.glob("shard-*")
    flip_bit(shard, record_spans(shard)["data/0"][0])
    with pytest.raises(ckptio.CorruptCheckpointError):
        ShardedLayout(LocalStore(str(path))).copy(LocalStore(str(copy := path.with_name("copy"))))
    assert not list(copy.glob("*"))


@pytest.mark.parametrize("harm", [damage_record, os.remove])
@pytest.mark.parametrize("place", ["first", "mirror"])
@pytest.mark.filterwarnings("ignore:The next save writes the frozen", "ignore:Steps are not reach")
def test_damaged_frozen_parameters_are_written_again(place, harm, folder, remote):
    state = {"model": nn.Sequential(nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 9))}
    harmed = folder if place == "first" else remote.folder
    with CheckpointManager(folder, mirror=remote, frozen_once=True, keep_every=1) as manager:
        for step in range(1, 7):
            manager.save(step, state)
            if step == 1:
                wait_until((remote.folder / "step-000001.pt").exists)
                harm(*harmed.glob("frozen-*"))
    assert [CheckpointManager(harmed).restore(state, step) for step in (1, 6)] == [1, 6]


def test_a_short_outage_at_the_start_is_waited_out(folder, remote, tmp_path, monkeypatch):
    train(folder, [1])
    train(tmp_path / "other", [1, 1, 1], mirror=remote)
    remote.is_down = True
    monkeypatch.setattr(time, "sleep", lambda seconds: setattr(remote, "is_down", False))
    with CheckpointManager(folder, mirror=remote) as manager:
        assert manager.restore({}) == 3


def test_a_clock_that_was_ahead_once_does_not_end_the_milestones(folder, monkeypatch):
    start = time.time()
    with CheckpointManager(folder, keep_every="2h", keep_last=1, background=False) as manager:
        for step in range(1, 9):
            now = start + step * 3600 + (step == 2) * 3e7
            monkeypatch.setattr(time, "time", lambda now=now: now)
            manager.save(step, {})
    assert manager.steps() == [2, 5, 7, 8]


def test_a_later_score_wins_after_the_clock_has_gone_back(folder, monkeypatch):
    manager = train(folder, [1])
    manager.add_metrics(1, {"score": 1})
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    manager.add_metrics(1, {"score": 2})
    assert manager.metrics(1)["score"] == 2


class Reader:
    """Copies what it is given. Before that, the first one lets something happen to the file."""

    def __init__(self, value, meanwhile=lambda: None):
        self.tensor, self.meanwhile = torch.full((300_000,), float(value)), meanwhile

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.meanwhile(), setattr(self, "meanwhile", lambda: None)
        self.tensor.copy_(state["tensor"])


@pytest.mark.parametrize("harm", [damage_record, lambda file: os.truncate(file, 100)])
@pytest.mark.filterwarnings("ignore:Skipping step 2")
def test_an_object_gets_what_was_checked_even_if_the_file_changes(harm, folder):
    with CheckpointManager(folder) as manager:
        for step in 1, 2:
            manager.save(step, {"reader": Reader(step)})
    reader = Reader(0, lambda: harm(folder / "step-000002.pt"))
    step = manager.restore({"reader": reader})
    assert reader.tensor.unique().tolist() == [step]


@pytest.mark.filterwarnings("ignore:Skipping step 2")
def test_so_does_a_module_whose_tensors_are_read_a_second_time(folder, monkeypatch):
    monkeypatch.setattr("ckptio._state.deferred.READ_AT_ONCE_BYTES", 0)
    model = nn.Linear(300, 300, bias=False)
    with CheckpointManager(folder) as manager:
        for step in 1, 2:
            nn.init.constant_(model.weight, step)
            manager.save(step, {"model": model, "first": Reader(0)})
    first = Reader(0, lambda: damage_record(folder / "step-000002.pt"))
    assert manager.restore({"first": first, "model": model.double()}) == 1
    assert model.weight.unique().tolist() == [1]


class ByManager:
    name = "step-{:06d}.pt"

    def __init__(self, folder, mirror):
        self._manager = CheckpointManager(folder, mirror=mirror, keep_every="1h", **BEST)
        self.step = self._manager.restore({}) or 0

    def save(self, step, losses):
        self._manager.save(step, {}, {"loss": losses[step]})
        self._manager.close()


class ByTrainer:
    """Makes the calls that a prepared Trainer makes of its folder."""

    name = "checkpoint-{}"

    def __init__(self, folder, mirror):
        self._folder = OutputFolder(locate(folder), locate(mirror), [].append, feeds_mirror=True)
        self._folder.open()
        step = self._folder.newest(float("inf"))
        self._folder.start_from(step, 2)
        self.step = step or 0

    def save(self, step, losses):
        staged = self._folder.staged(step)
        for name in "trainer_state.json", "weights":
            staged.child(name).put(2, lambda write: write([b"{}"]))
        Sealer().seal(staged)
        self._folder.begin_save()
        self._folder.commit(step)
        self._folder.prune(TotalLimit(2, step, min(losses, key=losses.get)))
        self._folder.writer.finish()
        self._folder.close()


def digest(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return path.exists() and [hashlib.sha256(each.read_bytes()).digest() for each in files]


@pytest.mark.parametrize("driver", [ByManager, ByTrainer])
@pytest.mark.slow
def test_while_a_step_has_a_sound_copy_a_restore_finds_it(driver, remote, tmp_path, monkeypatch):
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies
    places = tmp_path / "local", remote.folder
    harms = st.tuples(st.sampled_from(places), st.integers(0, 5), st.sampled_from("ftd"))
    rounds = st.tuples(st.integers(0, 99), st.lists(harms, max_size=2), st.integers(-2, 2))
    real_time = time.time
    warnings.simplefilter("ignore")

    def harm(place, choice, how):
        steps = sorted(
            each for each in place.glob(driver.name[:5] + "*") if "stale" not in each.name
        )
        path = steps and steps[choice % len(steps)]
        if not path or how == "d":
            return path and LocalStore(str(path)).remove()
        file = path / "weights" if path.is_dir() else path
        if how == "t" or file.stat().st_size < 10:
            return os.truncate(file, 1)
        return flip_bit(file, record_spans(file)["data.pkl"][next(flips) % 5])

    @hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @hypothesis.given(st.lists(rounds, max_size=8))
    def check(script):
        def sound():
            copies = ((n, place / driver.name.format(n)) for n in written for place in places)
            return {n for n, path in copies if digest(path) == written[n]}

        for place in places:
            shutil.rmtree(place, ignore_errors=True)
        written, losses = {}, {}
        for loss, harms, hours in script:
            monkeypatch.setattr(time, "time", lambda hours=hours: real_time() + hours * 3600)
            run = driver(*places)
            assert run.step == max(before := sound(), default=0)
            losses = {n: losses[n] for n in before} | {run.step + 1: loss}
            run.save(step := run.step + 1, losses)
            written[step] = digest(places[0] / driver.name.format(step))
            assert digest(places[1] / driver.name.format(step)) == written[step]
            assert min(losses[n] for n in sound() if n in losses) == min(losses.values())
            for each in harms:
                harm(*each)
            if not sound():
                return

    flips = itertools.count()
    check()
