"""What accelerate and Fabric have prepared, in a manager's state."""

import pickle

import pytest
import torch

pytest.importorskip("accelerate")
pytest.importorskip("torchdata")

import ckptio
from testkit.compare import assert_identical
from testkit.kill import run_ranks

from . import prepared_runs
from .prepared_runs import CASES, build, inexact_steps, train

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:.*(set_vital|fork|GPU available|LeafSpec)",
        "error:.*(resume exactly|bit for bit|bit-identical)",
    ),
]
frameworks = pytest.mark.parametrize("framework", ["accelerate", "fabric"])


@frameworks
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
@pytest.mark.compat
def test_a_resume_from_inside_or_between_epochs_is_exact(framework, case, tmp_path, device):
    assert inexact_steps(framework, CASES[case], tmp_path, device)[0] == []


@frameworks
@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("resumable")])
def test_a_resumable_loader_changes_nothing_in_a_run(framework, case, device):
    prepared_runs.check_same_as_bare(framework, CASES[case], device)


@pytest.mark.parametrize("case", prepared_runs.DOUBTFUL)
@pytest.mark.slow
@pytest.mark.compat
def test_a_dispatcher_or_a_stream_warns_exactly_where_it_is_inexact(case, tmp_path, device):
    prepared_runs.check_warnings(prepared_runs.DOUBTFUL[case], tmp_path, device)


@frameworks
@pytest.mark.slow
def test_on_two_ranks_too(framework, tmp_path):
    assert len(run_ranks(2, prepared_runs.__file__, framework, tmp_path)) == 2


@frameworks
def test_a_loader_with_no_state_is_refused_by_its_key(framework, tmp_path, device):
    state, _ = build(framework, {"plain": True}, device)
    with pytest.raises(TypeError, match=r"state\['loader'\].*ResumableLoader"):
        ckptio.CheckpointManager(tmp_path).save(1, state)


def test_random_samples_that_accelerate_loads_ahead_get_a_warning(tmp_path, device):
    train("accelerate", {"noise": True}, tmp_path, device=device)
    with pytest.warns(UserWarning, match="from step 2 is not the old run"):
        train("accelerate", {"noise": True}, tmp_path, resume=2, device=device)


def test_an_order_that_was_drawn_before_the_first_restore_gets_a_warning(tmp_path, device):
    state, _ = build("accelerate", {}, device)
    with ckptio.CheckpointManager(tmp_path) as manager:
        for step, _ in zip([1, 2], state["loader"], strict=False):
            manager.save(step, state)
        with pytest.warns(UserWarning, match="Call restore before the loop"):
            manager.restore(build("accelerate", {}, device)[0])


def test_the_manager_leaves_accelerates_order_as_it_is(tmp_path, device):
    def epochs(restore):
        torch.manual_seed(0)
        state, _ = build("accelerate", {}, device)
        restore(state)
        return [list(state["loader"]) for _ in range(2)], torch.rand(1)

    assert_identical(epochs(ckptio.CheckpointManager(tmp_path).restore), epochs(len))


def test_a_state_of_accelerates_own_still_loads_with_a_warning(tmp_path, device):
    loader = build("accelerate", {"shuffle": False}, device)[0]["loader"]
    batches = iter(loader)
    next(batches)
    with ckptio.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"loader": loader.state_dict()})
        resumed = build("accelerate", {"shuffle": False}, device)[0]["loader"]
        with pytest.warns(UserWarning, match="without its epoch"):
            manager.restore({"loader": resumed})
    assert_identical(list(resumed), list(batches))


@frameworks
def test_a_resumable_loader_still_does_the_wrappers_work(framework, device):
    loader = build(framework, {"resumable": True}, device)[0]["loader"]
    assert {batch.device.type for batch in loader} == {device}
    assert len(loader) == 7


def test_accumulation_steps_at_the_end_of_a_resumable_loaders_epoch(device):
    state, train_on = build("accelerate", CASES["resumable, accumulating"], device)
    assert [train_on(batch) for batch in state["loader"]] == [0, 0, 1, 0, 0, 1, 1]


def test_a_resumable_loader_around_fabrics_pickles(device):
    loader = build("fabric", {"resumable": True}, device)[0]["loader"]
    next(batches := iter(loader))
    copied, rng = pickle.loads(pickle.dumps(loader)), torch.get_rng_state()
    rest = list(batches)
    torch.set_rng_state(rng)
    assert_identical(list(copied), rest)
