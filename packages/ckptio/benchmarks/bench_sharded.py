"""The pause of a save on two ranks, sharded and under DDP. Files go to $TMPDIR."""

import itertools
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptio
from testkit.bench import Report, empty, race, race_after_gaps
from testkit.kill import join_ranks, leave_ranks, start_ranks
from testkit.workloads import gpt2_weights, holding, with_adamw

DCP = "torch.distributed.checkpoint.async_save"


def measure(folder, device):
    torch.set_num_threads(1)  # As torchrun does.
    if device == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    model = holding(gpt2_weights()).to(device)
    state = with_adamw(fully_shard(model, mesh=init_device_mesh(device, (2,))))
    manager = ckptio.CheckpointManager(folder / "run", process_group=dist.group.WORLD)
    theirs, futures, steps = dist.new_group(backend="gloo"), [], itertools.count(1)

    def settle():
        manager.wait()
        while futures:
            futures.pop().result()
        if dist.get_rank() == 0:
            empty(folder)
        dist.barrier()

    def async_save():
        futures.append(dcp.async_save(state, checkpoint_id=folder / "dcp", process_group=theirs))

    contenders = {"ckptio": lambda: manager.save(next(steps), state), DCP: async_save}
    real, repeated = (
        race_after_gaps(contenders, before=settle),
        race(contenders, rounds=3, before=settle),
    )
    settle()
    asking = race({"": lambda: [manager.should_stop() for _ in range(1000)]}, before=dist.barrier)
    if dist.get_rank() == 0:
        report = Report()
        report.columns(f"GPT-2 with AdamW under FSDP2 on {device}: rank 0's pause", real, repeated)
        report.at_most("share of async_save's", real["ckptio"].wall / real[DCP].wall, 0.5)
        report.figures("should_stop", {"on two ranks": f"{asking[''] * 1000:.0f} us"})


def measure_ddp(folder, device):
    """Rank 0 copies the same bytes in both. Alone, it compares nothing with the other rank."""
    torch.manual_seed(0)  # So that both ranks have the same moments.
    state = with_adamw(holding(gpt2_weights()).to(device))
    wrapper = torch.nn.parallel.DistributedDataParallel(state["model"])
    own, _ = dist.new_subgroups(1)
    together = ckptio.CheckpointManager(folder / "together", process_group=dist.group.WORLD)
    alone = ckptio.CheckpointManager(folder / "alone", process_group=own)
    steps = itertools.count(1)

    def settle():
        together.wait()
        alone.wait()
        dist.barrier()

    def save_alone():
        step = next(steps)
        if dist.get_rank() == 0:
            alone.save(step, state)

    contenders = {"verified": lambda: together.save(next(steps), state), "rank 0 alone": save_alone}
    real = race_after_gaps(contenders, before=settle)
    repeated = race(contenders, rounds=3, before=settle)
    settle()
    assert together.path(together.steps()[-1]).endswith(".pt")
    if dist.get_rank() == 0:
        report = Report()
        report.columns(f"The same under {type(wrapper).__name__}: rank 0's pause", real, repeated)
        report.at_most("verified, to alone", real["verified"].wall / real["rank 0 alone"].wall, 1.1)


if __name__ == "__main__" and sys.argv[1:]:
    join_ranks()
    measure(Path(sys.argv[1]), sys.argv[2])
    measure_ddp(Path(sys.argv[1]), sys.argv[2])
    leave_ranks()
elif __name__ == "__main__":
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        with (
            tempfile.TemporaryDirectory() as folder,
            start_ranks(2, __file__, folder, device, timeout=900) as ranks,
        ):
            statuses = [rank.wait() for rank in ranks]
            print(*(rank.output for rank in ranks), sep="", end="")
            if any(statuses):
                sys.exit(1)
