"""Dicts and lists in the state: their tensors, dropped entries, and state dicts that go stale."""

import copy
import gc
import os
import weakref

import pytest
import torch
from torch import nn

import ckptio
import ckptio.distributed
from testkit.compare import assert_identical


def make(seed, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(device)
    model[2].weight = model[0].weight
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6.0).view(2, 3).to(model[0].weight)).square().sum().backward()
    optimizer.step()


def test_a_models_state_dict_is_filled_in_place_and_stays_current(run, device):
    train(*(straight := make(0, device)))
    run.save({"model": straight[0].state_dict(), "optimizer": straight[1]})
    model, optimizer = make(1, device)
    state = {"model": (habit := model.state_dict()), "optimizer": optimizer}
    assert run.restore(state)["model"] is habit
    train(model, optimizer), train(*straight)
    run.save(state)
    final, _ = make(2, device)
    run.restore({"model": final})
    assert_identical(final.state_dict(), straight[0].state_dict())


def test_tensors_that_fit_are_filled_at_any_depth_and_the_others_replaced(run):
    def build(value, size):
        same = [torch.full((2,), value), {"deep": torch.full((2,), value)}]
        return {
            "same": same,
            "grown": torch.full((size,), value),
            "cast": torch.tensor(size),
            "n": size,
        }

    run.save({"tree": (saved := build(1.0, 3) | {"cast": torch.tensor(0.5)})})
    live = build(0.0, 2)
    deep, grown = live["same"][1]["deep"], live["grown"]
    tree = run.restore({"tree": live})["tree"]
    assert tree is live
    assert_identical(tree, saved)
    assert tree["same"][1]["deep"] is deep
    assert grown.tolist() == [0, 0]


def test_tuples_and_cycles_are_filled_too(path):
    def build(value):
        cycle = {"t": (torch.tensor(value), value)}
        return {"cycle": cycle | {"self": cycle.setdefault("self", cycle)}}

    with ckptio.CheckpointManager(path, weights_only=False) as manager:
        manager.save(1, build(1))
        tensor = (state := build(0))["cycle"]["t"][0]
        manager.restore(state)
    assert state["cycle"]["t"][0] is tensor
    assert (tensor.item(), state["cycle"]["t"][1]) == (1, 1)


@pytest.mark.parametrize("order", [list, reversed])
def test_tensors_that_another_entry_owns_are_replaced(order, run):
    (best, _), (last, _), (model, optimizer) = make(0), make(1), make(2)
    run.save({"model": last, "best": best.state_dict()})
    state = run.restore(dict(order([("model", model), ("best", model.state_dict())])))
    assert_identical(model.state_dict(), last.state_dict())
    train(model, optimizer)
    assert_identical(state["best"]["0.bias"], best[0].bias.detach())
    run.save(state)


def test_one_placeholder_for_several_values_is_not_filled(run):
    run.save(saved := {"a": [torch.ones(2), torch.zeros(2)], "b": [torch.arange(2.0)]})
    state = {"a": [torch.empty(2)] * 2, "b": [torch.zeros(1).expand(2)]}
    assert_identical(run.restore(state), saved)


def test_a_step_with_an_entry_that_the_run_drops_stays_until_it_is_removed(path):
    def resume(state, steps):
        with ckptio.CheckpointManager(path, keep_last=1, mirror=path.parent / "mirror") as manager:
            manager.restore(state)
            for step in steps:
                manager.save(step, state)
        return manager

    resume({"w": torch.ones(1), "ema": torch.ones(3)}, [1, 2])
    with pytest.warns(UserWarning, match=r"\['ema'\], which this save drops.*stays"):
        resume({"w": torch.ones(1)}, [3, 4])
    manager = resume({"w": torch.ones(1)}, [5, 6])
    assert manager.steps() == ckptio.CheckpointManager(path.parent / "mirror").steps() == [2, 6]
    assert "ema" in torch.load(manager.path(2))
    os.remove(path / "step-000002.pt")
    resume({"w": torch.ones(1)}, [7])
    assert ckptio.CheckpointManager(path).steps() == [7]


