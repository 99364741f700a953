"""Dicts and lists in the state: what is filled in place, and what the next save reports."""

import collections
import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import ckptio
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
    tree = run.restore({"tree": (live := build(0.0, 2))})["tree"]
    assert_identical([tree, live["same"]], [saved, saved["same"]])
    assert tree["same"][1]["deep"] is live["same"][1]["deep"]
    assert (live["grown"].tolist(), live["cast"].item(), live["n"]) == ([0, 0], 2, 2)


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


def test_an_evaluator_may_leave_entries_out_but_the_first_save_that_drops_them_warns(run):
    model, optimizer = make(0)
    run.save({"model": model, "optimizer": optimizer, "epoch": 3})
    state = run.restore({"model": make(1)[0]})
    with pytest.warns(UserWarning, match=r"\['optimizer'\], which this save drops"):
        run.save(state | {"epoch": 4})
    run.save(state)


def count(stats):
    stats["seen"] += 10
    stats["losses"].append(stats["seen"] / 3)


@pytest.fixture
def stats(run):
    """A fresh run's statistics. Those of a run that has counted twice are saved."""
    run.save({"w": torch.ones(1), "stats": {"seen": 20, "losses": [0.5, 0.25]}})
    return {"seen": 0, "losses": []}


@pytest.mark.parametrize("idle_saves", [0, 2])
def test_a_container_that_the_program_goes_on_using_is_reported(idle_saves, run, stats):
    state = run.restore({"w": torch.ones(1), "stats": stats})
    assert (state["stats"]["seen"], stats["seen"]) == (20, 0)
    for _ in range(idle_saves):
        run.save(state)
    count(stats)
    with pytest.warns(UserWarning, match=r"new dict into state\['stats'\].*still uses the old"):
        run.save(state)
    run.save(state)


def test_it_is_also_reported_if_each_call_gets_a_new_mapping(run, stats):
    run.restore({"w": (w := torch.ones(1)), "stats": stats})
    count(stats), count(stats)
    with pytest.warns(UserWarning, match="still uses the old"):
        run.save({"w": w, "stats": stats})


@pytest.mark.parametrize("way", ["take", "copy back", "copy to a new mapping", "copy at each save"])
def test_each_right_way_to_use_the_restored_container_is_quiet(way, run, stats):
    state = run.restore({"w": torch.ones(1), "stats": stats})
    if way == "take":
        stats = state["stats"]
    else:
        stats.update(state["stats"])
    for _ in range(2):
        count(stats)
        if way == "copy to a new mapping":
            run.save({"w": state["w"], "stats": stats})
        else:
            state["stats"] = copy.deepcopy(stats) if way == "copy at each save" else stats
            run.save(state)
    assert run.restore({"stats": None})["stats"]["seen"] == 40


def test_any_mutable_value_is_watched(path):
    with ckptio.CheckpointManager(path, weights_only=False) as manager:
        manager.save(1, {"recent": collections.deque([1])})
        manager.restore(state := {"recent": (recent := collections.deque())})
        recent.append(2)
        with pytest.warns(UserWarning, match="new deque"):
            manager.save(2, state)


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
def test_a_state_dict_that_was_built_once_is_reported_once(is_resumed, kind, run):
    objects = make_objects(0)
    state = objects | {kind: objects[kind].state_dict()}
    if is_resumed:
        train_all(earlier := make_objects(1))
        run.save(earlier)
        run.restore(state)
    else:
        run.save(state)
    train_all(objects)
    with pytest.warns(UserWarning, match=rf"state\['{kind}'\].*stale.*Put the {kind} itself"):
        run.save(state)
    train_all(objects)
    run.save(state)


def test_in_a_new_run_the_first_save_reports_it(path):
    model, optimizer = make(0)
    with ckptio.CheckpointManager(path) as manager:
        assert manager.restore(state := {"optimizer": optimizer.state_dict()}) is None
        train(model, optimizer)
        with pytest.warns(UserWarning, match="gone stale"):
            manager.save(1, state)


@KINDS
@pytest.mark.parametrize("is_loaded", [False, True])
def test_renewed_state_dicts_are_reported_only_if_they_were_never_loaded(is_loaded, kind, run):
    def state_dicts(objects):
        return {name: each.state_dict() for name, each in objects.items()}

    train_all(earlier := make_objects(0))
    run.save(state_dicts(earlier))
    restored = run.restore(state_dicts(objects := make_objects(1)))
    for name in objects.keys() - {None if is_loaded else kind}:
        objects[name].load_state_dict(restored[name])
    train_all(objects)
    if not is_loaded:
        with pytest.warns(UserWarning, match=rf"state\['{kind}'\].*never loaded"):
            run.save(state_dicts(objects))
    for _ in range(2):
        run.save(state_dicts(objects))
        train_all(objects)


def test_an_old_state_dict_beside_the_live_optimizer_is_quiet(run):
    state = make_objects(0)
    state["best"] = copy.deepcopy({"optimizer": state["optimizer"].state_dict()})
    for _ in range(3):
        train_all(state)
        run.save(state)
    assert run.restore(make_objects(1) | {"best": None})["best"]["optimizer"]["state"] == {}
