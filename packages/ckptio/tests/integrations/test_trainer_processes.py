"""A prepared Trainer in processes of its own: killed, and on two ranks."""

from pathlib import Path

import pytest

pytest.importorskip("accelerate")

from testkit.kill import run_python, run_ranks
from testkit.marks import needs_fsdp

pytestmark = pytest.mark.slow
RUNS = Path(__file__).with_name("trainer_runs.py")


def test_without_transformers_the_extra_is_named():
    with pytest.raises(RuntimeError, match="Install the `transformers` extra"):
        run_python(
            "-c", "import sys; sys.modules['transformers'] = None; import ckptio.transformers"
        )


@pytest.mark.parametrize(
    "setup", [[2], pytest.param([2, "SHARDED_STATE_DICT"], marks=needs_fsdp)], ids=str
)
def test_a_run_that_is_killed_again_and_again_ends_bit_identical(setup, tmp_path):
    assert "bit-identical" in run_python(RUNS, "killed", tmp_path, *setup)


@needs_fsdp
@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_under_fsdp2_it_and_the_stock_trainer_resume_each_other(kind, tmp_path):
    assert all("checked" in output for output in run_ranks(2, RUNS, "sharded", tmp_path, kind))


@pytest.mark.compat
def test_streams_signals_callbacks_and_nodes_on_two_ranks(tmp_path):
    assert all("checked" in output for output in run_ranks(2, RUNS, "ranked", tmp_path))
