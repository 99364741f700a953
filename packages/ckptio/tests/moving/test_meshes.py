"""Whole files and other tools' shards go into DTensors on any mesh, in bounded memory."""

import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ckptio
import ckptio.distributed
from testkit.bench import peak_anonymous_memory
from testkit.kill import run_python
from testkit.marks import needs_fsdp

pytestmark = pytest.mark.slow


@needs_fsdp
@pytest.mark.parametrize("scenario", ["sources", "own_part"])
def test_on_four_ranks(scenario, tmp_path):
    assert "checked" in run_python(Path(__file__).with_name("meshes.py"), scenario, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("source", ["torch", "one storage", "safetensors", "sharded"])
def test_a_load_holds_no_second_copy(source, path):
    model = torch.nn.ParameterList(torch.ones(8, 1 << 20) for _ in range(4))
    flat = torch.zeros(4, 8, 1 << 20, dtype=torch.float64)
    tensors = {
        str(n): each if source == "one storage" else each.clone() for n, each in enumerate(flat)
    }
    save = {"safetensors": safetensors.torch.save_file, "sharded": ckptio.distributed.save}
    save.get(source, torch.save)(tensors, path)
    assert peak_anonymous_memory(lambda: ckptio.load_into(model, path)) < 48 << 20
    assert not any(each.any() for each in model)
