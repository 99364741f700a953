"""`restore` and `rollback`: state goes back in place, and training goes on bit for bit."""

import contextlib
import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

from statecache import StateCacher, _snapshot, rollback
from testkit.compare import assert_identical, differences
from testkit.zoo import ZOO


class Network(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1)
        )
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("last", None)
        self.scale = 1.0

    def forward(self, inputs):
        self.calls = self.calls + 1  # Rebound, not changed in place.
        self.scale *= 0.99
        return self.layers(inputs) * self.scale + self.calls / 100

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class Run:
    def __init__(self, device, width=8, kind=torch.optim.AdamW):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.device, self.model = device, Network(width).to(device)
        self.optimizer = kind(self.model.parameters(), lr=torch.tensor(0.01))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler(device, growth_interval=2)
        self.generators = [
            torch.Generator().manual_seed(0),
            np.random.default_rng(0),
            random.Random(0),
        ]
        self.parts = self.model, self.optimizer, self.scheduler, self.scaler

    def backward(self):
        own = torch.rand(1, generator=self.generators[0]).item() + sum(
            g.random() for g in self.generators[1:]
        )
        inputs = torch.randn(6, 4, device=self.device) * (random.random() + np.random.rand() + own)
        self.scaler.scale(self.model(inputs).square().mean()).backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def state(self):
        # One by one, as older schedulers share a rate that is a tensor with their optimizer.
        return [copy.deepcopy(part.state_dict()) for part in self.parts]


@pytest.mark.parametrize("whole", [False, True], ids=["state dicts", "objects"])
def test_everything_is_restored_and_its_tensors_stay_the_same_objects(whole, cacher, device):
    (run := Run(device)).train(2)
    expected = run.state()
    for key, part in enumerate(run.parts):
        cacher.store(key, part if whole else part.state_dict())

    def identities():
        moments = [t for entries in run.optimizer.state.values() for t in entries.values()]
        tensors = [*run.model.parameters(), *moments, run.optimizer.param_groups[0]["lr"]]
        return [t.data_ptr() for t in tensors], id(run.optimizer.param_groups[0])

    before = identities()
    for _ in range(3):
        run.train(2)
        for key, part in enumerate(run.parts):
            cacher.restore(key, part)
        assert_identical(run.state(), expected)
    assert identities() == before


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.Adafactor])
def test_an_optimizer_goes_to_and_from_having_no_state(kind, cacher, device):
    run, fresh = Run(device, kind=kind), Run(device, kind=kind)
    cacher.store("none", run.optimizer.state_dict())
    run.train(2)
    cacher.store("some", run.optimizer.state_dict())
    cacher.restore("some", fresh.optimizer)
    assert_identical(fresh.optimizer.state_dict(), run.optimizer.state_dict())
    cacher.restore("none", run.optimizer)
    assert not run.optimizer.state


def test_optimizer_state_keeps_a_dtype_that_is_not_its_parameters(cacher):
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(3).bfloat16())], momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = momentum = torch.randn(3)
    cacher.store("a", optimizer.state_dict())
    expected = momentum.clone()
    momentum.zero_()
    cacher.restore("a", optimizer)
    assert_identical(optimizer.state[weight]["momentum_buffer"], expected)


@pytest.mark.parametrize(
    "kind",
    [
        "scalar",
        "empty view",
        "transposed",
        "slice of more",
        "expanded",
        "channels last",
        "conjugate",
        "parameter",
        "attribute",
        "sparse coo",
        "torch.uint16",
        "large",
    ],
)
def test_a_tensor_of_any_layout_is_restored(kind, cacher, device):
    cacher.store("a", target := ZOO[kind](device))
    if target.is_sparse:
        target.mul_(2)
    else:
        target.untyped_storage().fill_(1)
    cacher.restore("a", target)
    assert_identical(target, ZOO[kind](device))


def test_only_the_targets_own_elements_are_written(cacher, device):
    cacher.store("a", torch.arange(8.0)[2:6].view(2, 2).t())
    base = torch.zeros(2, 4, device=device)
    cacher.restore("a", base[:, ::2])
    assert base.tolist() == [[2, 0, 4, 0], [3, 0, 5, 0]]


def test_the_path_for_devices_holds_when_forced_on_the_cpu(cacher, monkeypatch):
    monkeypatch.setattr(_snapshot, "CPU", None)
    cacher.store("a", value := [torch.randn(50_000), torch.ones(3), torch.ones(0)])
    expected = copy.deepcopy(value)
    torch._foreach_zero_(value)
    assert_identical(cacher.retrieve("a"), expected)


