"""A run that goes NaN is told so, and keeps its last good step."""

import functools
import math
import warnings

import pytest
import torch
from torch import nn

from ckptio import CheckpointManager

pytestmark = pytest.mark.filterwarnings("error:Step .* has NaN")

STATES = {
    "a module": lambda model: {"model": model},
    "an optimizer": lambda model: {"model": model, "sgd": torch.optim.SGD(model.parameters())},
    "a state dict": lambda model: {"model": model.state_dict()},
    "a tensor": lambda model: {"w": model.weight.detach()},
}


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", STATES)
def test_one_bad_weight_is_enough(kind, dtype, options, device, folder):
    model = nn.Linear(300, 300, device=device, dtype=dtype)
    state = STATES[kind](model)
    with CheckpointManager(folder, keep_last=2, **options) as manager:
        for step in 1, 2:
            manager.save(step, state)
        manager.wait()
        model.weight.data[217, 5] = math.nan
        with pytest.warns(UserWarning, match="Step 3 has NaN in its weights.* good step, 2,"):  # noqa: PT031
            manager.save(3, state)
            manager.wait()
        for step in 4, 5:
            manager.save(step, state)
        assert manager.steps() == [2, 4, 5]


def test_a_metric_that_is_not_finite_is_never_best_and_gives_no_warning(folder):
    for step, loss in enumerate([0.5, -math.inf, math.nan, math.nan], 1):
        with CheckpointManager(folder, keep_last=1, monitor="loss") as manager:
            manager.restore({})
            manager.save(step, {}, {"loss": loss})
    assert (manager.steps(), manager.best_step()) == ([1, 4], 1)


@pytest.mark.parametrize("kind", ["a module", "an optimizer"])
def test_minus_infinity_is_bad_in_a_parameter_that_was_finite(kind, device, folder):
    model = nn.Linear(2, 2, device=device)
    model.bias.data[0] = -math.inf  # A mask.
    state = STATES[kind](model)
    with CheckpointManager(folder, keep_last=1, background=False) as manager:
        manager.restore(state)
        model.added = nn.Parameter(torch.tensor([0, -math.inf], device=device))
        if "sgd" in state:
            state["sgd"].add_param_group({"params": [model.added]})
        manager.save(1, state)
        model.weight.data[0, 0] = -math.inf
        with pytest.warns(UserWarning, match="Step 2 has NaN.*good step, 1,"):
            manager.save(2, state)


def restart_and_save(folder, weights, step=None, **options):
    """Restore, and save one more step for each weight. Return the restored step and weight."""
    state = {"model": nn.Linear(1, 1)}
    with CheckpointManager(folder, keep_last=1, **options) as manager:
        start = manager.restore(state, step)
        restored = state["model"].weight.item()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Step .* has NaN")
            for number, weight in enumerate(weights, 0 if start is None else start + 1):
                state["model"].weight.data.fill_(weight)
                manager.save(number, state)
            manager.wait()
    return start, restored


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_restart_goes_back_to_sound_weights_once_for_each_step(is_mirrored, folder):
    restart = functools.partial(
        restart_and_save, folder, mirror=folder.with_name("mirror") if is_mirrored else None
    )
    restart([1, math.nan, math.nan])
    for weights in [], [2, math.nan]:  # A restart that saves nothing has not tried yet.
        with pytest.warns(UserWarning, match="Step 2 has NaN.*goes back to step 0"):
            assert restart(weights) == (0, 1)
    with pytest.warns(UserWarning, match="goes back to step 1"):
        assert restart([math.nan]) == (1, 2)
    with pytest.raises(FloatingPointError, match=r"restore\(state, step=1\)"):
        restart([])
    assert restart([3], step=1) == (1, 2)
    assert restart([]) == (2, 3)


def test_nan_weights_are_restored_if_they_are_asked_for_or_all_there_is(folder):
    restart_and_save(folder / "a", [1, math.nan])
    restart_and_save(folder / "b", [math.nan, math.nan])
    for name, step in ("a", 1), ("b", None):
        with pytest.warns(UserWarning, match="Step 1 has NaN in its weights"):
            start, weight = restart_and_save(folder / name, [], step)
        assert start == 1
        assert math.isnan(weight)


def test_a_metric_that_is_always_nan_does_not_hide_the_weights_going_bad(folder):
    warnings.filterwarnings("ignore", "Step [14] has NaN")
    state = {"model": nn.Linear(2, 2)}
    with CheckpointManager(folder, keep_last=1, keep_best=1, monitor="loss") as manager:
        for step in range(1, 6):
            state["model"].bias.data[0] = math.inf if step > 3 else 0
            manager.save(step, state, {"precision": math.nan, "loss": [0, 1, 1, -1, -1][step - 1]})
        assert (manager.steps(), manager.best_step()) == ([1, 3, 5], 1)


def test_nan_and_infinity_that_are_there_on_purpose_do_not_count(device, folder):
    model = nn.Linear(2, 2, device=device)
    model.register_buffer("smallest_seen", torch.tensor(math.inf))
    model.transitions = nn.Parameter(torch.tensor([0, -math.inf]))
    flat = torch.tensor([math.nan, 1, 2, math.nan], device=device)
    model.view = nn.Parameter(flat[1:3])
    with CheckpointManager(folder, keep_last=1) as manager:
        manager.save(1, {"model": model, "history": torch.full((9,), math.nan)}, {"best": math.inf})
        manager.save(2, {"mask": torch.tensor([0, -math.inf]), "best": torch.tensor(math.inf)})
        manager.save(3, {"model": model})
        assert manager.steps() == [3]


def test_the_snapshot_is_judged_and_not_the_weights_of_a_later_step(folder):
    model = nn.Linear(2, 2)
    with CheckpointManager(folder) as manager:
        manager.save(1, {"model": model})
        model.weight.data.fill_(math.nan)
        assert manager.restore({"model": model}) == 1
    assert model.weight.isfinite().all()
