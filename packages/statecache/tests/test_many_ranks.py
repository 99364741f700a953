"""Under DDP and FSDP2, on real gloo ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from statecache import SpikeGuard, rollback
from testkit.compare import assert_identical
from testkit.kill import fork_ranks, run_python
from testkit.marks import needs_fsdp


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper", ["a given group", "ddp", pytest.param("fsdp2", marks=needs_fsdp)]
)
def test_the_ranks_go_back_together(wrapper):
    assert "done" in run_python(__file__, wrapper)


def build(wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = called = nn.Linear(8, 8)
    if wrapper == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    group = dist.group.WORLD if wrapper == "a given group" else None
    guard = SpikeGuard(model, optimizer, every=2, process_group=group)
    if wrapper == "ddp":
        called = nn.parallel.DistributedDataParallel(model)

    def step():
        optimizer.zero_grad()
        called(torch.full([8], 1.0 + dist.get_rank())).square().sum().backward()
        optimizer.step()

    return model, optimizer, guard, step


def whole(tree):
    def gathered(tensor):
        return getattr(tensor, "full_tensor", tensor.clone)()

    return torch.utils._pytree.tree_map_only(torch.Tensor, gathered, copy.copy(tree))


def on_a_rank(rank, wrapper):
    model, optimizer, guard, step = build(wrapper)
    history = []
    for _ in range(6):
        step()
        assert not guard.observe(1.0)
        history.append(whole([model.state_dict(), optimizer.state_dict()["state"]]))
    gradients = whole([each.grad for each in model.parameters()])
    with rollback(model, optimizer):
        step()
    assert_identical(whole([each.grad for each in model.parameters()]), gradients)
    assert_identical(whole(model.state_dict()), history[-1][0])

    # A sharded step of format 1 gives a new guard whole tensors.
    for saved in guard.state_dict(), whole(guard.state_dict()):
        model, optimizer, new, step = build(wrapper)
        new.load_state_dict(saved)
        assert new.observe(float("nan") if rank else 1.0)
        assert_identical(whole([model.state_dict(), optimizer.state_dict()["state"]]), history[2])
        step()
        assert_identical(whole(model.state_dict()), history[3][0])


if __name__ == "__main__":
    import sys

    fork_ranks(2, on_a_rank, sys.argv[1])
    print("done")
