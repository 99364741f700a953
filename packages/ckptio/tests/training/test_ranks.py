"""Many ranks, as real gloo processes on the CPU. The scenarios are in ranked_runs.py."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptio
import ckptio.distributed
from ckptio._base import memory
from ckptio._cli import main
from ckptio._format.pickles.pickling import capture
from ckptio._step.chunks import cut_out
from testkit.archives import flip_bit
from testkit.compare import assert_identical
from testkit.kill import run_ranks, start_ranks
from testkit.marks import needs_fsdp

SCRIPT = Path(__file__).with_name("ranked_runs.py")


@pytest.mark.slow
def test_ranks_agree_get_their_own_entries_and_fail_together(tmp_path):
    run_ranks(2, SCRIPT, "replicated", tmp_path)
    assert torch.load(tmp_path / "run" / "step-000001.pt")["seen"] == [0]
    state = {"seen": None, "rng": ckptio.RNGState()}
    with pytest.warns(UserWarning, match="for 2 ranks, and there are 1"):
        assert ckptio.CheckpointManager(tmp_path / "run").restore(state) == 1


@pytest.mark.slow
@pytest.mark.compat
def test_ranks_see_the_same_steps_after_a_background_save_and_refuse_together(tmp_path):
    assert all("done" in output for output in run_ranks(2, SCRIPT, "agreeing", tmp_path))


@needs_fsdp
@pytest.mark.slow
def test_ranks_go_on_between_micro_batches_from_a_nested_state(tmp_path):
    outputs = run_ranks(2, SCRIPT, "between_micro_batches", tmp_path)
    assert all("done" in output for output in outputs)


@pytest.mark.slow
def test_sigterm_to_one_rank_has_all_save_and_end(tmp_path):
    with start_ranks(2, SCRIPT, "terminated", tmp_path) as ranks:
        assert [each.wait() for each in ranks] == [-signal.SIGTERM] * 2, ranks[0].output
    (step,) = ckptio.CheckpointManager(tmp_path).steps()
    assert step > 5


@needs_fsdp
@pytest.mark.slow
def test_a_sharded_step_is_written_while_training_goes_on_and_a_failed_one_is_freed(tmp_path):
    outputs = run_ranks(2, SCRIPT, "sharded_in_the_background", tmp_path)
    assert all("done" in output for output in outputs)


@needs_fsdp
@pytest.mark.slow
def test_fsdp_restores_a_quantized_optimizer_across_wrappers_and_around_a_new_head(tmp_path):
    pytest.importorskip("torchao")  # The ranks need it.
    assert all("done" in output for output in run_ranks(2, SCRIPT, "sharded_wrappers", tmp_path))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@needs_fsdp
@pytest.mark.slow
@pytest.mark.compat
def test_fsdp_resumes_exactly_and_loads_on_other_numbers_of_ranks(tmp_path):
    run_ranks(2, SCRIPT, "sharded", tmp_path)
    steps = ["step-000002", "step-000003.stale", "step-000004"]
    assert sorted(os.listdir(tmp_path)) == [".ckptio", "expected.pt", *steps]
    for count in 1, 3:
        run_ranks(count, SCRIPT, "reshard", tmp_path)
    plain = {"model": {"0.weight": torch.empty(7, 4)}, "scheduler": {"last_epoch": 0}}
    dcp.load(plain, checkpoint_id=tmp_path / "step-000004")
    assert_identical(plain["model"]["0.weight"], torch.load(tmp_path / "expected.pt")["0.weight"])
    assert plain["scheduler"] == {"last_epoch": 4}


@needs_fsdp
@pytest.mark.slow
def test_fsdp_on_s3(s3):
    folder = f"{s3.new_bucket()}/run"
    run_ranks(2, SCRIPT, "sharded", folder)
    assert ckptio.CheckpointManager(folder).steps() == [2, 4]


@needs_fsdp
@pytest.mark.slow
def test_a_sharded_run_with_a_clock_a_mirror_frozen_weights_and_nan(s3, tmp_path):
    mirror = f"{s3.new_bucket()}/run"
    run_ranks(2, SCRIPT, "long_run", f"{tmp_path / 'run'},{mirror}")
    assert ckptio.CheckpointManager(mirror).steps() == [2, 4, 5]
    assert main(["verify", mirror]) == main(["convert", mirror, str(tmp_path / "whole.pt")]) == 0
    whole, expected = torch.load(tmp_path / "whole.pt"), torch.load(tmp_path / "run.pt")
    for key in "0.weight", "0.bias", "2.weight", "3.bias":
        assert_identical(whole["model"][key], expected[key])
    assert_identical(whole["optimizer"]["state"]["2.weight"]["exp_avg"], expected["2.exp_avg"])


@pytest.mark.slow
@pytest.mark.parametrize("store", ["disk", "s3"])
def test_of_two_sharded_writers_one_is_refused_and_a_whole_step_stays(store, request, tmp_path):
    parent = request.getfixturevalue("s3").new_bucket() if store == "s3" else tmp_path
    run_ranks(4, SCRIPT, "two_writers", f"{parent}/run")


@pytest.mark.slow
def test_a_sharded_saves_requests_do_not_grow_with_the_steps_kept(s3):
    run_ranks(2, SCRIPT, "s3_requests", f"{s3.new_bucket()}/run")


@needs_fsdp
@pytest.mark.slow
def test_a_rank_killed_in_a_save_leaves_the_old_checkpoint_and_hangs_nobody(tmp_path):
    with start_ranks(2, SCRIPT, "killed", tmp_path) as (first, second):
        second.kill_when(lambda: "in the save" in second.output)
        assert first.wait() == 1
    run_ranks(2, SCRIPT, "after_the_kill", tmp_path)
    assert len(os.listdir(tmp_path / "a")) == 3


@pytest.mark.slow
@pytest.mark.compat
def test_exact_resume_holds_under_ddp(tmp_path):
    pytest.importorskip("torchdata")  # The ranks need it.
    assert all("done" in output for output in run_ranks(2, SCRIPT, "lightning", tmp_path))


def test_any_damage_to_a_sharded_folder_leaves_the_state_right_or_untouched(device, path):
    saved = {"w": torch.arange(30.0, device=device), "more": {"n": 5, "t": [torch.ones(2)]}}
    ckptio.distributed.save(saved, path)
    refusals = 0
    for file in path.iterdir():
        for offset in range(0, file.stat().st_size, 23):
            flip_bit(file, offset)
            state = {"w": torch.zeros(30, device=device), "more": None}
            try:
                ckptio.distributed.restore(state, path)
                assert_identical(state, saved)
            except ckptio.CorruptCheckpointError:
                assert not state["w"].any()
                refusals += 1
            flip_bit(file, offset)
    assert refusals > 50


def test_a_shard_that_is_a_view_is_saved_alone_and_not_cloned(device, path):
    base = torch.randn(1000, 100, device=device)
    state = {"rows": base[10:20], "columns": base[:, :3]}
    rows, columns = (capture(cut_out(each)) for each in state.values())
    assert memory.storage_address(rows.blobs[0]) == base[10].data_ptr()
    assert isinstance(columns.blobs[0], memoryview)  # It is gathered on the host.
    ckptio.distributed.save(state, path)
    assert sum(file.stat().st_size for file in path.iterdir()) < base.nbytes / 10
    ckptio.distributed.restore(loaded := {k: torch.zeros_like(v) for k, v in state.items()}, path)
    assert all(torch.equal(loaded[name], state[name]) for name in state)


def test_an_uncommitted_step_does_not_count_and_only_its_shards_are_cleared(path):
    for step in 5, 6:
        ckptio.distributed.save({"w": torch.ones(1)}, folder := path.with_name(f"step-00000{step}"))
        (folder / ".metadata").unlink()
    (folder / "notes.json").write_text("mine")
    with ckptio.CheckpointManager(path.parent) as manager:
        assert manager.restore({}) is None
        manager.save(1, {})
    left = sorted(str(file.relative_to(path.parent)) for file in path.parent.rglob("*"))
    assert left == ["step-000001.pt", "step-000006", "step-000006/notes.json"]
