"""Runs under a real torchrun: killed and restarted on a disk for each node, and preempted.

The functions at the end are the programs that torchrun starts.
"""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptio
from ckptio._base import dist_compat
from testkit.compare import assert_identical
from testkit.kill import Child, fork_ranks, leave_ranks, run_python
from testkit.manual import ROOT, blocks_in
from testkit.marks import needs_fsdp
from testkit.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
STEPS, LAYERS, WIDTH, TOKENS = 16, 4, 16, 32


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("PET_MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


@needs_fsdp
def test_a_pipeline_with_fsdp_and_experts_survives_kills_and_the_loss_of_a_node():
    options = "--nproc-per-node=4", "--max-restarts=4"
    with Child("-m", "torch.distributed.run", *options, __file__, "killed", timeout=400) as job:
        assert job.wait() == 0, job.output
        lines = job.output.splitlines()
    assert [line for line in lines if "UserWarning" in line and __file__ in line] == []
    starts = [int(line.split()[-1]) for line in lines if line.startswith("going on from")]
    assert len(starts) == 3
    assert 0 == starts[0] < min(starts[1:])
    run_python(__file__, "compare")


def test_the_torchrun_recipe_saves_to_the_mirror_and_requeues(tmp_path):
    psutil = pytest.importorskip("psutil")
    page = ROOT / "docs/how-to/preemption.md"
    (recipe,) = [each for each in blocks_in("text", page) if "torchrun" in each]
    stand_ins = {
        "srun": 'exec "$@"',
        "scancel": "touch cancelled",
        "scontrol": 'echo "$@" >> requeued',
        "torchrun": f'exec {sys.executable} -m torch.distributed.run "${{@: -1}}"',
    }
    for name, command in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{command}\n")
        (tmp_path / name).chmod(0o755)
    shutil.copy(__file__, "train.py")
    settings = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    settings |= {"PET_NPROC_PER_NODE": "2", "SLURM_NNODES": "1", "SLURMD_NODENAME": "localhost"}

    def attempt(way):
        environment = os.environ | settings | {"WAY": way}
        with subprocess.Popen(["bash", "-c", recipe], env=environment) as job:
            if way != "to the end":
                wait_until(Path("training").exists, seconds=120)
                job_step = psutil.Process(job.pid).children(recursive=True)
                job.terminate()
                wait_until(Path("cancelled").exists)
                Path("cancelled").unlink()
                for each in job_step:
                    each.terminate()
        Path("training").unlink()
        mirrored = ckptio.CheckpointManager("mirror").steps()[-1]
        assert mirrored == ckptio.CheckpointManager("node 0").steps()[-1]
        return mirrored, Path("requeued").read_text().count("requeue 7")

    first, second = attempt("by default"), attempt("by sys.exit")
    assert 0 < first[0] < second[0]
    assert (first[1], second[1]) == (1, 2)
    assert attempt("to the end") == (second[0] + 1, 2)


class Stage(nn.Module):
    """Some layers of a transformer. Each of its ranks adds its own expert's output."""

    def __init__(self, layers, experts):
        super().__init__()
        torch.manual_seed(0)
        parts = OrderedDict(embedding=nn.Embedding(TOKENS, WIDTH))
        for number in range(LAYERS):
            parts[f"layer{number}"] = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
        parts["head"] = nn.Linear(WIDTH, TOKENS)
        every_expert = [nn.Linear(WIDTH, TOKENS) for _ in range(2)]
        ends = ["embedding"] * (0 in layers), ["head"] * (LAYERS - 1 in layers)
        names = [*ends[0], *(f"layer{number}" for number in layers), *ends[1]]
        self.dense = nn.ModuleDict({name: parts[name] for name in names})
        self.experts = nn.ModuleDict({str(n): every_expert[n] for n in experts if ends[1]})

    def forward(self, x):
        for part in self.dense.values():
            hidden, x = x, part(x)
        return x + sum(each(hidden) for each in self.experts.values())


def build():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    number, place = mesh.get_coordinate()
    model = Stage([[0, 1], [2, 3]][number], [place])
    for part in model.dense.values():
        fully_shard(part, mesh=mesh["dp"])
    stage = PipelineStage(model, number, 2, torch.device("cpu"), group=mesh["pp"].get_group())
    loss = lambda logits, y: nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())  # noqa: E731
    schedule = ScheduleGPipe(stage, 2, loss)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    torch.manual_seed(dist.get_rank())

    def train(step):
        generator = torch.Generator().manual_seed(2 * step + place)
        tokens = torch.randint(TOKENS, (4, 9), generator=generator)
        inputs = tokens[:, :-1].contiguous()  # torch 2.10's pipeline refuses other strides.
        optimizer.zero_grad()
        schedule.step(target=tokens[:, 1:]) if number else schedule.step(inputs)
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, train


