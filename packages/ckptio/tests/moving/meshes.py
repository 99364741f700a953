"""What test_meshes.py runs on four ranks."""

import sys
from pathlib import Path

import safetensors.torch
import torch
import torch._dynamo  # Or each forked rank would import it.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptio
import ckptio.distributed
from ckptio._storage.source import FileSource
from testkit.compare import assert_identical
from testkit.kill import fork_ranks

INPUT = torch.arange(16.0).view(2, 8).sin()


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 3))


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))


def hsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("r", "s")))


def two_dimensional(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def with_optimizer(model):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), foreach=False)}


def step(state):
    state["model"](INPUT).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def whole(state):
    moments = state["optimizer"].state
    tensors = [t for p in state["model"].parameters() for t in (p, moments[p]["exp_avg"])]
    return [getattr(each, "full_tensor", each.detach)().tolist() for each in tensors]


def sources(rank, root):
    step(saved := with_optimizer(make_model(0)))
    with ckptio.CheckpointManager(root / "file") as manager:
        manager.save(1, saved)
    ckptio.CheckpointManager(root / "file").restore(sharded := with_optimizer(fsdp(make_model(1))))
    assert whole(sharded) == whole(saved)
    ckptio.distributed.save(sharded, root / "ours")
    dcp.save(
        dict(zip(sharded, get_state_dict(*sharded.values()), strict=True)),
        checkpoint_id=root / "torchs",
    )
    for source in "file/step-000001.pt", "ours", "torchs":
        for shard in fsdp, hsdp, two_dimensional:
            for load in ckptio.load_into, ckptio.distributed.restore:
                load(state := with_optimizer(shard(make_model(1))), root / source)
                assert whole(state) == whole(saved), (source, shard, load)
                step(state)

    model = nn.parallel.DistributedDataParallel(make_model(1))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, foreach=False)
    ckptio.load_into(state := {"model": model, "optimizer": zero}, root / "torchs")
    step(state)
    step(saved)
    assert_identical(model.module.state_dict(), saved["model"].state_dict())


def own_part(rank, root):
    if rank == 0:
        safetensors.torch.save_file({"weight": torch.ones(1024, 256)}, root / "a.safetensors")
    dist.barrier()
    layer, sizes, read_into = fsdp(nn.Linear(256, 1024, bias=False)), [], FileSource.read_into
    FileSource.read_into = lambda s, view, at: sizes.append(len(view)) or read_into(s, view, at)
    ckptio.load_into(layer, root / "a.safetensors")
    assert sum(sizes) == layer.weight.to_local().nbytes
    assert layer.weight.full_tensor().eq(1).all()


if __name__ == "__main__":
    fork_ranks(4, globals()[sys.argv[1]], Path(sys.argv[2]))
    print("checked")
