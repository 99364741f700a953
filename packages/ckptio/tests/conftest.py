"""Fixtures for ckptio's tests."""

import os

import pytest
import torch

import ckptio
from ckptio._base import linux
from ckptio._storage import direct
from testkit.disk import Disk


@pytest.fixture
def path(tmp_path):
    """A checkpoint's path, alone in its folder."""
    (tmp_path / "run").mkdir()
    return tmp_path / "run" / "model.pt"


@pytest.fixture
def state(device):
    return {"weight": torch.randn(40, 30, device=device), "bias": torch.arange(7), "step": 12}


@pytest.fixture(params=["tuned", "direct", "portable"])
def system(request, monkeypatch):
    """Run a test as on Linux, with direct I/O even for small files, and as on macOS or Windows."""
    if request.param == "direct":
        request.getfixturevalue("small_blocks")
    if request.param == "portable":
        for name in "O_TMPFILE", "writev", "preadv", "pread", "sched_getaffinity":
            monkeypatch.delattr(os, name, raising=False)
        monkeypatch.setattr("tempfile._O_TMPFILE_WORKS", False)
        monkeypatch.setattr(linux, "libc", None)
    return request.param


@pytest.fixture
def small_blocks(monkeypatch, tmp_path):
    """Makes files of more than one page take direct I/O."""
    with (tmp_path / "probe").open("wb") as file:
        if not linux.is_on_local_disk(file.fileno()):
            pytest.skip("pytest's folder is not on a local disk under Linux")
    (tmp_path / "probe").unlink()
    monkeypatch.setattr(direct, "BLOCK_BYTES", direct.PAGE_BYTES)
    monkeypatch.setattr(direct, "idle_blocks", [])


@pytest.fixture
def disk(monkeypatch):
    """Holds up or fails the saves to local paths."""
    yield (disk := Disk(monkeypatch.setattr))
    disk.is_free.set()
    ckptio.release_buffers()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Torch's home, so that no test fills the user's own cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return tmp_path / "torch"