def by_name(state):
    return {
        (name, key): getattr(tensor, "full_tensor", tensor.clone)().detach()
        for name, parameter in state["model"].named_parameters()
        for key, tensor in {"": parameter, **state["optimizer"].state[parameter]}.items()
    }


def manager_of(node):
    return ckptio.CheckpointManager(f"node {node}", mirror="mirror", save_every=2)


def killed():
    """The first attempt loses a rank before its restore, and the next two one each in training."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives an attempt. That breaks gloo's own start, so only ckptio meets it.
    own_keys = dist.PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=size)
    dist_compat.store_of = lambda group: store
    state, train = build()
    chance = random.Random(attempt)
    victim, last, delay = chance.randrange(4), 5 * attempt + chance.randrange(2), chance.random()
    if (attempt, rank) == (0, 3):
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    if (attempt, rank) == (3, 2):
        shutil.rmtree("node 1")
    if attempt:
        dist.barrier()
    with manager_of(rank // 2) as manager:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping step")  # If the mirror did not have it yet.
            done = manager.restore(state) or 0
        if rank == 0:
            print("going on from", done, flush=True)
        for step in range(done + 1, STEPS + 1):
            train(step)
            if manager.should_save(step):
                manager.save(step, state)
            if attempt < 3 and (step, rank) == (last, victim):
                time.sleep(delay / 20)
                os.kill(os.getpid(), signal.SIGKILL)
    torch.save(by_name(state), f"result {rank}.pt")
    leave_ranks()


def compare():
    def unbroken(rank):
        state, train = build()
        for step in range(1, STEPS + 1):
            train(step)
        return by_name(state)

    def two_stages(rank):
        model = Stage([[0], [1, 2, 3]][rank], [0, 1])
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-2)}
        with pytest.warns(UserWarning, match="for 4 ranks, and there are 2"):
            assert manager_of(rank).restore(state) == STEPS
        return by_name(state)

    def joined(parts):
        return dict(sorted({key: each for part in parts for key, each in part.items()}.items()))

    expected = fork_ranks(4, unbroken)
    assert_identical([torch.load(f"result {rank}.pt") for rank in range(4)], expected)
    assert_identical(joined(fork_ranks(2, two_stages)), joined(expected))


def preempted():
    from testkit.disk import Disk

    dist.init_process_group("gloo")
    way = os.environ["WAY"]
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    disk = Disk()
    disk.only = "mirror"
    disk.before_write = lambda: time.sleep(1)
    options = {"stop_signals": [signal.SIGTERM]} if way == "by sys.exit" else {}
    folder = f"node {dist.get_rank()}"
    with ckptio.CheckpointManager(folder, mirror="mirror", save_every="1h", **options) as manager:
        step = manager.restore(state) or 0
        while True:
            model(torch.ones(4)).backward()
            step += 1
            if manager.should_save(step) or way == "to the end":
                manager.save(step, state)
                if manager.should_stop():
                    sys.exit(75)
            Path("training").touch()
            if way == "to the end":
                break
    leave_ranks()


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "preempted"]()
