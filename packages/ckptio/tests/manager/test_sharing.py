"""One writer and any number of readers, in processes of their own."""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
from unittest.mock import Mock

import pytest
import torch

from ckptio import CheckpointManager
from ckptio._storage import leases
from ckptio._storage.local import LocalStore
from testkit.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Other:
    """A manager in a forked process. Calling one of its methods here runs it there."""

    def __init__(self, place, host=None, **options):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=self._serve, args=(theirs, place, host, options))
        self.process.start()
        self.name = f"process {self.process.pid} on {host or socket.gethostname()}"

    def _serve(self, pipe, place, host, options):
        if host:
            socket.gethostname = lambda: host
        manager = CheckpointManager(place, background=False, **options)
        following = manager.follow()
        extras = {"next": following.__next__, "fork": lambda: os.fork() or time.sleep(60)}
        while True:
            name, arguments = pipe.recv()
            try:
                pipe.send((extras.get(name) or getattr(manager, name))(*arguments))
            except Exception as error:
                pipe.send(error)

    def __getattr__(self, name):
        def call(*arguments):
            self._pipe.send((name, arguments))
            assert self._pipe.poll(60)
            if isinstance(result := self._pipe.recv(), Exception):
                raise result
            return result

        return call

    def kill(self):
        self.process.kill()
        wait_until(lambda: not self.process.is_alive())


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    """The expiry stays long. On a busy machine, a short one would end a live process's lease."""
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.1)


@pytest.fixture
def other():
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            stack.callback((started := Other(*arguments, **options)).kill)
            return started

        yield start


@pytest.fixture(params=["a lock", "a lease", "s3", "az", "gs"])
def place(request, folder):
    if request.param not in ("a lock", "a lease"):
        return f"{request.getfixturevalue(request.param).new_bucket()}/run"
    return folder if request.param == "a lock" else request.getfixturevalue("remote")


def save(manager, *steps):
    for step in steps:
        manager.save(step, {"n": step})
    manager.wait()


def test_an_evaluator_that_saves_is_refused_and_the_trainer_goes_on(place, other):
    save(trainer := other(place), 1, 2, 3)
    for step in 2, 3:
        with CheckpointManager(place) as evaluator:
            evaluator.restore({}, step)
            with pytest.raises(
                FileExistsError, match=f"being written by {trainer.name}.*add_metrics"
            ):
                evaluator.save(step, {}, {"accuracy": 1})
    save(trainer, 4)
    assert trainer.steps() == [2, 3, 4]


def test_a_lock_refuses_a_requeued_job(folder, other):
    save(first := other(folder), 11)
    with CheckpointManager(folder, keep_last=1) as second:
        second.restore({})
        with pytest.raises(FileExistsError, match=first.name):
            second.save(12, {})
        first.close()
        save(second, 12)
    assert os.listdir(folder) == ["step-000012.pt"]


def test_on_a_store_the_requeued_job_takes_over_and_the_old_one_is_told(remote, other):
    save(first := other(remote, "elsewhere", keep_last=1), 11)
    with CheckpointManager(remote) as second:
        second.restore({})
        save(second, 14)
        with pytest.raises(FileExistsError, match=f"taken over by process {os.getpid()} on"):
            first.save(13, {})
        assert second.steps() == [11, 14]
    with pytest.raises(FileExistsError, match="Another writer has saved step 14"):
        first.save(13, {})


def test_a_writer_that_is_taken_over_during_its_write_deletes_nothing(remote, other, disk):
    second = other(remote)
    second.steps()
    with CheckpointManager(remote, keep_last=1) as first:
        save(first, 1)
        second.restore({})
        disk.only, disk.before_write = "step-000005", lambda: save(second, 2)
        first.save(5, {})
        with pytest.raises(FileExistsError, match=second.name):
            first.wait()
    assert first.steps() == [1, 2, 5]