def test_saving_that_very_step_again_keeps_a_copy(path):
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"n": 1, "ema": torch.ones(3)})
    with ckptio.CheckpointManager(path) as manager, pytest.warns(UserWarning, match="drops"):  # noqa: PT031
        manager.restore(state := {"n": 0})
        manager.save(1, state)
    assert "ema" in torch.load(path / "step-000001.pt.stale")


def test_a_sharded_folder_is_not_replaced_by_less_than_was_restored(path):
    ckptio.distributed.save({"w": torch.ones(1), "ema": torch.ones(3)}, path)
    ckptio.distributed.restore(state := {"w": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=r"\['ema'\], which this save would delete"):
        ckptio.distributed.save(state, path)
    ckptio.distributed.restore(state := {"ema": None}, path)
    assert state["ema"].tolist() == [1, 1, 1]


def test_a_restored_value_that_the_caller_drops_is_freed(run):
    run.save({"weights": {"w": torch.ones(1)}})
    tensor = weakref.ref(run.restore({"weights": {}})["weights"]["w"])
    gc.collect()
    assert tensor() is None


def make_objects(seed):
    model, optimizer = make(seed)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def train_all(objects):
    train(objects["model"], objects["optimizer"])
    objects["scheduler"].step()
    objects["scaler"].scale(torch.ones(()))
    objects["scaler"].update(objects["scaler"].get_scale() * 2)


KINDS = pytest.mark.parametrize("kind", ["optimizer", "scheduler", "scaler"])


@KINDS
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_state_dict_that_was_built_once_is_refused_and_the_step_stays(is_resumed, kind, run):
    objects = make_objects(0)
    state = objects | {kind: objects[kind].state_dict()}
    run.save(state)
    if is_resumed:
        run.restore(state)
    before = copy.deepcopy(objects["model"].state_dict())
    train_all(objects)
    with pytest.raises(ValueError, match=rf"state\['{kind}'\].*stale.*Put the {kind} itself"):
        run.save(state)
    assert_identical(run.restore({"model": make(1)[0]})["model"].state_dict(), before)


def test_in_a_new_run_the_first_save_refuses_it(path):
    model, optimizer = make(0)
    with ckptio.CheckpointManager(path) as manager:
        assert manager.restore(state := {"optimizer": optimizer.state_dict()}) is None
        train(model, optimizer)
        with pytest.raises(ValueError, match="gone stale"):
            manager.save(1, state)
    assert manager.steps() == []


def test_state_dicts_that_are_loaded_and_renewed_by_hand_are_exact(run):
    def state_dicts(objects):
        return {name: each.state_dict() for name, each in objects.items()}

    train_all(straight := make_objects(0))
    run.save(state_dicts(straight))
    restored = run.restore(state_dicts(objects := make_objects(1)))
    for name, each in objects.items():
        each.load_state_dict(restored[name])
    for _ in range(2):
        train_all(objects), train_all(straight)
        run.save(state_dicts(objects))
    assert_identical(state_dicts(objects), state_dicts(straight))


def test_a_schedulers_state_dict_is_current_until_the_scheduler_steps(run):
    objects = make_objects(0)
    state = objects | {"scheduler": objects["scheduler"].state_dict()}
    for _ in range(2):
        train(objects["model"], objects["optimizer"])
        run.save(state)
    assert run.restore({"scheduler": None})["scheduler"]["last_epoch"] == 0


def test_an_old_state_dict_beside_the_live_optimizer_is_quiet(run):
    state = make_objects(0)
    state["best"] = copy.deepcopy({"optimizer": state["optimizer"].state_dict()})
    for _ in range(3):
        train_all(state)
        run.save(state)
    assert run.restore(make_objects(1) | {"best": None})["best"]["optimizer"]["state"] == {}
