"""A pipeline's stage infers its shapes by a forward pass, which a resume must not add."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import ckptio
from testkit.compare import assert_identical


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Holder:
    """Hides its module from the manager, as torchtitan's `ModelWrapper` does."""

    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


def train(folder, end, *, evaluates=False, is_built_late=False, hold=lambda model: model):
    def build():
        stage = PipelineStage(model, 0, 1, torch.device("cpu"))
        return ScheduleGPipe(stage, 2, nn.functional.mse_loss)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": hold(model), "optimizer": optimizer}
    schedule = None if is_built_late else build()
    manager = ckptio.CheckpointManager(folder, background=False) if folder else None
    done = (manager and manager.restore(state)) or 0
    if manager and is_built_late and not done:
        manager.save(0, state)
    schedule = schedule or build()
    for step in range(done, end):
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        schedule.step(batch, target=batch)
        optimizer.step()
        if evaluates:
            model.eval()
            schedule.eval(batch, target=batch)
            model.train()
    if manager:
        manager.save(end, state)
        manager.close()
    return model.state_dict()


@pytest.mark.compat
@pytest.mark.parametrize("is_built_late", [False, True])
@pytest.mark.parametrize(("stop", "evaluates"), [(0, False), (2, False), (2, True)])
def test_a_resumed_stage_ends_as_an_unbroken_one(stop, evaluates, is_built_late, path):
    if evaluates and not hasattr(ScheduleGPipe, "eval"):
        pytest.skip("this torch's schedules can't evaluate")
    expected = train(None, 4, evaluates=evaluates)
    for end in stop, stop, 3, 4:  # The second run saves again before any step.
        resumed = train(path, end, evaluates=evaluates, is_built_late=is_built_late)
    assert_identical(resumed, expected)


@pytest.mark.compat
def test_a_stage_is_known_by_its_optimizer_alone(path):
    for end in 2, 4:
        resumed = train(path, end, hold=Holder)
    assert_identical(resumed, train(None, 4))


@pytest.mark.compat
def test_a_resume_leaves_another_pipeline_of_the_process_alone(path):
    expected = train(None, 2)
    train(path, 2)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with ckptio.CheckpointManager(path) as manager:
        manager.restore(state)
        assert_identical(train(None, 2), expected)
