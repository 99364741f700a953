"""The example of a long run: a kill and a lost disk change no bit, with an evaluator beside it."""

import re
import shutil

import pytest

import ckptio
from testkit.kill import Child, run_python
from testkit.manual import ROOT

pytest.importorskip("sklearn")

SCRIPT = ROOT / "docs/examples/long_run.py"


@pytest.mark.slow
def test_a_run_goes_on_from_minio_after_its_machine_is_lost(s3, tmp_path):
    bucket, folder = s3.new_bucket(), tmp_path / "run"
    mirror = ckptio.CheckpointManager(f"{bucket}/run", monitor="accuracy", mode="max")
    with Child(SCRIPT, "evaluate", f"{bucket}/run") as evaluator:
        with Child(SCRIPT, "train", folder, f"{bucket}/run") as trainer:
            trainer.kill_when(mirror.steps)
        shutil.rmtree(folder)
        resumed = run_python(SCRIPT, "train", folder, f"{bucket}/run")
        evaluator.wait_for("step 1200: accuracy")
    calm = run_python(SCRIPT, "train", tmp_path / "calm", f"{bucket}/calm")
    assert 0 < int(re.search(r"after step (\d+)", resumed)[1]) < 1200
    assert re.search(r"weights: \w+", resumed)[0] == re.search(r"weights: \w+", calm)[0]
    assert "Warning" not in resumed
    assert {500, 1000, 1200} <= set(mirror.steps())
    assert mirror.metrics(mirror.best_step())["accuracy"] > 0.85
