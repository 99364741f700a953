"""Run by test_kills.py: `python long_runs.py FOLDER EXAMPLES`.

Hypothesis drives a trainer in a forked process through saves, SIGKILLs, restarts, going back, a
follower, outages of the mirror and lost disks. Each save has a serial number, so a restore shows
both a lost step and an abandoned one that has come back.
"""

import itertools
import logging
import multiprocessing
import shutil
import sys
import time
import warnings
from pathlib import Path

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ckptio import CheckpointManager
from ckptio._run import mirror as mirroring
from testkit.outage import Remote

ROOT = Path(sys.argv[1])
LOCAL, REMOTE = ROOT / "local", Remote(ROOT / "remote")
KEEP_EVERY = 4
mirroring.FIRST_RETRY_SECONDS = 0.005
warnings.filterwarnings("ignore", ".*mirror")
warnings.filterwarnings("error", "Skipping")
logging.disable()


def new_state():
    base = torch.nn.Linear(1, 1).requires_grad_(False)
    return {"base": base, "serials": None, "ballast": torch.zeros(50_000)}


def restore(manager, step=None):
    """Return the serial number of each step that has led to the restored one."""
    if manager.restore(state := new_state(), step) is None:
        return {}
    assert state["base"].bias == max(state["serials"].values()) // 5
    return state["serials"]


def serve(pipe, options):
    manager = CheckpointManager(LOCAL, mirror=REMOTE, keep_every=KEEP_EVERY, **options)
    state = new_state()
    state["base"].weight.fill_(1)

    def save(serials):
        state["base"].bias.fill_(max(serials.values()) // 5)  # The shared file changes at times.
        manager.save(max(serials), state | {"serials": serials})

    calls = {"save": save, "restore": lambda step: restore(manager, step)}
    while True:
        name, *arguments = pipe.recv()
        try:
            pipe.send((calls.get(name) or getattr(manager, name))(*arguments))
        except Exception as error:
            pipe.send(error)


class LongRun(RuleBasedStateMachine):
    @initialize(keep_last=st.integers(1, 3), frozen_once=st.booleans(), background=st.booleans())
    def begin(self, **options):
        REMOTE.is_down = False
        for folder in LOCAL, REMOTE.folder:
            shutil.rmtree(folder, ignore_errors=True)
        self.options, self.counter = options, itertools.count(1)
        self.committed, self.mirrored = {}, {}  # The serials that are known to be there, by step.
        self.process = self.following = None
        self.start()

    def call(self, *message):
        self.pipe.send(message)
        assert self.pipe.poll(60)
        if isinstance(result := self.pipe.recv(), Exception):
            raise result
        return result

    def start(self):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.options))
        self.process.start()
        try:
            self.serials = self.call("restore", None)
        except ConnectionError:
            assert REMOTE.is_down
            assert not CheckpointManager(LOCAL).steps()
            REMOTE.is_down = False
            self.stop()
            self.start()
            return
        except FileNotFoundError as error:  # The disk was lost just as the mirror went back.
            assert "set aside" in str(error)  # noqa: PT017
            assert not self.committed
            self.stop()
            self.begin(**self.options)
            return
        assert max(self.serials.values(), default=0) >= max(self.committed.values(), default=0)
        self.is_saved = False

    def stop(self):
        self.process.kill()
        self.process.join()

    def teardown(self):
        self.end_following()
        self.stop()

    def keep_only(self, is_wanted):
        self.committed = {step: each for step, each in self.committed.items() if is_wanted(step)}
        self.mirrored = {step: each for step, each in self.mirrored.items() if is_wanted(step)}

    @rule(count=st.integers(1, 4), waits=st.booleans())
    def save(self, count, waits):
        position = max(self.serials, default=0)
        self.keep_only(lambda step: step <= position)
        for step in range(position + 1, position + count + 1):
            self.serials = self.serials | {step: next(self.counter)}
            self.call("save", self.serials)
            if waits:
                self.call("wait")
                self.committed[step] = self.serials[step]
        self.is_saved = waits

    @rule(delay=st.sampled_from([0, 0.001, 0.003, 0.01]), loses_the_disk=st.booleans())
    def kill_in_a_save(self, delay, loses_the_disk):
        position = max(self.serials, default=0)
        self.keep_only(lambda step: step <= position)
        self.pipe.send(("save", self.serials | {position + 1: next(self.counter)}))
        time.sleep(delay)
        self.stop()
        if loses_the_disk:
            self.end_following()
            shutil.rmtree(LOCAL, ignore_errors=True)
            self.committed = dict(self.mirrored)
        self.start()

    @rule()
    def close_and_restart(self):
        try:
            self.call("close")
        except OSError:
            assert REMOTE.is_down
        else:
            if self.is_saved:
                self.mirrored = dict(self.committed)
        self.stop()
        self.start()

    # Hypothesis must draw the same whatever a kill's timing was, so no rule has a precondition.
    @rule(choice=st.integers(0, 9), has_outage=st.booleans(), waits=st.booleans())
    def go_back(self, choice, has_outage, waits):
        if milestones := [step for step in self.committed if step % KEEP_EVERY == 0]:
            self.end_following()
            REMOTE.is_down = False
            if has_outage:  # The mirror then has later steps, and never learns they are stale.
                self.save(2, waits=True)
                self.close_and_restart()
            self.serials = self.call("restore", step := milestones[choice % len(milestones)])
            assert self.serials[step] == self.committed[step]
            REMOTE.is_down = has_outage
            self.save(1, waits=waits)
            if has_outage and choice % 2:
                self.stop()
                REMOTE.is_down = False
                self.start()

    @rule()
    def switch_the_mirror(self):
        REMOTE.is_down = not REMOTE.is_down

    @rule()
    def follow(self):
        self.save(1, waits=True)
        self.end_following()
        self.following = CheckpointManager(LOCAL).follow(timeout=0)
        self.held = next(self.following)
        assert self.held == max(self.serials)

    def end_following(self):
        if self.following:
            self.following.close()
        self.following = None

    @invariant()
    def no_step_is_lost(self):
        local = CheckpointManager(LOCAL)
        if self.following:
            assert max(restore(local, self.held)) == self.held
        for step, serial in self.committed.items():
            if step % KEEP_EVERY == 0 and step not in self.mirrored:
                assert restore(local, step)[step] == serial
        for step, serial in self.mirrored.items():
            if step % KEEP_EVERY == 0 and not REMOTE.is_down:
                assert restore(CheckpointManager(REMOTE), step)[step] == serial


LongRun.TestCase.settings = settings(
    max_examples=int(sys.argv[2]),
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # A kill's timing does not repeat, so shrinking can't work.
    suppress_health_check=list(HealthCheck),
)
LongRun.TestCase().runTest()
print("no step was lost")
