"""Run by test_sigterm.py: `python terminated_runs.py FOLDER`.

It forks once for each scenario, and prints how that process has ended and which steps it has left.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it; here that is done once, ahead of the forks.
from torch.utils.data import DataLoader

import ckptio
from ckptio._manager import termination
from testkit.disk import Disk


def make_state():
    model = torch.nn.Linear(1, 1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def slow_disk():
    disk = Disk()
    disk.before_write = lambda: time.sleep(0.3)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def loop(manager, during=lambda step: step == 7 and terminate()):
    state = make_state()
    for step in range((manager.restore(state) or 0) + 1, 21):
        during(step)
        if manager.should_save(step):
            manager.save(step, state)
            if manager.should_stop():
                return


def saves_and_ends(folder):
    slow_disk()
    with ckptio.CheckpointManager(folder / "local", save_every="10min", mirror=folder) as manager:
        loop(manager)


def waits_for_a_pending_write(folder):
    slow_disk()
    ckptio.CheckpointManager(folder).save(3, make_state())
    terminate()
    time.sleep(600)


def waits_for_both_managers(folder):
    managers = [ckptio.CheckpointManager(each, save_every=50) for each in (folder / "a", folder)]
    for step in range(1, 21):
        if step == 7:
            terminate()
        for manager in managers:
            if manager.should_save(step):
                manager.save(step, {})


def hang_in_native_code(after):
    """A mutex that is locked twice blocks the main thread, so no handler in Python can run."""
    threading.Timer(0.2, after).start()
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def ends_at_the_deadline(folder):
    termination.DEADLINE_SECONDS = 0.3
    with ckptio.CheckpointManager(folder, save_every=2) as manager:
        loop(manager, lambda step: step == 3 and hang_in_native_code(terminate))


def ends_at_a_second_signal(folder):
    termination.DEADLINE_SECONDS = 600

    def twice():
        manager.wait()
        terminate()
        time.sleep(0.2)
        terminate()

    with ckptio.CheckpointManager(folder, save_every=2) as manager:
        loop(manager, lambda step: step == 3 and hang_in_native_code(twice))


def leaves_the_programs_handler_alone(folder):
    signal.signal(signal.SIGTERM, lambda *_: None)
    with ckptio.CheckpointManager(folder, save_every=10) as manager:
        loop(manager)


def also_one_that_comes_later(folder):
    def during(step):
        if step == 2:
            ours = signal.signal(signal.SIGTERM, lambda *arguments: ours(*arguments))
        if step == 7:
            terminate()
            time.sleep(0.1)

    with ckptio.CheckpointManager(folder, save_every=10) as manager:
        loop(manager, during)


def stop_signals_keep_their_meaning(folder):
    with ckptio.CheckpointManager(folder, stop_signals=[signal.SIGTERM]) as manager:
        loop(manager)


def leaves_nothing_after_close(folder):
    start = DataLoader._get_iterator
    with ckptio.CheckpointManager(folder, save_every=10) as manager:
        loop(manager, lambda step: None)
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (signal.SIG_DFL, -1)
    assert DataLoader._get_iterator is start


def a_child_does_not_inherit_it(folder):
    def child(ready):
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            ready.set()
        time.sleep(600)

    def during(step):
        if step == 2:
            context = multiprocessing.get_context("fork")
            process = context.Process(target=child, args=(ready := context.Event(),))
            process.start()
            assert ready.wait(60)
            process.terminate()
            process.join()
            assert process.exitcode == -signal.SIGTERM

    with ckptio.CheckpointManager(folder, save_every=10) as manager:
        loop(manager, during)


def validating(folder, method, **options):
    os.setpgid(0, 0)
    loader = DataLoader(range(30), num_workers=1, multiprocessing_context=method)

    def during(step):
        for number, _ in enumerate(loader if step == 7 else ()):
            if number == 1:
                subprocess.run(["sh", "-c", "kill -TERM 0"], check=False)
                time.sleep(0.2)

    with ckptio.CheckpointManager(folder, save_every=10, **options) as manager:
        loop(manager, during)


SCENARIOS = {
    **{
        each.__name__: each
        for each in (
            saves_and_ends,
            waits_for_a_pending_write,
            waits_for_both_managers,
            ends_at_the_deadline,
            ends_at_a_second_signal,
            leaves_the_programs_handler_alone,
            also_one_that_comes_later,
            stop_signals_keep_their_meaning,
            leaves_nothing_after_close,
            a_child_does_not_inherit_it,
        )
    },
    "forked_validation": lambda folder: validating(folder, "fork"),
    "spawned_validation": lambda folder: validating(folder, "spawn"),
    "validation_with_stop_signals": lambda f: validating(f, "fork", stop_signals=signal.SIGTERM),
}

if __name__ == "__main__":
    outcomes = {}
    for name, scenario in SCENARIOS.items():
        folder = Path(sys.argv[1], name)
        process = multiprocessing.get_context("fork").Process(target=scenario, args=(folder,))
        process.start()
        process.join(60)
        outcomes[name] = process.exitcode, ckptio.CheckpointManager(folder).steps()
        process.kill()
    print(json.dumps(outcomes))
