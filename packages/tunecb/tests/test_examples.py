"""The sweeps in docs/examples, on real data and a real Ray."""

import re

import pytest

from testkit.kill import Child
from testkit.manual import ROOT

pytestmark = pytest.mark.xdist_group("ray")


def run_example(name, storage):
    with Child(ROOT / "docs/examples" / name, storage, timeout=600) as child:
        assert child.wait() == 0, child.output
        assert float(re.search(r"held-out accuracy ([\d.]+)%", child.output)[1]) > 80
        return child.output


def test_asha_stops_the_weak_trials_and_the_one_with_a_nan(tmp_path):
    output = run_example("sweep_asha.py", tmp_path)
    epochs = {float(lr): int(n) for lr, n in re.findall(r"lr (\S+): (\d+) epochs", output)}
    assert epochs == {1e-2: 8, 1e-3: 2, 1e-4: 2, 1e-5: 2, 1e30: 1}
    assert "best: lr 0.01" in output


def test_after_each_exploit_the_optimizer_runs_with_the_configs_values(tmp_path):
    output = run_example("sweep_pbt.py", tmp_path)
    assert int(re.search(r"After (\d+) exploits, every epoch ran with", output)[1]) > 0
