"""ResumableLoader under real signals and real ranks. The runs are in loader_runs.py."""

import ast
import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

import ckptio
from testkit.kill import Child, run_ranks
from testkit.waiting import wait_until

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.slow
needs_sender = pytest.mark.skipif(
    not hasattr(signal, "sigtimedwait"), reason="a worker can't tell who sent a signal"
)

SCRIPT = Path(__file__).with_name("loader_runs.py")


def wait_for_workers(run):
    """Return the workers, once they have given a batch."""
    run.wait_for(" .\n")
    return [
        psutil.Process(int(pid)) for pid in re.search(r"workers (.*) \.", run.output)[1].split()
    ]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_end(workers):
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not any(map(is_alive, workers)))
    for worker in (left := list(filter(is_alive, workers))):
        worker.kill()
    assert (len(workers), left) == (2, [])


@needs_sender
@pytest.mark.parametrize(
    ("method", "name", "order"),
    [
        ("fork", "SIGTERM", "workers first"),
        ("spawn", "SIGUSR1", "manager first"),
        ("forkserver", "SIGTERM", "manager first"),
    ],
)
def test_a_signal_to_the_whole_group_lets_the_loop_save(tmp_path, method, name, order):
    with Child(SCRIPT, "stopped", tmp_path, method, name, order) as run:
        workers = wait_for_workers(run)
        os.killpg(run.pid, signal.Signals[name])
        assert run.wait() == 0, run.output
        assert "unexpectedly" not in run.output
    assert ckptio.CheckpointManager(tmp_path).steps() == [1]
    assert_end(workers)


@needs_sender
def test_a_worker_that_is_still_starting_survives_the_signal(tmp_path):
    with Child(SCRIPT, "stopped", tmp_path, "spawn", "SIGTERM", "manager first") as run:
        # The first child is Python's resource tracker.
        run.wait_until(lambda: len(psutil.Process(run.pid).children()) > 1)
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait() == 0, run.output
    assert ckptio.CheckpointManager(tmp_path).steps() == [1]


@needs_sender
def test_workers_end_when_their_parent_is_killed(tmp_path):
    with Child(SCRIPT, "stopped", tmp_path, "fork", "SIGTERM", "manager first") as run:
        workers = wait_for_workers(run)
    assert_end(workers)


def samples(output, label):
    lines = re.findall(rf"(?m)^{label} (.*)", output)
    return [sample for line in lines for sample in ast.literal_eval(line)]


def test_ranks_resume_exactly_and_another_number_of_them_finishes_the_epoch(tmp_path):
    first, again, three = (run_ranks(n, SCRIPT, "ranked", tmp_path, 3) for n in (2, 2, 3))
    for whole, resumed in zip(first, again, strict=True):
        assert (samples(resumed, "before"), len(samples(resumed, "after"))) == ([], 6)
        assert samples(resumed, "after") == samples(whole, "after")
    seen = [samples(each, "before") for each in first] + [samples(each, "after") for each in three]
    assert sorted(index for each in seen for index, _ in each) == list(range(24))
