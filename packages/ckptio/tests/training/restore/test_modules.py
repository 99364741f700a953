"""A module is checked before it is changed, and its wrappers don't matter."""

import copy
import itertools
import logging

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckptio
from testkit.compare import assert_identical


def make_model(seed, classes=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        model(torch.randn(5, 4)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def wrap_parts(wrap):
    return lambda model: nn.Sequential(wrap(model[0]), wrap(model[1]), model[2])


def compiled(model):
    return torch.compile(model, backend="eager")


class Parallel(nn.Module):
    """Has the keys of DDP, which test_ranks.py uses itself."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, inputs):
        return self.module(inputs)


WRAPPERS = {
    "bare": lambda model: model,
    "compiled": compiled,
    "compiled parts": wrap_parts(compiled),
    "checkpointed parts": wrap_parts(checkpoint_wrapper),
    "all": lambda model: compiled(
        Parallel(wrap_parts(lambda m: checkpoint_wrapper(compiled(m)))(model))
    ),
}


@pytest.mark.slow
@pytest.mark.compat
def test_any_wrappers_restore_into_any_others(run):
    for wrap, rewrap in itertools.permutations(WRAPPERS.values(), 2):
        run.save(saved := trained(wrap(original := make_model(0))))
        model = rewrap(fresh := make_model(1))
        resumed = run.restore({"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
        assert_identical(fresh.state_dict(), original.state_dict())
        assert_identical(resumed["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_a_compiled_models_checkpoint_fills_a_bare_state_dict(run):
    run.save({"model": compiled(original := make_model(0))})
    run.restore({"model": (fresh := make_model(1)).state_dict()})
    assert_identical(fresh.state_dict(), original.state_dict())


class Versioned(nn.Linear):
    """Version 1 stored its weight transposed, under another name."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.compat
def test_a_module_still_converts_its_old_keys_and_learns_its_version(run):
    old = {"kernel": torch.randn(2, 3), "bias": torch.randn(3)}
    run.save({"model": old})
    assert_identical(run.restore({"model": Versioned(2, 3)})["model"].bias.detach(), old["bias"])
    before = copy.deepcopy((wider := Versioned(5, 3)).state_dict())
    with pytest.raises(ValueError, match="kernel is not in the module"):
        run.restore({"model": wider})
    assert_identical(wider.state_dict(), before)
    run.save({"model": Parallel(new := Versioned(2, 3))})
    assert_identical(run.restore({"model": Versioned(2, 3)})["model"].weight, new.weight)


def test_a_lazy_module_takes_the_saved_shapes(run):
    run.save(saved := trained(nn.Linear(4, 2)))
    lazy = nn.LazyLinear(2)
    run.restore({"model": lazy, "optimizer": torch.optim.AdamW(lazy.parameters())})
    assert_identical(lazy.weight, saved["model"].weight)


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
def test_a_new_head_is_refused_by_name_and_nothing_changes(kind, run):
    run.save({"count": 5, "w": torch.ones(1), **trained(make_model(0))})
    state = {"count": 0, "w": torch.zeros(1), "model": make_model(1, classes=7)}
    before = copy.deepcopy(state["model"].state_dict())
    expected = r"model\.pt.*state\['model'\]: size mismatch for 2\.weight.*\(7, 4\).*strict=False"
    with pytest.raises(kind, match=expected):
        run.restore(state)
    assert_identical([state["count"], state["w"].item()], [0, 0.0])
    assert_identical(state["model"].state_dict(), before)


def test_the_message_for_another_model_stays_short(run):
    run.save({"model": nn.Sequential(*(nn.Linear(1, 1) for _ in range(100)))})
    with pytest.raises(ValueError, match="and 199 more") as caught:
        run.restore({"model": nn.Linear(1, 1)})
    assert len(str(caught.value)) < 300 + len(str(run.folder))


def test_strict_false_loads_what_fits_and_names_the_rest(run):
    run.save(saved := trained(make_model(0)) | {"w": torch.ones(2), "rng": ckptio.RNGState()})
    model = make_model(1, classes=7)
    head, optimizer = model[2].weight.detach().clone(), torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "w": torch.zeros(3), "new": 4}
    state["rng"] = ckptio.RNGState(torch.Generator())
    with pytest.warns(UserWarning, match="not restored") as caught:
        run.restore(state, strict=False)
    (message,) = (str(each.message) for each in caught)
    for part in "['new']", "2.weight", "2.bias", "parameter 4", "state['w']", "state['rng']":
        assert part in message
    assert_identical(model[:2].state_dict(), saved["model"][:2].state_dict())
    assert_identical(
        [model[2].weight.detach(), state["w"], state["new"]], [head, torch.zeros(3), 4]
    )
    kept = {n: v for n, v in saved["optimizer"].state_dict()["state"].items() if n < 4}
    assert_identical(optimizer.state_dict()["state"], kept)
    model(torch.randn(5, 4)).sum().backward()
    optimizer.step()


def test_other_generators_are_refused_before_the_model_changes(run):
    run.save({"model": make_model(0), "rng": ckptio.RNGState()})
    state = {"model": make_model(1), "rng": ckptio.RNGState(torch.Generator())}
    with pytest.raises(ValueError, match=r"state\['rng'\]: .*generators"):
        run.restore(state)
    assert_identical(state["model"].state_dict(), make_model(1).state_dict())


def test_an_object_that_fails_to_load_is_named_in_the_log(run, caplog):
    run.save({"scaler": {"other": 1}})
    with caplog.at_level(logging.ERROR, "ckptio"), pytest.raises(KeyError):
        run.restore({"scaler": torch.amp.GradScaler("cpu")})
    assert "state['scaler'] failed to load" in caplog.text
