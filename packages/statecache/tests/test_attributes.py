"""`rollback` puts back what a module holds outside its state dict."""

import collections
import dataclasses
import queue
import random
import types

import pytest
import torch
from torch import nn

from statecache import rollback
from testkit.compare import assert_identical

np = pytest.importorskip("numpy")


@dataclasses.dataclass(slots=True)
class Meter:
    values: list
    total: float = 0.0


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, device=device))
        self.optimizer = torch.optim.Adam(self.parameters())
        self.steps = 0
        self.nested = {"recent": collections.deque(maxlen=3), "seen": collections.Counter()}
        self.nested["itself"] = self.nested
        self.meter = Meter([])
        self.average = torch.zeros(2, 3, device=device)[:, 1]
        self.histogram = np.zeros(3)
        self.generators = torch.Generator().manual_seed(0), random.Random(0)
        self.noise = types.SimpleNamespace(rng=np.random.default_rng(0))

    def step(self):
        draw = torch.rand(1, generator=self.generators[0]).item() + self.generators[1].random()
        self.weight.grad = torch.full_like(self.weight, draw + self.noise.rng.random())
        self.optimizer.step()
        self.steps += 1
        setattr(self, f"mark{self.steps}", draw)
        self.nested["recent"].append(draw)
        self.nested["seen"][self.steps % 2] += 1
        self.meter.values.append(draw)
        self.meter.total += draw
        self.average.lerp_(self.weight.detach(), 0.5)
        self.histogram[self.steps % 3] += draw

    def facts(self):
        plain = self.nested["recent"], self.nested["seen"], self.meter, self.histogram.tolist()
        return repr([self.steps, sorted(vars(self)), *plain]), self.average, self.weight.detach()


def test_attributes_go_back_in_place(cacher, device):
    plain, model = Model(device), Model(device)
    plain.step()
    model.step()
    values = model.meter.values
    with rollback(model, cacher=cacher) as snapshot:
        for _ in range(2):
            snapshot.restore()
            for _ in range(4):
                model.step()
    plain.step()
    model.step()
    assert_identical(model.facts(), plain.facts())
    assert model.meter.values is values


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_metrics_forget_the_block(mode):
    metrics = pytest.importorskip("torchmetrics")
    model = nn.ModuleList([metrics.MeanMetric(), metrics.CatMetric()])

    def update(value):
        with mode():
            for metric in model:
                metric.update(value)
            return [metric.compute().tolist() for metric in model]

    with mode():
        model[0].reset()
    update(1.0)
    with rollback(model):
        update(100.0)
    assert model[0].compute() == 1
    assert update(3.0) == [2.0, [1.0, 3.0]]


def test_what_holds_a_module_or_a_lock_is_left_alone():
    model = nn.Linear(1, 1)
    model.trainer = types.SimpleNamespace(model=model, step=0)
    model.messages = queue.Queue()
    with rollback(model):
        model.trainer.step = 1
        model.messages.put("sent")
    assert (model.trainer.step, model.messages.get_nowait()) == (1, "sent")


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_view_of_a_read_only_file_is_not_written(tmp_path):
    np.save(tmp_path / "table.npy", [1.0, np.nan])
    model = nn.Module()
    model.array = np.load(tmp_path / "table.npy", mmap_mode="r")
    model.table = torch.from_numpy(model.array)
    with rollback(model):
        model.table = None
    assert model.table[0] == 1
