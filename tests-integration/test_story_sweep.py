"""The whole story: tunecb, schedcb and ckptio in a sweep on S3, through a SIGKILL."""

import io

import pytest
import torch

from testkit.compare import assert_identical, differences
from testkit.kill import Child
from testkit.manual import ROOT

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def test_a_sweep_with_a_killed_trial_ends_bit_identical(s3):
    bucket = s3.new_bucket()
    with Child(ROOT / "docs/examples/sweep_killed.py", f"{bucket}/sweeps", timeout=900) as child:
        assert child.wait() == 0, child.output
        assert child.output.count("SIGKILL after epoch 3, resumed, ran to epoch 6") == 1
        assert "optimizer states, bit for bit" in child.output

    # The same verdict from the stored files, by plain torch. They sort by sweep, then by trial.
    files = sorted(s3.client().glob(f"{bucket}/sweeps/*/*/checkpoint_000005/checkpoint"))
    saved = [torch.load(io.BytesIO(s3.client().cat(file)), weights_only=True) for file in files]
    assert [each["global_step"] for each in saved] == [90] * 4
    weights = [each["state_dict"] for each in saved]
    assert_identical(weights[2:], weights[:2])
    assert differences(weights[0], weights[1])
