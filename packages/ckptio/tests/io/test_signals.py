"""Ctrl-C, and a signal handler that saves, hang no save and damage no file."""

import re
import signal
from pathlib import Path

import pytest
import torch

from testkit.kill import Child, run_python


@pytest.mark.parametrize(("interruption", "outcomes"), [("ctrl_c", "[1, 2]"), ("handler", "[2]")])
@pytest.mark.parametrize(
    "scenario",
    [pytest.param("SaveAsync", marks=pytest.mark.compat), "Manager", "ForegroundManager", "Plugin"],
)
@pytest.mark.slow
def test_an_interruption_at_every_call_boundary(scenario, interruption, outcomes, path):
    script = Path(__file__).with_name("interrupted_runs.py")
    output = run_python(script, scenario, interruption, path.parent)
    boundaries, found = re.search(r"(\d+) boundaries, ending at the steps (.*)", output).groups()
    assert int(boundaries) > 200
    assert found == outcomes


def test_a_real_sigterm_handler_saves_and_the_exit_finishes_it(path):
    script = """
import itertools, signal, sys, ckptio, torch
manager, state = ckptio.CheckpointManager(sys.argv[1], keep_last=1), {"w": torch.zeros(100_000)}
def save_and_exit(*args):
    manager.save(10**9, {"w": torch.ones(100_000)})
    sys.exit(0)
signal.signal(signal.SIGTERM, save_and_exit)
for step in itertools.count():
    manager.save(step, state)
    print("saved", step)
"""
    with Child("-c", script, path.parent) as child:
        child.wait_for("saved 20")
        child.send(signal.SIGTERM)
        assert child.wait() == 0
    (file,) = path.parent.iterdir()
    assert torch.load(file)["w"].all()
