"""SIGTERM with default settings. The scenarios are in terminated_runs.py."""

import json
import signal
from pathlib import Path

import pytest

from testkit.kill import run_python

TERMINATED = -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.compat
@pytest.mark.skipif(not hasattr(signal, "sigtimedwait"), reason="a worker can't tell the sender")
def test_each_process_ends_as_it_should_and_leaves_its_steps(tmp_path):
    output = run_python(Path(__file__).with_name("terminated_runs.py"), tmp_path)
    (line,) = [each for each in output.splitlines() if each.startswith("{")]
    assert json.loads(line) == {
        "saves_and_ends": [TERMINATED, [7]],
        "waits_for_a_pending_write": [TERMINATED, [3]],
        "waits_for_both_managers": [TERMINATED, [7]],
        "ends_at_the_deadline": [TERMINATED, [2]],
        "ends_at_a_second_signal": [TERMINATED, [2]],
        "leaves_the_programs_handler_alone": [0, [10, 20]],
        "also_one_that_comes_later": [0, [10, 20]],
        "stop_signals_keep_their_meaning": [0, [7]],
        "leaves_nothing_after_close": [0, [10, 20]],
        "a_child_does_not_inherit_it": [0, [10, 20]],
        "forked_validation": [TERMINATED, [7]],
        "spawned_validation": [TERMINATED, [7]],
        "validation_with_stop_signals": [0, [7]],
    }, output
