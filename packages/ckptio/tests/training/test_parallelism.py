"""Every rank gets back what it had. The scenarios, in parallel_runs.py, fork real gloo ranks."""

from pathlib import Path

import pytest

from testkit.kill import run_python
from testkit.marks import needs_fsdp

SCRIPT = Path(__file__).with_name("parallel_runs.py")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("ddp_on_three_ranks_is_exact", marks=pytest.mark.compat),
        pytest.param("zero_is_exact_and_loads_on_other_ranks", marks=pytest.mark.compat),
        pytest.param("fsdp1_is_exact", marks=needs_fsdp),
        pytest.param("one_name_may_have_several_values", marks=needs_fsdp),
        pytest.param("a_pipeline_may_be_cut_anew", marks=needs_fsdp),
        "small_differences_stay_in_one_file_and_large_ones_leave_rank_0",
        "no_process_group_is_needed",
        pytest.param("each_node_may_have_its_own_disk", marks=needs_fsdp),
    ],
)
def test(scenario, tmp_path):
    assert run_python(SCRIPT, scenario, tmp_path).endswith("done\n")