def test_autograd_notices_a_restore(cacher):
    cacher.store("a", weight := nn.Parameter(torch.ones(2)))
    loss = weight.square().sum()
    cacher.restore("a", weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_modules_own_hooks_are_honoured(cacher):
    module, loaded = nn.Linear(2, 2), []
    module.register_load_state_dict_post_hook(lambda module, keys: loaded.append(True))
    module.register_state_dict_post_hook(
        lambda m, state, *args: state.update(bias=m.bias.detach().clone())
    )
    cacher.store("a", expected := copy.deepcopy(module.state_dict()))
    module.reset_parameters()
    cacher.restore("a", module)
    assert_identical(module.state_dict(), expected)
    assert loaded


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
@pytest.mark.slow
def test_a_restore_makes_no_second_copy(cacher, device):
    pytest.importorskip("psutil")
    from testkit.bench import extra_memory

    model = nn.Sequential(*(nn.Linear(2000, 2000, bias=False) for _ in range(4))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.randn(2000, device=device)).sum().backward()
    optimizer.step()
    for part in model, optimizer:
        cacher.store("a", part)
        assert extra_memory(lambda part=part: cacher.restore("a", part)) < (
            8e6 if device == "cpu" else 40e6
        )


@pytest.mark.parametrize(
    ("part", "other", "match"),
    [
        (0, lambda: Network(9), r"'layers.0.weight' is torch.float32 \(8, 4\), but .* \(9, 4\)"),
        (0, lambda: Network().half(), "float16"),
        (0, lambda: nn.Linear(1, 1), "was not stored"),
        (0, lambda: Network().state_dict() | {"more": torch.ones(1)}, "'more' was stored, but"),
        (0, lambda: torch.ones(1), "not a state dict"),
        (1, Network, "not an optimizer's state"),
        (
            1,
            lambda: torch.optim.AdamW(nn.Linear(1, 1).parameters()),
            r"\[6\] parameters, but \[2\]",
        ),
        (1, lambda: torch.optim.SGD(Network().parameters()), "another class"),
        (1, lambda: (run := Run("cpu", 9), run.train(1))[0].optimizer, "'exp_avg' of parameter 0"),
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_mismatch_raises_before_anything_changes(steps, part, other, match, cacher, device):
    cacher.store("a", other())
    (run := Run(device)).train(steps)
    before = run.state()
    with pytest.raises(ValueError, match=match):
        cacher.restore("a", run.parts[part])
    assert_identical(run.state(), before)


def test_a_tensor_is_not_broadcast_into_and_a_dict_is_no_target(cacher):
    cacher.store("a", torch.ones(1))
    with pytest.raises(ValueError, match=r"is torch.float32 \(3,\), but torch.float32 \(1,\)"):
        cacher.restore("a", torch.zeros(3))
    with pytest.raises(TypeError, match="Use retrieve"):
        cacher.restore("a", {})


def change_everything(run):
    run.train(3)
    run.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    run.optimizer.param_groups[0].update(weight_decay=5, note="new")
    run.model.last = torch.ones(1)
    run.model.layers[3] = nn.Identity()
    run.model.layers[0].requires_grad_(False)
    run.model.double().eval()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("steps", "pending"), [(0, False), (2, False), (2, True)])
def test_training_after_a_rollback_is_as_without_the_block(steps, pending, fails, cacher, device):
    def go(block):
        (run := Run(device)).train(steps)
        run.model.layers[1].eval()
        if pending:  # In the middle of gradient accumulation.
            run.backward()
        block(run)
        run.train(3)
        return run.state()

    def trial(run):
        with (
            pytest.raises(KeyError) if fails else contextlib.nullcontext(),
            rollback(*run.parts, None, generators=run.generators, cacher=cacher) as snapshot,
        ):
            for _ in range(2):
                change_everything(run)
                snapshot.restore()
            change_everything(run)
            if fails:
                raise KeyError

    assert_identical(go(trial), go(lambda run: None))
    assert (len(cacher), cacher.nbytes) == (0, 0)


def test_keep_leaves_the_changes_and_blocks_nest(device):
    tensor = torch.zeros(2, device=device)
    with rollback(tensor) as outer:
        tensor += 1
        with rollback(tensor):
            tensor += 10
        outer.keep()
    assert tensor.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="has ended"):
        outer.restore()


def test_rng_false_leaves_the_global_generators_alone():
    with rollback(rng=False):
        inside = torch.rand(3)
    assert differences(torch.rand(3), inside)


@pytest.mark.real_gpu("sparse kernels")
def test_sparse_gradients_come_back(device):
    embedding = nn.Embedding(5, 2, sparse=True, device=device)
    embedding(torch.tensor([1], device=device)).sum().backward()
    expected = embedding.weight.grad.clone()
    with rollback(embedding):
        embedding(torch.tensor([2, 3], device=device)).sum().backward()
    assert_identical(embedding.weight.grad.to_dense(), expected.to_dense())


@pytest.mark.parametrize(
    ("objects", "options", "error", "match"),
    [
        ([[nn.ReLU()]], {}, TypeError, "got list"),
        ([nn.Linear(1, 1)], {"generators": [3]}, TypeError, "got int"),
        ([nn.Linear(1, 1), nn.LazyLinear(1)], {}, ValueError, "lazy module"),
    ],
)
def test_what_cannot_be_rolled_back_is_refused_on_entry(objects, options, error, match):
    cacher = StateCacher()
    with pytest.raises(error, match=match), rollback(*objects, cacher=cacher, **options):
        pytest.fail("the block was entered")
    assert len(cacher) == 0
