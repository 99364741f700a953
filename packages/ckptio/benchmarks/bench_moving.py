"""`load_into` and `export` beside torch's Hugging Face reader and consolidation, in $TMPDIR."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptio
import ckptio.distributed
from ckptio._cli import main as command
from testkit.bench import Report, empty, extra_memory, set_cached
from testkit.kill import fork_ranks
from testkit.workloads import gpt2_weights

OURS, THEIRS = "ckptio", "torch.distributed.checkpoint"


def write_shards(rank, folder):
    """The same two halves, in each tool's own format."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tensors = {k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in gpt2_weights().items()}
    ckptio.distributed.save({"model": tensors}, folder / "ours")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "theirs"), save_distributed=True)
    dcp.save(tensors, storage_writer=writer)


def compare(report, title, contenders, before):
    times = report.race(title, contenders, before=before)
    report.at_most("time over torch's", times[OURS].wall / times[THEIRS].wall, 1)
    peaks = {}
    for name, job in contenders.items():
        before()
        peaks[name] = f"{extra_memory(job) / 1e6:.0f} MB"
    report.figures("extra memory", peaks)


def loading(report, folder):
    weights = gpt2_weights()
    (hub := folder / "hub").mkdir()
    save_file(weights, hub / "model.safetensors")
    target = {name: torch.zeros_like(each) for name, each in weights.items()}
    contenders = {
        OURS: lambda: ckptio.load_into(target, hub),
        THEIRS: lambda: dcp.load(target, storage_reader=dcp.HuggingFaceStorageReader(str(hub))),
    }
    for name, is_cached in ("cached", True), ("cold", False):
        title = f"GPT-2 from a Hugging Face folder into live tensors, {name}"
        compare(report, title, contenders, lambda: set_cached(hub, is_cached))  # noqa: B023


def exporting(report, folder):
    (out := folder / "out").mkdir()
    (shards,) = {each.parent for each in (folder / "theirs").rglob("shard-*.safetensors")}
    files = dict.fromkeys(gpt2_weights(), 1)

    def export():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert command(["export", str(folder / "ours"), str(out)]) == 0

    def before():
        empty(out)
        set_cached(folder / "ours", True)
        set_cached(shards, True)

    contenders = {
        OURS: export,
        THEIRS: lambda: consolidate_safetensors_files(str(shards), str(out), files),
    }
    compare(report, "GPT-2 from two ranks' shards to safetensors", contenders, before)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is")
    with tempfile.TemporaryDirectory() as name:
        fork_ranks(2, write_shards, Path(name))
        report = Report(is_brief=True)
        loading(report, Path(name))
        exporting(report, Path(name))
