"""A new kind of object needs a handler, and no other change."""

import pytest
import torch

import ckptio
import ckptio.distributed
from ckptio._state import handlers
from ckptio._state.entries import Handler
from ckptio._state.plan import Plan, refused


class Table:
    """It has no `state_dict`, and `weights_only` would refuse it."""

    def __init__(self, rows, device):
        self.weight = torch.nn.Parameter(torch.randn(rows, 4, device=device))


class TableHandler(Handler):
    @staticmethod
    def matches(value):
        return isinstance(value, Table)

    def capture(self):
        return {"weight": self.value.weight.detach()}

    def plan(self, saved, context):
        if saved["weight"].shape != self.value.weight.shape:
            return refused("it has other rows")
        return Plan(lambda: self.value.weight.data.copy_(saved["weight"]))

    def parameters(self):
        return [(f"{self.name}.weight", self.value.weight)]


@pytest.fixture(autouse=True)
def table_handler(monkeypatch):
    monkeypatch.setattr(handlers, "HANDLERS", (TableHandler, *handlers.HANDLERS))


@pytest.mark.parametrize("sharded", [False, True])
def test_it_is_saved_checked_and_restored_in_place(sharded, path, device):
    def restore(state):
        if sharded:
            ckptio.distributed.restore(state, path)
        else:
            ckptio.CheckpointManager(path).restore(state)

    saved = Table(3, device)
    if sharded:
        ckptio.distributed.save({"table": saved}, path)
    else:
        with ckptio.CheckpointManager(path) as manager:
            manager.save(1, {"table": saved})
    with pytest.raises(ValueError, match=r"state\['table'\]: it has other rows"):
        restore({"table": Table(5, device)})
    fresh = Table(3, device)
    restore({"table": fresh})
    assert torch.equal(fresh.weight, saved.weight)


def test_it_is_loaded_from_another_programs_file(path, device):
    saved = Table(3, device)
    torch.save({"table": {"weight": saved.weight.detach()}}, path)
    fresh = Table(3, device)
    ckptio.load_into(fresh, path, key="table")
    assert torch.equal(fresh.weight, saved.weight)


def test_its_parameters_can_be_frozen_once(path, device):
    table = Table(3, device)
    table.weight.requires_grad_(False)
    with ckptio.CheckpointManager(path, frozen_once=True) as manager:
        manager.save(1, {"table": table})
        assert torch.load(manager.path(1)) == {"table": {}}
        fresh = Table(3, device)
        manager.restore({"table": fresh})
    assert torch.equal(fresh.weight, table.weight)


def test_its_parameters_are_checked_for_nan(path, device):
    table = Table(3, device)
    table.weight.data[0, 0] = torch.inf  # Infinity counts only in a parameter.
    with (
        ckptio.CheckpointManager(path, background=False) as manager,
        pytest.warns(UserWarning, match="NaN in its weights"),
    ):
        manager.save(1, {"table": table})
