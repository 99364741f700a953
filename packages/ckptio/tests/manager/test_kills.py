"""Runs that are killed at 20 seeded random moments end as if nothing had happened."""

import os
import re
from pathlib import Path

import pytest
import torch

from testkit.compare import assert_identical
from testkit.kill import run_python


@pytest.mark.parametrize(("kind", "kills"), [("loop", 14), ("lightning", 6)])
@pytest.mark.slow
def test_kills_change_no_bit_and_leave_no_stray_file(kind, kills, device, tmp_path):
    pytest.importorskip("torchdata")  # The runs need it.
    script = Path(__file__).with_name("killed_runs.py")
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    run_python(script, kind, device, calm, 0)
    output = run_python(script, kind, device, killed, kills)
    assert_identical(torch.load(killed / "outcome.pt"), torch.load(calm / "outcome.pt"))
    assert sorted(os.listdir(killed / "run")) == sorted(os.listdir(calm / "run"))
    # A run that started from scratch each time would end the same, so check that it resumed.
    assert len(re.findall(r"^step 1$", output, re.MULTILINE)) <= kills // 4 + 1
    assert "is not the old run" not in output


@pytest.mark.slow
def test_no_mix_of_kills_outages_lost_disks_and_going_back_loses_a_step(tmp_path):
    pytest.importorskip("hypothesis")  # The runs need it.
    assert "no step was lost" in run_python(Path(__file__).with_name("long_runs.py"), tmp_path, 20)
