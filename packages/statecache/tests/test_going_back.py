"""`rollback` goes back whatever the block has done, and a store survives Ctrl-C at any point."""

import copy
import itertools
import sys
import types
import warnings

import pytest
import torch
from packages.statecache.tests.test_space import disk_bytes, linux_only
from torch import nn
from torch.nn.utils import parametrizations

from statecache import StateCacher, _blobs, rollback
from testkit.compare import assert_identical


def add_lora(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model)


def old_weight_norm(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nn.utils.weight_norm(model[0])


CHANGES = {
    "append": lambda model: model.append(nn.Linear(1, 1).to(model[0].weight)),
    "delete": lambda model: model.pop(1),
    "weight_norm": lambda model: parametrizations.weight_norm(model[0]),
    "old weight_norm": old_weight_norm,
    "spectral_norm": lambda model: parametrizations.spectral_norm(model[0]),
    "adapter": add_lora,
    "forward": lambda model: setattr(model[1], "forward", torch.tanh),
    "parameter list": lambda model: model[0].extra.append(nn.Parameter(torch.ones(1))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_structure_is_undone(change, device):
    def run(block):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        model[0].extra = nn.ParameterList()
        optimizer = torch.optim.Adam(model.to(device).parameters())

        def step():
            optimizer.zero_grad()
            model(torch.randn(3, 4, device=device)).sum().backward()
            optimizer.step()

        step()
        if block:
            with rollback(model, optimizer):
                change(model)
                step()
        step()
        return model.state_dict(), optimizer.state_dict(), repr(model)

    assert_identical(run(True), run(False))


def test_one_objects_failure_does_not_stop_the_others():
    broken = types.SimpleNamespace(state_dict=dict, load_state_dict=lambda state: 1 / 0)
    tensor, before = torch.zeros(1), torch.get_rng_state()
    with pytest.raises(ZeroDivisionError), rollback(broken, tensor):
        tensor += torch.rand(1)
    assert_identical((tensor, torch.get_rng_state()), (torch.zeros(1), before))


class Lookahead(torch.optim.Optimizer):
    def __init__(self, fast):
        self.fast, self.param_groups, self.slow = fast, fast.param_groups, torch.zeros(1)

    def step(self):
        self.fast.step()
        self.slow += 1

    def state_dict(self):
        return {"fast": self.fast.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.fast.load_state_dict(state["fast"])
        self.param_groups, self.slow = self.fast.param_groups, state["slow"]


def test_an_optimizer_with_a_layout_of_its_own():
    (model := nn.Linear(1, 1))(torch.ones(1)).backward()
    (optimizer := Lookahead(torch.optim.Adam(model.parameters()))).step()
    before = copy.deepcopy(optimizer.state_dict())
    with rollback(model, optimizer):
        optimizer.step()
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.parametrize("block", ["empty", "a new loop", "the same loop"])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stateful_loader_goes_on_as_without_the_block(block, workers):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def run(moment):
        torch.manual_seed(0)
        loader = kind(range(6), 2, True, num_workers=workers, persistent_workers=bool(workers))
        seen, moments = [], itertools.count()

        def visit(batches=None):
            if next(moments) == moment:
                with rollback(loader) as snapshot:
                    for _ in range(2):
                        list({"a new loop": loader, "the same loop": batches}.get(block) or ())
                        snapshot.restore()

        for _ in range(3):
            visit()
            for batch in (batches := iter(loader)):
                seen.append((batch.tolist(), torch.rand(1).item()))
                visit(batches)
        return seen

    expected = run(None)
    for moment in range(6):
        assert run(moment) == expected, moment


def test_storing_a_lazy_module_is_refused(cacher):
    for value in (lazy := nn.LazyLinear(1)), lazy.state_dict():
        with pytest.raises(ValueError, match="Run one batch through it first"):
            cacher.store("a", value)


def test_the_generator_of_another_accelerator_goes_back(monkeypatch):
    states = [1, 2]
    backend = types.SimpleNamespace(get_rng_state=states.__getitem__, device_count=lambda: 2)
    backend.set_rng_state = lambda state, index: states.__setitem__(index, state)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch, "mps", backend)
    with rollback():
        states[:] = 3, 4
    assert states == [1, 2]


def test_views_of_one_flat_buffer_are_read_from_the_disk_once(device, monkeypatch):
    flat, cacher, module = torch.randn(20, 30, 40, device=device), StateCacher(False), nn.Module()
    for number, part in enumerate(flat):
        module.register_buffer(f"b{number}", part.t())
    cacher.store("a", module.state_dict())
    expected, sizes, read = flat.clone(), [], _blobs.BlobStore.read
    monkeypatch.setattr(_blobs.BlobStore, "read", lambda s, b: sizes.append(b.nbytes) or read(s, b))
    flat.zero_()
    cacher.restore("a", module)
    assert (sizes.count(flat.nbytes), torch.equal(flat, expected)) == (1, True)


def is_interrupted(action, point):
    """Raise KeyboardInterrupt at the Nth call or return in statecache, as Ctrl-C would."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        is_ours = frame.f_globals["__name__"].startswith("statecache")
        # Python does not run handlers while it closes a generator, or before a call into C.
        if is_ours and event != "c_call" and next(events) == point:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(events) > point


def are_equal(tensors, others):
    return all(torch.equal(*pair) for pair in zip(tensors, others, strict=True))


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("options", [{"in_memory": False}, {"max_memory": "3MB"}])
def test_ctrl_c_in_a_store_leaves_the_old_value_or_the_new_and_no_leak(options, tmp_path):
    shared = torch.randn(500)
    old, new = ([torch.randn(600_000), torch.randn(9), shared] for _ in range(2))
    for point in itertools.count():
        with StateCacher(cache_dir=tmp_path, **options) as cacher:
            cacher.store("other", shared)
            cacher.store("a", old)
            if not is_interrupted(lambda: cacher.store("a", new), point):
                break
            found = cacher.retrieve("a")
            assert are_equal(found, new) or are_equal(found, old), point
            cacher.store("b", new)
            assert are_equal(cacher.retrieve("a"), found), point
            assert are_equal(cacher.retrieve("b"), new), point
            del cacher["a"], cacher["b"]
            assert_identical(cacher.retrieve("other"), shared)
            del cacher["other"]
            assert (cacher.nbytes, disk_bytes(tmp_path) < 20_000) == (0, True), point
    assert point > 100