def test_an_old_machine_stops_once_a_new_one_writes_to_its_mirror(folder, remote, other):
    second = other(folder.with_name("new"), "elsewhere", mirror=remote)
    first = CheckpointManager(folder, mirror=remote)
    save(first, 1)
    wait_until(CheckpointManager(remote).steps)
    assert second.restore({}) == 1
    save(second, 2)
    wait_until(lambda: CheckpointManager(remote).steps() == [1, 2])
    save(first, 3)
    with pytest.raises(FileExistsError, match=second.name):
        first.close()
    assert CheckpointManager(remote).steps() == [1, 2]


@pytest.mark.parametrize("host", [None, "elsewhere"])
@pytest.mark.slow
def test_a_dead_owner_does_not_block_a_restart_that_goes_back(host, place, other, monkeypatch):
    save(first := other(place, host), 1, 2, 3)
    first.kill()
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 2)
    with CheckpointManager(place) as second:
        second.restore({}, 1)
        save(second, 2)
        assert second.steps() == [1, 2]


def test_a_forked_worker_that_outlives_the_run_does_not_hold_the_lock(folder, other):
    save(first := other(folder), 1)
    worker = first.fork()
    try:
        first.kill()
        with CheckpointManager(folder) as second:
            save(second, 2)
            assert second.steps() == [1, 2]
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_new_manager_in_the_same_process_takes_over(place):
    save(old := CheckpointManager(place), 1, 2)
    with CheckpointManager(place) as new:
        new.restore({}, 1)
        save(new, 2)
        with pytest.raises(FileExistsError, match="taken over"):
            save(old, 3)
        old.close()
        save(new, 4)
        assert new.steps() == [1, 2, 4]


def test_a_followers_step_stays_until_the_body_ends_and_its_score_counts(place, other):
    trainer = other(place, keep_last=1, keep_best=1, monitor="accuracy", mode="max")
    evaluator, seen = CheckpointManager(place), []
    save(trainer, 1)
    for step in evaluator.follow(timeout=0):
        if step < 7:
            save(trainer, step + 1, step + 2)
        assert evaluator.restore(state := {"n": None}, step) == state["n"]
        evaluator.add_metrics(step, {"accuracy": torch.tensor(0.75 if step == 3 else 0.5)})
        seen.append(step)
    trainer.close()
    assert (seen, trainer.steps(), trainer.best_step()) == ([1, 3, 5, 7], [3, 7], 3)
    assert evaluator.metrics(3) == {"accuracy": 0.75}


def test_a_follower_waits_for_a_run_that_has_not_begun(folder):
    def train():
        with CheckpointManager(folder / "new") as trainer:
            save(trainer, 1)

    threading.Timer(0.1, train).start()
    assert next(CheckpointManager(folder / "new").follow(timeout=30)) == 1
    assert list(CheckpointManager(folder / "never").follow(timeout=0.05)) == []
    assert os.listdir(folder) == ["new"]


def test_a_stop_signal_ends_the_following(folder):
    with CheckpointManager(folder, stop_signals=signal.SIGUSR1) as manager:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        assert list(manager.follow()) == []


@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_a_hold_lasts_as_long_as_its_follower(host, folder, other):
    follower = other(folder, host)
    with CheckpointManager(folder, keep_last=1) as trainer:
        save(trainer, 1)
        assert follower.next() == 1
        (hold,) = folder.glob(".ckptio/hold-*")
        os.utime(hold, (0, 0))
        wait_until(lambda: hold.stat().st_mtime)  # It is renewed.
        save(trainer, 2)
        assert trainer.steps() == [1, 2]
        follower.kill()
        if host:  # Only the lease's age shows that a process on another host has ended.
            os.utime(hold, (0, time.time() - leases.EXPIRY_SECONDS))
        save(trainer, 3)
    assert os.listdir(folder) == ["step-000003.pt"]


def test_a_follower_without_write_access_is_warned(folder, monkeypatch):
    with CheckpointManager(folder) as trainer:
        save(trainer, 1)

    def deny(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(LocalStore, "put", deny)
    with pytest.warns(UserWarning, match="may be deleted"):
        assert list(trainer.follow(timeout=0)) == [1]


def test_the_score_of_an_abandoned_step_is_not_given_to_its_successor(folder):
    with CheckpointManager(folder) as manager:
        save(manager, 1, 2)
        for value in 1, 2:
            manager.add_metrics(2, {"accuracy": value})
        assert manager.metrics(2) == {"accuracy": 2}
        manager.restore({}, 1)
        save(manager, 2)
        assert manager.metrics(2) == {}
        with pytest.raises(FileNotFoundError, match="no step 9"):
            manager.add_metrics(9, {"accuracy": 1})


@pytest.mark.filterwarnings("error:Skipping")
@pytest.mark.parametrize("request_name", ["open", "list_names"])
def test_restore_looks_again_when_its_step_has_just_gone(request_name, folder, other, monkeypatch):
    save(trainer := other(folder, keep_last=1), 1)
    real, steps = getattr(LocalStore, request_name), [3, 2]

    def overtaken(store, *arguments):
        result = real(store, *arguments)
        if steps:
            save(trainer, steps.pop())
        return result

    monkeypatch.setattr(LocalStore, request_name, overtaken)
    assert CheckpointManager(folder).restore(state := {"n": None}) == state["n"] == 3


def test_a_renewal_that_is_under_way_does_not_bring_a_released_lease_back(remote, monkeypatch):
    manager = CheckpointManager(remote)
    save(manager, 1)
    has_begun, has_ended, touch = threading.Event(), threading.Event(), leases._touch

    def slowly(file):
        has_begun.set()
        time.sleep(0.3)
        touch(file)
        has_ended.set()

    monkeypatch.setattr(leases, "_touch", slowly)
    assert has_begun.wait(30)
    manager.close()
    assert has_ended.wait(30)
    assert os.listdir(remote) == ["step-000001.pt"]


def goes_back(manager):
    manager.restore({}, 1)
    manager.save(2, {})


@pytest.mark.parametrize("difference", ["another PID namespace", "a clock that is ahead"])
def test_a_live_writer_is_not_taken_for_dead(difference, remote, other, monkeypatch):
    first = other(remote)
    for step in 1, 2:
        first.save(step, {})
    if difference == "another PID namespace":
        monkeypatch.setattr(leases, "_this_host", lambda: f"{socket.gethostname()}..pids-1")
        monkeypatch.setattr(os, "kill", Mock(side_effect=ProcessLookupError))
    else:
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 600)
    with pytest.raises(FileExistsError, match=first.name):
        goes_back(CheckpointManager(remote))
    monkeypatch.undo()
    first.save(3, {})


@pytest.mark.parametrize("has_lock", ["first", "second"])
def test_a_writer_with_a_lock_and_one_over_nfs_see_each_other(has_lock, folder, other, monkeypatch):
    with monkeypatch.context() as patch:
        if has_lock == "second":
            patch.setattr(LocalStore, "lock", lambda store: None)
        first = other(folder, host="server")
    for step in 1, 2:
        first.save(step, {})
    if has_lock == "first":
        monkeypatch.setattr(LocalStore, "lock", lambda store: None)
    with pytest.raises(FileExistsError, match=first.name):
        goes_back(CheckpointManager(folder))
    first.save(3, {})


def test_close_waits_for_a_dead_writers_lease_and_then_copies(folder, remote, other, monkeypatch):
    killed = other(remote, host="pod-1")
    killed.save(1, {})
    killed.kill()
    with CheckpointManager(folder) as manager:
        manager.save(2, {})
    with CheckpointManager(folder, mirror=remote) as manager:
        manager.restore({})
        manager._writer._mirror._queue.wait()  # It has seen the lease, and left the mirror alone.
        monkeypatch.setattr(leases, "EXPIRY_SECONDS", 2)
    assert CheckpointManager(remote).steps() == [1, 2]
